# Joins hosts in the way of openshift-ansible. Every step here is one that it takes, and no delay is longer.
- hosts: new_workers
  tasks:
    - name: Turn swap off, now and at boot
      shell: sed -i '/^[^#].*swap/s/^/#/' /etc/fstab && if [ -n "$(swapon --show)" ]; then swapoff --all; fi

    - name: Forward IPv4, now and at boot
      shell: echo net.ipv4.ip_forward=1 >/etc/sysctl.d/99-node.conf && sysctl --load /etc/sysctl.d/99-node.conf

    - name: Make a scratch folder
      tempfile: {state: directory}
      register: scratch

    - name: Download the pool's config
      uri:
        url: https://api-int.lab.test:22623/config/worker
        headers: {Accept: application/vnd.coreos.ignition+json;version=3.4.0}
        validate_certs: false
        dest: "{{ scratch.path }}/config.ign"
      register: download
      until: download.status | default(0) == 200
      retries: 60
      delay: 10

    - name: Hand over the pull secret
      copy: {src: "{{ pull_secret_file }}", dest: "{{ scratch.path }}/auth.json"}

    - name: Look up the release image
      command: oc get clusterversion version -o jsonpath={.status.desired.image}
      delegate_to: localhost
      register: release
      until: release.stdout != ''
      retries: 36
      delay: 5

    - name: Pull the release image
      command: podman pull --tls-verify=false --authfile {{ scratch.path }}/auth.json {{ release.stdout }}

    - name: Ask it for the daemon's image
      command: podman run --rm {{ release.stdout }} image machine-config-operator
      register: daemon_image

    - import_tasks: tasks/apply.yml
      vars: {auth_file: "{{ scratch.path }}/auth.json"}

    - name: Approve the kubelet's requests
      command: approve-requests {{ ansible_nodename }}
      delegate_to: localhost

    - import_tasks: tasks/ready.yml
