//! For tests that act while a command runs.

use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use okdctl_lab::{Lab, Node, Run, wait_for};
use serde_json::Value;
use tempfile::NamedTempFile;

/// Returns the operation's ID at once.
pub fn start_join(lab: &Lab, arguments: &[&str]) -> Result<String> {
    lab.okdctl(&["join", "--wait=false"]).args(arguments).run()
}

fn data(lab: &Lab, arguments: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&lab.okdctl(arguments).args(["-o", "json"]).run()?)?)
}

pub fn explain(lab: &Lab, node: &str) -> Result<Value> {
    data(lab, &["explain", node])
}

/// The operation, and its steps so far.
pub fn trace(lab: &Lab, id: &str) -> Result<Value> {
    data(lab, &["operation", "trace", id])
}

/// Fails at once if the operation ends without getting there.
pub fn wait_for_step(lab: &Lab, id: &str, name: &str, state: &str) -> Result<()> {
    let is_there = wait_for(&format!("step {name} to be {state}"), || {
        let trace = trace(lab, id)?;
        let is_there =
            trace["steps"].as_array().into_iter().flatten().any(|step| step["step"] == name && step["state"] == state);
        (is_there || trace["operation"]["state"] != "running").then_some(is_there).with_context(|| trace.to_string())
    })?;
    ensure!(is_there, "step {name} is not {state}:\n{}", lab.okdctl(&["operation", "watch", id]).outcome()?.text());
    Ok(())
}

/// Waits until the controller has this boot ID from the node's agent.
pub fn wait_for_boot_id(lab: &Lab, node: &Node, boot_id: &str) -> Result<()> {
    wait_for("the agent to connect", || {
        let listed = &data(lab, &["get", "nodes", node.name()])?["items"][0];
        (listed["agent"] == "online" && listed["boot_id"] == boot_id).then_some(()).with_context(|| listed.to_string())
    })
}

/// A command that runs beside the test, and is killed when dropped.
pub struct Background {
    child: Child,
    output: NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Result<Self> {
        let output = NamedTempFile::new()?;
        let child = command.stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?).spawn()?;
        Ok(Self { child, output })
    }

    /// Both streams, so far.
    pub fn output(&self) -> Result<String> {
        Ok(std::fs::read_to_string(&self.output)?)
    }

    /// Returns the first line that has all these words.
    pub fn wait_for_line(&self, words: &[&str]) -> Result<String> {
        wait_for(&format!("a line with {words:?}"), || {
            let output = self.output()?;
            let found = output.lines().find(|line| words.iter().all(|word| line.contains(word)));
            found.map(String::from).context(output)
        })
    }

    /// Sends what Ctrl-C sends, and returns the exit code.
    pub fn interrupt(&mut self) -> Result<Option<i32>> {
        kill(Pid::from_raw(self.child.id().try_into()?), Signal::SIGINT)?;
        Ok(self.child.wait()?.code())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
