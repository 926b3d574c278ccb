//! The one process of a lab outside its network. It shows Jaeger's page on the host's loopback, and takes the lab
//! down if its owner dies.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};

use crate::Lab;
use crate::traces::JAEGER_PAGE;

const RELEASE: &[u8] = b"stay up";

/// The lab lasts as long as this does, however its process ends.
pub struct Lease {
    lab: Lab,
    pipe: Option<ChildStdin>,
}

impl Lease {
    /// Leaves the lab up until `cargo lab down`.
    pub fn release(mut self) -> Result<()> {
        Ok(self.pipe.take().context("the keeper has no input")?.write_all(RELEASE)?)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.pipe.is_some()
            && let Err(error) = self.lab.down()
        {
            eprintln!("Could not take the lab down: {error:#}");
        }
    }
}

impl Lab {
    pub(crate) fn start_keeper(&self) -> Result<Lease> {
        let keeper = self.daemon("keeper");
        let mut command = Command::new(self.path("bin/lab"));
        let pipe = keeper.start_with_input(command.arg("keep").env("OKDCTL_LAB", &self.name).stdin(Stdio::piped()))?;
        let lease = Lease { lab: self.clone(), pipe };
        keeper.wait_until(|| self.jaeger_url())?;
        Ok(lease)
    }

    /// Jaeger's page, as seen from the host.
    pub fn jaeger_url(&self) -> Result<String> {
        Ok(fs::read_to_string(self.path("jaeger-url"))?)
    }

    /// The keeper's whole life.
    pub fn keep(&self) -> Result<()> {
        let listener = TcpListener::bind("127.0.0.1:16686").or_else(|_| TcpListener::bind("127.0.0.1:0"))?;
        fs::write(self.path("jaeger-url.new"), format!("http://{}", listener.local_addr()?))?;
        fs::rename(self.path("jaeger-url.new"), self.path("jaeger-url"))?;
        let lab = self.clone();
        let forwarder = std::thread::spawn(move || {
            for visitor in listener.incoming().flatten() {
                let lab = lab.clone();
                std::thread::spawn(move || lab.forward_to_jaeger(&visitor));
            }
        });

        let mut said = Vec::new();
        std::io::stdin().read_to_end(&mut said)?;
        if said == RELEASE { forwarder.join().ok().context("the forwarder panicked") } else { self.clean_up() }
    }

    fn forward_to_jaeger(&self, visitor: &TcpStream) -> Result<()> {
        // Moves this thread alone.
        setns(File::open(self.namespace_file())?, CloneFlags::CLONE_NEWNET)?;
        let jaeger = TcpStream::connect(JAEGER_PAGE)?;
        let pump = |mut from: &TcpStream, mut to: &TcpStream| {
            let copied = std::io::copy(&mut from, &mut to);
            to.shutdown(Shutdown::Write).and(copied)
        };
        std::thread::scope(|scope| {
            scope.spawn(|| pump(visitor, &jaeger));
            pump(&jaeger, visitor)
        })?;
        Ok(())
    }
}
