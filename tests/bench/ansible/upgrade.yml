# Upgrades nodes in the way of openshift-ansible. Every step here is one that it takes, and no delay is longer.

# Facts come from all nodes at once, before the first has its turn.
- hosts: workers

- hosts: workers
  serial: 1
  tasks:
    - name: Cordon
      command: oc adm cordon {{ ansible_nodename }}
      delegate_to: localhost

    - name: Drain
      command: oc adm drain {{ ansible_nodename }} --force --delete-emptydir-data --ignore-daemonsets
      delegate_to: localhost

    - name: Make a scratch folder
      tempfile: {state: directory}
      register: scratch

    - name: Look up which MachineConfig the node should have
      command: >-
        oc get node {{ ansible_nodename }}
        -o 'jsonpath={.metadata.annotations.machineconfiguration\.openshift\.io/desiredConfig}'
      delegate_to: localhost
      register: desired
      until: desired.stdout != ''
      retries: 36
      delay: 5

    - name: Read that MachineConfig
      command: oc get machineconfig {{ desired.stdout }} -o json
      delegate_to: localhost
      register: rendered
      until: rendered.stdout != ''
      retries: 36
      delay: 5

    - name: Hand over its Ignition config
      copy:
        content: "{{ (rendered.stdout | from_json).spec.config | to_json }}"
        dest: "{{ scratch.path }}/config.ign"

    - name: Look up the daemon's image
      command: >-
        oc -n openshift-machine-config-operator get daemonset machine-config-daemon
        -o 'jsonpath={..containers[?(@.name=="machine-config-daemon")].image}'
      delegate_to: localhost
      register: daemon_image
      until: daemon_image.stdout != ''
      retries: 36
      delay: 5

    - import_tasks: tasks/apply.yml
      vars: {auth_file: /var/lib/kubelet/config.json}

    - import_tasks: tasks/ready.yml

    - name: Uncordon
      command: oc adm uncordon {{ ansible_nodename }}
      delegate_to: localhost
