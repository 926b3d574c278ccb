//! okdctl in the lab: its controller, and its CLI as the admin.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use okdctl_proto::config::{AGENT_CONFIG, AgentConfig, read_yaml};
use serde_json::Value;

use crate::network::SERVICES_IPV4;
use crate::node::Agent;
use crate::traces::OTLP_RECEIVER;
use crate::tree::Tree;
use crate::{Lab, Node, NodeOptions, Run, checkout};

pub const CONTROLLER_PORT: u16 = 7443;

impl Lab {
    pub fn admin_config(&self) -> PathBuf {
        self.path("controller/admin.yaml")
    }

    /// What nodes get as `/etc/okdctl/agent.yaml`. A bare lab has none.
    pub fn agent_config(&self) -> PathBuf {
        self.path("agent.yaml")
    }

    /// That of the ServiceAccount in `deploy/`.
    pub fn controller_kubeconfig(&self) -> PathBuf {
        self.path("controller.kubeconfig")
    }

    pub fn okdctl(&self, arguments: &[&str]) -> Command {
        let mut okdctl = self.command("okdctl");
        okdctl.args(arguments);
        okdctl
    }

    pub(crate) fn install_product(&self) -> Result<()> {
        Tree(self.path("profiles")).merge(&checkout("tests/lab/profiles"))?;
        if self.kubeconfig().exists() {
            self.command("kubectl").args(["apply", "--kustomize"]).arg(checkout("tests/lab/cluster/access")).run()?;
            fs::write(self.controller_kubeconfig(), self.command(checkout("deploy/bastion-kubeconfig")).run()?)?;
        }
        self.start_controller()?;
        self.write_agent_config()
    }

    pub(crate) fn write_agent_config(&self) -> Result<()> {
        let config = self.okdctl(&["token", "create", "--uses", "1000", "-o", "agent-config"]).run()?;
        Ok(fs::write(self.agent_config(), config + "\n")?)
    }

    /// Returns once its agent waits for approval.
    pub fn add_node_without_token(&self, name: &str) -> Result<Node> {
        let config = AgentConfig { token: None, ..read_yaml(&self.agent_config())? };
        let edit = |root: &Tree| root.write(AGENT_CONFIG, &serde_saphyr::to_string(&config)?, 0o600);
        let node =
            self.add_node(name, NodeOptions { agent: Agent::Installed, edit: Some(&edit), ..Default::default() })?;
        node.wait_for_agent("pending").map(|()| node)
    }

    /// Starts the controller on whatever state it left, unless it is running, and waits until it answers.
    pub fn start_controller(&self) -> Result<()> {
        self.start_controller_by(self.command("okdctl-controller"))
    }

    /// `serve` is the controller's program, or one that leads to it.
    pub fn start_controller_by(&self, mut serve: Command) -> Result<()> {
        let controller = self.daemon("controller");
        if controller.process().is_none() {
            self.add_serve_arguments(&mut serve, "controller", CONTROLLER_PORT, SERVICES_IPV4)?;
            controller.start(&mut serve)?;
        }
        controller.wait_until(|| self.okdctl(&["get", "nodes"]).run()).map(drop)
    }

    pub(crate) fn add_serve_arguments(
        &self,
        serve: &mut Command,
        state: &str,
        port: u16,
        addresses: &str,
    ) -> Result<()> {
        serve.args(["serve", "--listen", &format!("[::]:{port}"), "--advertise", addresses]);
        serve.arg("--state-dir").arg(self.path(state));
        if self.controller_kubeconfig().exists() {
            serve.arg("--kubeconfig").arg(self.controller_kubeconfig());
        }
        // The lab may itself run in a pod, whose cluster is not the controller's to find.
        serve.env_remove("KUBERNETES_SERVICE_HOST");
        serve.arg("--profile-dir").arg(self.path("profiles")).args(["--default-profile", "lab"]);
        serve.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{OTLP_RECEIVER}"));
        serve.env("OTEL_BSP_SCHEDULE_DELAY", "200").env("OKDCTL_TRACE_URL", format!("{}/trace/", self.jaeger_url()?));
        Ok(())
    }

    /// Runs SQL, or one of sqlite3's commands, on the store. The controller may be running.
    pub fn query_store(&self, statement: &str) -> Result<String> {
        Command::new("sqlite3")
            .args(["-cmd", ".timeout 60000"])
            .arg(self.path("controller/okdctl.db"))
            .arg(statement)
            .run()
    }

    /// SIGKILL.
    pub fn kill_controller(&self) -> Result<()> {
        self.daemon("controller").kill()
    }

    /// Tells each unfinished operation to stop.
    pub fn cancel_operations(&self) -> Result<()> {
        for operation in self.list("operations")?.iter().filter(|operation| operation["seconds"].is_null()) {
            // One that has ended since is refused.
            self.okdctl(&["operation", "cancel", operation["operation"].as_str().context("no ID")?]).outcome()?;
        }
        Ok(())
    }

    /// The items of `okdctl get KIND -o json`.
    pub fn list(&self, kind: &str) -> Result<Vec<Value>> {
        let list: Value = serde_json::from_str(&self.okdctl(&["get", kind, "-o", "json"]).run()?)?;
        list["items"].as_array().cloned().context("the list has no items")
    }
}
