# CentOS Stream CoreOS. The pool's OS image brings the kubelet, CRI-O and their settings.
# It sets no net.ipv4.ip_forward: OVN-Kubernetes enables forwarding per interface, and may turn the global setting off.
node_service: kubelet.service
runtime_service: crio.service
swap: off
