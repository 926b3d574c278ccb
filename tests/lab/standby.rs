//! Two controllers on PostgreSQL, for a while, in place of the lab's one.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::daemon::Daemon;
use crate::network::SERVICES_IPV4;
use crate::postgres::{Network, PASSWORD, Postgres};
use crate::product::CONTROLLER_PORT;
use crate::{Lab, Run, install};

/// Each one's name, which is also that of its state directory, and its port.
const MEMBERS: [(&str, u16); 2] = [("controller", CONTROLLER_PORT), ("standby", 7453)];
const SET_ASIDE: [&str; 2] = ["controller", "agent.yaml"];

/// The lab's configs are this pair's until it is dropped. `Lab::reset` then starts the lab's own controller again.
pub struct Pair {
    lab: Lab,
    takeover_after: &'static str,
    _postgres: Postgres,
}

impl Lab {
    /// Member 0 is active, and member 1 stands by.
    pub fn start_pair(&self, takeover_after: &'static str) -> Result<Pair> {
        let (certificate, key) = (&self.certificate_file("api"), &self.key_file("api"));
        let network = Network { namespace: &self.namespace_file(), address: SERVICES_IPV4, certificate, key };
        let postgres = Postgres::start(&install::postgresql()?, Some(network))?;
        self.kill_controller()?;
        for name in SET_ASIDE {
            fs::rename(self.path(name), self.path(format!("{name}.aside")))?;
        }
        let pair = Pair { lab: self.clone(), takeover_after, _postgres: postgres };
        pair.start(0, "ok")?;
        pair.start(1, "standby")?;
        self.write_agent_config()?;
        Ok(pair)
    }
}

impl Pair {
    pub fn member(&self, index: usize) -> Daemon {
        self.lab.daemon(MEMBERS[index].0)
    }

    /// It names no CA.
    pub fn bare_url(&self) -> String {
        format!("postgres://okdctl:{PASSWORD}@{SERVICES_IPV4}/postgres")
    }

    fn command(&self, index: usize) -> Result<Command> {
        let (name, port) = MEMBERS[index];
        let addresses = MEMBERS.map(|(_, port)| format!("{SERVICES_IPV4}:{port}")).join(",");
        let mut serve = self.lab.command("okdctl-controller");
        self.lab.add_serve_arguments(&mut serve, name, port, &addresses)?;
        let url = format!("{}?sslrootcert={}", self.bare_url(), self.lab.certificate_file("kube-ca").display());
        serve.env("OKDCTL_DATABASE_URL", url).env("OKDCTL_TAKEOVER_AFTER", self.takeover_after);
        Ok(serve)
    }

    pub fn start(&self, index: usize, readiness: &str) -> Result<()> {
        self.member(index).start(&mut self.command(index)?)?;
        self.wait_for(index, readiness)
    }

    /// Until its `/readyz` says this.
    pub fn wait_for(&self, index: usize, readiness: &str) -> Result<()> {
        self.member(index).wait_until(|| {
            let url = format!("http://127.0.0.1:{}/readyz", MEMBERS[index].1 + 1);
            let answer = self.lab.command("curl").args(["--silent", "--max-time", "5", &url]).run()?;
            (answer == readiness).then_some(()).context(answer)
        })
    }

    fn put_back(&self) -> Result<()> {
        for (name, _) in MEMBERS {
            self.lab.daemon(name).kill()?;
            if self.lab.path(name).exists() {
                fs::remove_dir_all(self.lab.path(name))?;
            }
        }
        SET_ASIDE
            .iter()
            .try_for_each(|name| Ok(fs::rename(self.lab.path(format!("{name}.aside")), self.lab.path(name))?))
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if let Err(error) = self.put_back() {
            eprintln!("Cannot put the lab's own controller back: {error:#}");
        }
    }
}
