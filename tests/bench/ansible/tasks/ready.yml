- name: Wait until the Node is Ready
  command: oc get node {{ ansible_nodename }} -o 'jsonpath={.status.conditions[?(@.type=="Ready")].status}'
  delegate_to: localhost
  register: ready
  until: ready.stdout == 'True'
  retries: 36
  delay: 5
