//! The network between one agent and the controller.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{broadcast, watch};

use crate::observer::mark_activity;

/// How the connections that exist are broken. What is on its way is lost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Break {
    Closed,
    /// The agent's end is closed, and the controller hears nothing.
    ControllerUnaware,
    AgentUnaware,
}

pub struct Cable {
    pub breaks: broadcast::Sender<Break>,
    /// While it holds, bytes wait, as they do for TCP to send them again.
    is_cut: watch::Receiver<bool>,
    /// The ends whose peer will never learn that they are dead.
    forgotten: Mutex<Vec<TcpStream>>,
}

impl Cable {
    pub fn new(is_cut: watch::Receiver<bool>) -> Arc<Self> {
        Arc::new(Self { breaks: broadcast::Sender::new(4), is_cut, forgotten: Mutex::default() })
    }

    pub async fn serve(self: Arc<Self>, listener: std::net::TcpListener, controller: SocketAddr) -> Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            tokio::spawn(Arc::clone(&self).carry(listener.accept().await?.0, controller));
        }
    }

    async fn carry(self: Arc<Self>, mut agent: TcpStream, controller: SocketAddr) -> Result<()> {
        let mut breaks = self.breaks.subscribe();
        self.is_cut.clone().wait_for(|is_cut| !is_cut).await?;
        let mut controller = TcpStream::connect(controller).await?;
        agent.set_nodelay(true)?;
        controller.set_nodelay(true)?;
        let ((from_agent, to_agent), (from_controller, to_controller)) = (agent.split(), controller.split());
        let broken = tokio::select! {
            biased;
            broken = breaks.recv() => broken?,
            ended = self.pass(from_agent, to_controller) => return ended,
            ended = self.pass(from_controller, to_agent) => return ended,
        };
        self.forgotten.lock().unwrap().extend(match broken {
            Break::Closed => None,
            Break::ControllerUnaware => Some(controller),
            Break::AgentUnaware => Some(agent),
        });
        Ok(())
    }

    async fn pass(&self, mut from: impl AsyncReadExt + Unpin, mut to: impl AsyncWriteExt + Unpin) -> Result<()> {
        let mut bytes = vec![0; 1 << 16];
        loop {
            let count = from.read(&mut bytes).await.unwrap_or_default();
            self.is_cut.clone().wait_for(|is_cut| !is_cut).await?;
            mark_activity();
            if count == 0 {
                return Ok(());
            }
            to.write_all(&bytes[..count]).await?;
        }
    }
}
