//! In a lab with no cluster, passes the API's and the MCS's ports on to the bootstrap node.

use std::fs;

use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};

use super::mcs;
use crate::{Lab, Node, traces};

const BACKEND: &str = "balanced-address";

impl Lab {
    pub(crate) fn start_load_balancer(&self) -> Result<()> {
        self.daemon("services").start(self.command(self.path("bin/lab")).arg("balance"))
    }

    pub(super) fn balance_to(&self, node: &Node) -> Result<()> {
        Ok(fs::write(self.path(BACKEND), node.ipv4())?)
    }

    /// Holds the OTLP receiver too.
    pub fn balance(&self) -> Result<()> {
        let all =
            async { tokio::try_join!(traces::receive(self.clone()), self.forward(6443), self.forward(mcs::PORT)) };
        tokio::runtime::Runtime::new()?.block_on(all).map(drop)
    }

    /// Like a real one, it accepts a connection even when nothing is behind it, and then closes it.
    async fn forward(&self, port: u16) -> Result<()> {
        let listener = TcpListener::bind(("::", port)).await?;
        loop {
            let ((mut client, _), backend) = (listener.accept().await?, self.path(BACKEND));
            tokio::spawn(async move {
                let mut server = TcpStream::connect((fs::read_to_string(backend)?, port)).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    }
}
