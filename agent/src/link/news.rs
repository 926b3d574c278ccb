//! Waits for the changes of a host that the controller must hear of at once.

use std::fs::File;

use okdctl_proto::v1::Facts;
use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    facts::{HOSTNAME, is_cloud_init_running},
    host::Host,
};

/// Ends when the hostname, or whether cloud-init runs, is no longer as `known` has it.
pub async fn wait(host: &Host, known: &Facts) {
    let cloud_init_end = async {
        while is_cloud_init_running(host) {
            tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        () = hostname_change(host, &known.hostname) => {}
        () = cloud_init_end, if known.cloud_init_running => {}
    }
}

/// Ends once the hostname is no longer `known`. The kernel wakes it, so waiting costs nothing.
async fn hostname_change(host: &Host, known: &str) {
    let opened = host.locate(HOSTNAME).ok().and_then(|place| File::open(place).ok());
    #[allow(unsafe_code, reason = "tokio has no safe way to wait on a file of the kernel's")]
    // SAFETY: a `File` owns its descriptor, which stays open and the same until the `AsyncFd` drops it.
    let watched = opened.and_then(|file| unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }.ok());
    while let Some(file) = &watched
        && let Ok(mut wake) = file.readable().await
    {
        wake.clear_ready();
        if host.peek(HOSTNAME).trim() != known {
            return;
        }
    }
    std::future::pending().await
}
