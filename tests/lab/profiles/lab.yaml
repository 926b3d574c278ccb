# Debian nodes, with containerd in place of CRI-O and everything installed already.
extends: okd
runtime_service: containerd.service
operating_systems: [debian]
packages: []
