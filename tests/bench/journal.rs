//! Times `logs` and `support` on a short journal and on a long one.

use anyhow::{Result, ensure};

use super::growth::{Comparison, Meter};
use super::turns::timed;
use crate::tree::Tree;
use crate::{Lab, Node, NodeOptions, Run, wait_for};

pub fn measure(lab: &Lab, rounds: u8, as_json: bool) -> Result<()> {
    let node = lab.add_node("talkative", NodeOptions { edit: Some(&keep_every_line), ..Default::default() })?;
    Comparison { lab, rounds, as_json }.of("journal", [10_000, 1_000_000], |meter, lines| journal(meter, &node, lines))
}

fn keep_every_line(root: &Tree) -> Result<()> {
    let settings = "[Journal]\nStorage=persistent\nRateLimitIntervalSec=0\nSystemMaxUse=2G\nSystemKeepFree=0\n";
    root.write("/etc/systemd/journald.conf.d/zz-bench.conf", settings, 0o644)
}

/// Adds that many lines to the node's real journal.
fn journal(meter: &mut Meter, node: &Node, lines: usize) -> Result<()> {
    let line =
        r#"I0102 15:04:05.%07.0f 812 prober.go:107] "Probe failed" pod="shop/cart" url=http://10.128.0.7:8080/up"#;
    node.command(&["systemd-cat", "seq", "--format", line, &lines.to_string()])?.run()?;
    wait_for("the last line", || node.sh(&format!("journalctl --lines=100 | grep -q 05.{lines:07}")))?;
    meter.start_afresh(Some(node))?;
    let (seconds, _) = timed(|| node.sh("journalctl --boot --output=short-iso --no-hostname >/dev/null"))?;
    meter.record("journalctl alone", vec![("seconds", seconds)]);
    for (name, option) in [("logs", ""), ("logs -o json", " -o json")] {
        meter.once(name, &format!("okdctl logs {}{option}", node.name()), 0)?;
        ensure!(meter.output()?.lines().count() >= lines, "lines are missing");
    }
    meter.both("logs --tail", &format!("okdctl logs {} --tail=100", node.name()), 0)?;
    meter.once("support", &format!("okdctl support {} --file=support-{lines}.tar.gz", node.name()), 0)
}
