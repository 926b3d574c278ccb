# A node of OpenShift Origin 3.x.
node_service: origin-node.service
runtime_service: docker.service
api_ca_file: /etc/origin/node/ca.crt
tuned_profile: atomic-guest
sysctls:
  net.ipv4.ip_forward: 1
directories:
  /etc/origin/node/pods: {}
files:
  /etc/systemd/system/origin-node.service:
    content: |
      [Unit]
      Description=OpenShift Origin node
      Wants=docker.service
      After=docker.service openvswitch.service origin-node-dep.service

      [Service]
      EnvironmentFile=/etc/sysconfig/origin-node
      ExecStart=/usr/bin/openshift start node --config=${CONFIG_FILE} $OPTIONS
      LimitNOFILE=65536
      OOMScoreAdjust=-999
      Restart=always
      RestartSec=5

      [Install]
      WantedBy=multi-user.target
  /etc/origin/node/node-config.yaml:
    mode: 0600
    backup: true
    content: |
      apiVersion: v1
      kind: NodeConfig
      nodeName: {{ node.name }}
      nodeIP: "{{ node.ip }}"
      masterKubeConfig: "system:node:{{ node.name }}.kubeconfig"
      dnsDomain: cluster.local
      dnsIP: "{{ node.ip }}"
      imageConfig:
        format: openshift/origin-${component}:${version}
      iptablesSyncPeriod: 30s
      kubeletArguments:
        pod-manifest-path: [/etc/origin/node/pods]
      networkConfig:
        mtu: 1450
        networkPluginName: redhat/openshift-ovs-subnet
      proxyArguments:
        proxy-mode: [iptables]
      servingInfo:
        bindAddress: 0.0.0.0:10250
        certFile: server.crt
        clientCA: ca.crt
        keyFile: server.key
      volumeDirectory: /var/lib/origin/openshift.local.volumes
environment:
  /etc/sysconfig/origin-node:
    CONFIG_FILE: /etc/origin/node/node-config.yaml
    OPTIONS: --loglevel=2
units:
  # A containerised node has these as units of their own.
  - { name: openvswitch.service, enabled: true, running: true, if_installed: true, retries: 3 }
  - { name: origin-node-dep.service, enabled: true, running: true, if_installed: true, retries: 3 }
image:
  packages: [origin-node, origin-sdn-ovs, conntrack-tools]
  swap: off
  directories:
    /root/openshift_bootstrap: {}
    /var/lib/origin/openshift.local.config/node: {}
  files:
    /etc/systemd/system/origin-node.service.d/override.conf:
      content: |
        [Unit]
        After=cloud-init.service
  links:
    /etc/docker/certs.d/docker-registry.default.svc:5000/node-client-ca.crt: /etc/origin/node/node-client-ca.crt
  environment:
    /etc/sysconfig/origin-node:
      KUBECONFIG: /etc/origin/node/bootstrap.kubeconfig
      CONFIG_FILE: /etc/origin/node/node-config.yaml
  cloud_credentials_file: /etc/sysconfig/origin-node
  generated:
    marker: /etc/origin/.config_managed
    remove: [/etc/origin/master]
    clear:
      /etc/origin/node: [resolv.conf, node-dnsmasq.conf]
