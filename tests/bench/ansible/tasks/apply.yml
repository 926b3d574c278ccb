# Boots the host into the config in its scratch folder. Needs `scratch`, `daemon_image` and `auth_file`.
- name: Pull the daemon's image
  command: podman pull --tls-verify=false --authfile {{ auth_file }} {{ daemon_image.stdout }}
  register: pull
  until: pull.stdout != ''
  retries: 12
  delay: 10

- name: Run the daemon
  command: >-
    podman run --rm --privileged --pid=host -v /:/rootfs --entrypoint /usr/bin/machine-config-daemon
    {{ daemon_image.stdout }}
    start --node-name {{ ansible_nodename }} --once-from {{ scratch.path }}/config.ign --skip-reboot

- name: Delete the scratch folder
  file: {path: "{{ scratch.path }}", state: absent}

- name: Reboot
  reboot:
