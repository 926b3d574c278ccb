//! The addresses under which others can reach this machine.

use std::net::IpAddr;

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};

/// Containers' and the cluster network's devices, whose addresses are not the host's own.
const VIRTUAL_DEVICES: [&str; 7] = ["veth", "cni", "podman", "docker", "ovn-", "tun", "genev"];
const MOST_ADDRESSES: usize = 32;

/// IPv4 first.
pub fn own_addresses() -> Vec<String> {
    let mut found: Vec<IpAddr> = (getifaddrs().into_iter().flatten())
        .filter(|device| !device.flags.contains(InterfaceFlags::IFF_LOOPBACK))
        .filter(|device| !VIRTUAL_DEVICES.iter().any(|prefix| device.interface_name.starts_with(prefix)))
        .filter_map(|device| {
            let address = device.address?;
            let v4 = address.as_sockaddr_in().map(|v4| v4.ip()).filter(|ip| !ip.is_link_local());
            let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
            v4.map(IpAddr::from).or(v6.map(IpAddr::from))
        })
        .collect();
    found.sort_by_key(IpAddr::is_ipv6);
    found.iter().take(MOST_ADDRESSES).map(IpAddr::to_string).collect()
}
