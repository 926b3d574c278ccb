//! A standby that takes over, and a controller that comes back from a backup.

use std::fs;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use okdctl_lab::postgres::PASSWORD;
use okdctl_lab::standins::mcs::Fault;
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};

use crate::support::{assert_mentions, failure, join};
use crate::watching::{Background, start_join, wait_for_step};

tests![
    ten_joins_outlast_the_active_controller_with_one_reboot_each,
    agents_and_the_cli_pass_a_frozen_controller_which_stops_when_it_wakes,
    after_a_restore_agents_return_unenrolled_and_refuse_only_an_older_epoch,
];

/// Ten joins on a small host may starve a controller for longer than the default.
const TAKEOVER_AFTER: &str = "1m";

fn ten_joins_outlast_the_active_controller_with_one_reboot_each(lab: &Lab) -> Result<()> {
    let pair = lab.start_pair(TAKEOVER_AFTER)?;
    let mut unverified = lab.command("okdctl-controller");
    unverified.arg("backup").arg(lab.path("unverified")).env("OKDCTL_DATABASE_URL", pair.bare_url());
    assert_mentions(&unverified.outcome()?.text(), &["cannot open the database at", "UnknownIssuer"]);

    let names: Vec<_> = (1..=10).map(|number| format!("relay-{number}")).collect();
    let nodes = lab.add_nodes(&names, NodeOptions::default())?;
    let cli = Background::start(lab.okdctl(&["join", "--parallel=10"]).args(&names))?;
    // One has been told to reboot, and the others are at whatever step they have reached.
    cli.wait_for_line(&["reboot", "ordered"])?;
    pair.member(0).kill()?;
    cli.wait_for_line(&["Lost the controller"])?;
    pair.wait_for(1, "ok")?;
    pair.start(0, "standby")?;
    assert_mentions(&cli.wait_for_line(&["10 nodes", " done"])?, &["10 done"]);
    for node in &nodes {
        node.ensure_joined()?;
        assert_eq!(node.boots()?.len(), 2, "{}", node.name());
    }
    assert_mentions(&pair.member(1).log(), &["standing by", ": resumed"]);
    assert!(!(pair.member(0).log() + &pair.member(1).log()).contains(PASSWORD));
    Ok(())
}

/// Its port still takes connections, and is the first address in every config.
fn agents_and_the_cli_pass_a_frozen_controller_which_stops_when_it_wakes(lab: &Lab) -> Result<()> {
    let pair = lab.start_pair("25s")?;
    let nodes = lab.add_nodes(&["passing", "staying"], NodeOptions::default())?;
    let frozen = pair.member(0).process().context("it has ended")?;
    frozen.signal(Signal::SIGSTOP);
    pair.wait_for(1, "ok")?;
    nodes[0].sh("systemctl restart okdctl-agent")?;
    nodes[0].wait_for_agent("online")?;
    frozen.signal(Signal::SIGCONT);
    pair.member(0).wait_for_exit()?;
    assert_mentions(&pair.member(0).log(), &["the lock in the database is lost"]);
    nodes[1].wait_for_agent("online")
}

fn after_a_restore_agents_return_unenrolled_and_refuse_only_an_older_epoch(lab: &Lab) -> Result<()> {
    let nodes = lab.add_nodes(&["kept-1", "kept-2"], NodeOptions::default())?;
    join(lab, &nodes[0])?;
    let certificate = |node: &Node| node.sh("cat /var/lib/okdctl/agent.crt");
    let certificates = [certificate(&nodes[0])?, certificate(&nodes[1])?];
    for node in &nodes {
        node.sh("sed -i /^token:/d /etc/okdctl/agent.yaml")?;
    }
    lab.set_mcs_fault(Some(Fault::Stall))?;
    let unfinished = &*start_join(lab, &["kept-2"])?;
    wait_for_step(lab, unfinished, "check", "running")?;

    let (state, kept) = (lab.path("controller"), tempfile::tempdir()?);
    let (backup, admin) = (kept.path().join("backup"), kept.path().join("admin.yaml"));
    let controller =
        |verb| lab.command("okdctl-controller").arg(verb).arg(&backup).arg("--state-dir").arg(&state).run();
    controller("backup")?;
    fs::copy(lab.admin_config(), &admin)?;
    lab.okdctl(&["operation", "cancel", unfinished]).run()?;
    lab.set_mcs_fault(None)?;
    let restart = |min_epoch: &str| {
        lab.kill_controller()?;
        let mut serve = lab.command("okdctl-controller");
        serve.env("OKDCTL_MIN_EPOCH", min_epoch);
        lab.start_controller_by(serve)?;
        nodes.iter().try_for_each(|node| node.wait_for_agent("online"))
    };
    let restore = || {
        lab.kill_controller()?;
        fs::remove_dir_all(&state)?;
        controller("restore")?;
        fs::copy(&admin, lab.admin_config())?;
        lab.start_controller()
    };

    // The agents get further ahead of the backup than one takeover would bring it.
    restart("0")?;
    restart("0")?;
    restore()?;
    nodes.iter().try_for_each(|node| node.wait_for_agent("online"))?;
    assert_eq!([certificate(&nodes[0])?, certificate(&nodes[1])?], certificates);
    assert_mentions(&failure(lab, &["operation", "watch", unfinished], 1)?, &["kept-2", "unfinished in the backup"]);
    assert_mentions(&failure(lab, &["operation", "retry", unfinished], 3)?, &["`okdctl join` anew"]);
    assert_mentions(&lab.okdctl(&["join", "kept-1"]).run()?, &["unchanged"]);
    assert_eq!((nodes[0].boots()?.len(), nodes[1].boots()?.len()), (2, 1));

    // As if a controller's clock had been in the year 5000.
    let far = "99999999999999";
    restart(far)?;
    wait_for("the epoch to be stored", || nodes[0].sh(&format!("grep {far} /var/lib/okdctl/epoch.json")))?;
    lab.kill_controller()?;
    nodes[0].sh("systemctl restart okdctl-agent")?;
    restore()?;
    for node in &nodes {
        wait_for("its refusal", || node.sh(&format!("systemctl status okdctl-agent | grep 'is older than {far}'")))?;
        node.wait_for_agent("offline")?;
    }
    assert_mentions(&lab.daemon("controller").log(), &[&format!("--min-epoch {far}")]);
    restart(far)
}
