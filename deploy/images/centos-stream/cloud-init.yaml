#cloud-config
# Makes a golden image out of a stock CentOS Stream cloud image. Put in your URLs and release, boot one machine with
# this, and take its disk when it has powered off; if it stays on, `journalctl -u okdctl-image` says why. Give each
# clone the user data of `okdctl token create -o cloud-init`.
yum_repos:
  okd:
    name: The kubelet, CRI-O and Open vSwitch of the cluster's release
    baseurl: https://mirror.example.com/okd/4.18/
    gpgcheck: true
    gpgkey: https://mirror.example.com/okd/RPM-GPG-KEY
write_files:
  - path: /run/okdctl-image.sh
    content: |
      dnf install --assumeyes https://mirror.example.com/okdctl/okdctl-agent.rpm
      okdctl-agent image prepare --release 4.18
      okdctl-agent image seal
      okdctl-agent image lint --late-config
      systemctl poweroff
runcmd:
  # After cloud-init has ended, or it would write its state again.
  - systemd-run --no-block --unit=okdctl-image --property=After=cloud-final.service sh -e /run/okdctl-image.sh
