# A package-based worker of OKD 4: CentOS Stream or RHEL.
node_service: kubelet.service
runtime_service: crio.service
operating_systems: [centos, rhel]
packages:
  - cri-o={{ cluster.kubernetes }}
  - openshift-kubelet={{ cluster.release }}
  - conmon
  - cri-tools
  - podman
  - NetworkManager-ovs
  - openvswitch
swap: off
sysctls:
  net.ipv4.ip_forward: 1
selinux_booleans:
  container_manage_cgroup: true
  container_use_cephfs: true
  virt_use_samba: true
directories:
  /var/log/journal: {}
files:
  /etc/systemd/journald.conf.d/10-okdctl.conf:
    content: |
      [Journal]
      Storage=persistent
  /etc/NetworkManager/conf.d/10-okdctl.conf:
    content: |
      [main]
      plugins=keyfile,ifcfg-rh
lines:
  # A relabel would otherwise rewrite the labels of pods' volumes.
  /etc/selinux/fixfiles_exclude_dirs: [/var/lib/kubelet]
units:
  # It blocks the kubelet's port, and the cluster's network brings its own rules.
  - { name: firewalld.service, enabled: false, running: false, if_installed: true }
image:
  directories:
    /etc/kubernetes/manifests: {}
    /var/lib/kubelet: {}
  files:
    /etc/systemd/system/kubelet.service.d/05-after-cloud-init.conf:
      content: |
        [Unit]
        After=cloud-init.service
  environment:
    /etc/kubernetes/kubelet-env:
      KUBECONFIG: /etc/kubernetes/kubeconfig
      CONFIG_FILE: /etc/kubernetes/kubelet.conf
