//! Stand-ins for the parts of OKD that cannot be had outside it. The machine-config-daemon's is its own program, in
//! `mcd/`.

pub mod drain_controller;
pub mod images;
pub mod installer;
pub mod load_balancer;
pub mod machine;
pub mod mcs;
pub mod proxy;
pub mod worker_config;
pub mod worker_role;
