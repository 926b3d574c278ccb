//! The commands that look: `get`, `logs` and `support`; and the CLI's own config, completion and manual.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use okdctl_lab::bench::join_by_script;
use okdctl_lab::node::Agent;
use okdctl_lab::tree::{Tree, walk};
use okdctl_lab::{Lab, Node, NodeOptions, Run, wait_for};
use serde_json::Value;

use crate::support::{assert_mentions, failure, file_listing};
use crate::watching::{Background, explain};

tests![
    an_existing_worker_is_adopted_and_can_be_looked_at,
    contexts_are_merged_chosen_and_removed,
    each_command_has_a_manual_page
];

fn an_existing_worker_is_adopted_and_can_be_looked_at(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.mask("okdctl-agent.service");
    let node =
        lab.add_node("veteran", NodeOptions { agent: Agent::Installed, edit: Some(&edit), ..Default::default() })?;
    let watch = Background::start(&mut lab.okdctl(&["get", "nodes", "-w"]))?;
    join_by_script(lab, std::slice::from_ref(&node))?;
    watch.wait_for_line(&["veteran", " Ready", "none"])?;
    node.sh("systemctl unmask okdctl-agent; systemctl start okdctl-agent")?;
    watch.wait_for_line(&["veteran", " Ready", "online"])?;
    assert_eq!(watch.output()?.matches("NAME").count(), 1);

    let state = || -> Result<_> {
        Ok((node.boots()?, node.sh("systemctl show -p InvocationID kubelet")?, file_listing(&node)?))
    };
    let before = state()?;
    assert_mentions(&lab.okdctl(&["join", node.name()]).run()?, &["veteran: adopted, with no reboot"]);
    assert_eq!(state()?, before);
    assert_eq!(explain(lab, node.name())?["id"], "healthy");

    each_format_lists_the_node(lab, &node)?;
    bash_completes_its_name(lab)?;
    its_journal_is_printed_and_followed(lab, &node)?;
    its_bundle_holds_no_secret(lab, &node)?;

    node.sh("systemctl stop okdctl-agent")?;
    wait_for("the watch to show that", || {
        let shown = watch.output()?;
        shown
            .lines()
            .rfind(|line| line.contains("veteran"))
            .filter(|line| line.contains("offline"))
            .map(drop)
            .context(shown.clone())
    })?;
    assert_eq!(explain(lab, node.name())?["id"], "agent-offline");
    assert_mentions(&failure(lab, &["logs", node.name()], 3)?, &["offline"]);
    assert_mentions(&failure(lab, &["explain", "vetran"], 3)?, &["veteran"]);
    Ok(())
}

fn each_format_lists_the_node(lab: &Lab, node: &Node) -> Result<()> {
    let get = |format| lab.okdctl(&["get", "nodes", node.name(), "-o", format]).run();
    assert_eq!(get("name")?, "veteran");
    assert_mentions(&get("wide")?, &["AGENT-ID", "Debian", &node.ipv4()]);
    assert!(!get("table")?.contains("AGENT-ID"));
    let json: Value = serde_json::from_str(&get("json")?)?;
    assert_eq!(json["items"][0]["boot_id"], node.boot_id()?);
    assert_eq!(serde_saphyr::from_str::<Value>(&get("yaml")?)?, json);
    Ok(())
}

/// Calls what the script has registered, as bash does on Tab.
fn bash_completes_its_name(lab: &Lab) -> Result<()> {
    const TAB: &str = r#"
        source <(okdctl completion bash)
        COMP_WORDS=(okdctl "$@") COMP_CWORD=$# COMP_TYPE=9
        $(complete -p okdctl | sed 's/.*-F \([^ ]*\).*/\1/') okdctl "${!#}" 2>/dev/null
        echo "${COMPREPLY[@]}""#;
    let complete = |words: &[&str]| lab.command("bash").args(["--norc", "-c", TAB, "bash"]).args(words).run();
    assert_eq!(complete(&["expl"])?, "explain");
    // A Tab that gets no answer within a second offers nothing.
    let answered = |words: &[&str]| {
        wait_for("an offer", || complete(words).ok().filter(|offer| !offer.is_empty()).context("none"))
    };
    for command in ["explain", "join", "logs", "support"] {
        assert_eq!(answered(&[command, "vete"])?, "veteran", "{command}");
    }
    assert_mentions(&answered(&["operation", "watch", "join"])?, &["join-"]);
    Ok(())
}

fn its_journal_is_printed_and_followed(lab: &Lab, node: &Node) -> Result<()> {
    let logs = |arguments: &[&str]| lab.okdctl(&["logs", node.name()]).args(arguments).outcome();
    let last = logs(&["kubelet", "--tail", "3"])?.stdout;
    assert_eq!(last.lines().map(|line| line.contains("kubelet")).collect::<Vec<_>>(), [true; 3], "{last}");
    assert_mentions(&logs(&["kublet"])?.stderr, &["no line of kublet.service"]);

    let follow = Background::start(&mut lab.okdctl(&["logs", node.name(), "--follow"]))?;
    follow.wait_for_line(&[": "])?;
    // More than the agent may send ahead of its reader.
    node.sh("{ seq -f 'number %g' 3000; echo that was all; } | systemd-cat")?;
    follow.wait_for_line(&["that was all"])?;
    assert_eq!(follow.output()?.matches(": number ").count(), 3000);
    drop(follow);
    okdctl_lab::wait_for("journalctl to end with its reader", || node.sh("! pgrep -x journalctl")).map(drop)
}

fn its_bundle_holds_no_secret(lab: &Lab, node: &Node) -> Result<()> {
    node.sh("{ cat /var/lib/kubelet/config.json; echo; cat /etc/kubernetes/kubeconfig /etc/okdctl/agent.yaml \
             /var/lib/kubelet/pki/kubelet-client-current.pem; echo HTTPS_PROXY=http://me:hunter2@proxy; } | systemd-cat")?;
    let key_line =
        node.sh("grep -A1 'BEGIN.*PRIVATE KEY' /var/lib/kubelet/pki/kubelet-client-current.pem | tail -n1")?;
    let agent_config: Value = serde_saphyr::from_str(&std::fs::read_to_string(lab.agent_config())?)?;
    let secrets = [
        lab.registry_auth()?,
        lab.bootstrap_token()?,
        key_line,
        agent_config["token"].as_str().unwrap().into(),
        "hunter2".into(),
    ];
    let journal = okdctl_lab::wait_for("the journal", || node.sh("journalctl -b -n 200 | grep -B200 hunter2"))?;
    assert_mentions(&journal, &secrets.each_ref().map(String::as_str));

    let folder = tempfile::tempdir()?;
    let archive = folder.path().join("bundle.tar.gz");
    let support = ["support", node.name(), "--file", archive.to_str().unwrap()];
    lab.okdctl(&support).run()?;
    assert_eq!(archive.metadata()?.permissions().mode() & 0o777, 0o600);
    assert_mentions(&failure(lab, &support, 2)?, &["it exists"]);
    Command::new("tar").arg("-xf").arg(&archive).current_dir(&folder).run()?;

    let mut everything = String::new();
    for path in walk(folder.path())?.iter().filter(|path| path.is_file() && **path != archive) {
        let text = std::fs::read_to_string(path)?;
        if path.extension().is_some_and(|ending| ending == "json") {
            serde_json::from_str::<Value>(&text)?;
        }
        assert_eq!(secrets.iter().position(|secret| text.contains(secret)), None, "in {}", path.display());
        everything += &format!("{}\n{text}", path.display());
    }
    assert_mentions(
        &everything,
        &["diagnosis.json", "journal/kubelet.service.log", "journal/previous-boot.log", "me:<hidden>@proxy"],
    );
    Ok(())
}

fn contexts_are_merged_chosen_and_removed(lab: &Lab) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (own, other) = (folder.path().join("new/config"), folder.path().join("other.yaml"));
    let okdctl = |arguments: &[&str]| {
        let mut command = lab.okdctl(arguments);
        command.env("OKDCTL_CONFIG", &own);
        command
    };
    assert_mentions(&okdctl(&["get", "nodes"]).outcome()?.stderr, &["there is no config", "config merge"]);
    okdctl(&["config", "merge"]).arg(lab.admin_config()).run()?;
    assert_eq!(own.metadata()?.permissions().mode() & 0o777, 0o600);
    okdctl(&["get", "nodes"]).run()?;
    let info = okdctl(&["config", "info", "-o", "json"]).run()?;
    assert!(!info.contains("PRIVATE"));
    let name = serde_json::from_str::<Value>(&info)?["items"][0]["name"].as_str().unwrap().to_string();

    // The same name, for a port of the lab where no controller listens.
    std::fs::write(&other, std::fs::read_to_string(lab.admin_config())?.replace(":7443", ":7444"))?;
    okdctl(&["config", "merge"]).arg(&other).run()?;
    let second = format!("{name}-2");
    let listed = okdctl(&["config", "contexts"]).run()?;
    assert!(listed.lines().any(|line| line.starts_with('*') && line.contains(&second)), "{listed}");
    assert_mentions(&okdctl(&["get", "nodes"]).outcome()?.stderr, &["cannot reach the controller", ":7444"]);
    okdctl(&["get", "nodes", "--context", &name]).run()?;

    assert_mentions(&okdctl(&["config", "remove", &second]).run()?, &["choose another"]);
    assert_mentions(&okdctl(&["config", "context", &second]).outcome()?.stderr, &["there is no context", &name]);
    okdctl(&["config", "use-context", &name]).run()?;
    assert_mentions(&lab.okdctl(&["config", "remove", &name]).outcome()?.stderr, &["is the controller's"]);
    for secret in [["user", "create", "private"], ["token", "create", "--output=agent-config"]] {
        std::fs::set_permissions(&other, Permissions::from_mode(0o644))?;
        assert!(okdctl(&secret).stdout(File::create(&other)?).status()?.success());
        assert_eq!(other.metadata()?.permissions().mode() & 0o777, 0o600);
    }
    okdctl(&["get", "nodes"]).run().map(drop)
}

fn each_command_has_a_manual_page(lab: &Lab) -> Result<()> {
    let folder = tempfile::tempdir()?;
    lab.okdctl(&["man"]).arg(folder.path()).run()?;
    for (page, words) in
        [("okdctl", "Exit codes"), ("okdctl-join", r"\-\-dry\-run"), ("okdctl-operation-retry", "step that failed")]
    {
        assert_mentions(&std::fs::read_to_string(folder.path().join(format!("{page}.1")))?, &[".TH", words]);
    }
    Ok(())
}
