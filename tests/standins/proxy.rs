//! A site's HTTP proxy. It wants a password, knows only CONNECT, and leads only to the lab's own services.

use std::fs::File;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use base64::prelude::*;
use nix::sched::{CloneFlags, setns};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

use crate::Lab;
use crate::network::SERVICES_IPV4;

pub const PASSWORD: &str = "proxy-CANARY";

type Tunnels = Arc<Mutex<Vec<String>>>;

/// Serves until it is dropped.
pub struct Proxy {
    /// `HOST:PORT`.
    pub address: String,
    tunnels: Tunnels,
    _runtime: Runtime,
}

impl Proxy {
    pub fn start(lab: &Lab) -> Result<Self> {
        let namespace = File::open(lab.namespace_file())?;
        let enter = move || {
            // The bind below then fails: only the lab has that address.
            if let Err(error) = setns(&namespace, CloneFlags::CLONE_NEWNET) {
                eprintln!("The proxy cannot enter the lab's network: {error}");
            }
        };
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().on_thread_start(enter).build()?;
        let listener = runtime.block_on(runtime.spawn(TcpListener::bind((SERVICES_IPV4, 0))))??;
        let (address, tunnels) = (listener.local_addr()?.to_string(), Tunnels::default());
        let log = Arc::clone(&tunnels);
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(tunnel(client, Arc::clone(&log)));
            }
        });
        Ok(Self { address, tunnels, _runtime: runtime })
    }

    pub fn url(&self) -> String {
        format!("http://site:{PASSWORD}@{}", self.address)
    }

    /// The `HOST:PORT` of each tunnel since the last call, sorted, once each.
    pub fn take_tunnels(&self) -> Vec<String> {
        let mut targets = std::mem::take(&mut *self.tunnels.lock().unwrap_or_else(PoisonError::into_inner));
        targets.sort();
        targets.dedup();
        targets
    }
}

async fn tunnel(client: TcpStream, log: Tunnels) -> Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    let target = head.strip_prefix("CONNECT ").and_then(|rest| rest.split(' ').next()).context("not a CONNECT")?;
    let (host, port) = target.rsplit_once(':').context("no port")?;
    if !head.contains(&format!("Basic {}\r\n", BASE64_STANDARD.encode(format!("site:{PASSWORD}")))) {
        return Ok(client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n").await?);
    }
    if host != SERVICES_IPV4 && !host.ends_with(".lab.test") {
        return Ok(client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n").await?);
    }
    log.lock().unwrap_or_else(PoisonError::into_inner).push(target.into());
    let mut server = TcpStream::connect((SERVICES_IPV4, port.parse::<u16>()?)).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut server).await?;
    Ok(())
}
