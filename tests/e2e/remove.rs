//! `okdctl remove`.

use anyhow::{Result, ensure};
use okdctl_lab::bench::join_by_script;
use okdctl_lab::tree::Tree;
use okdctl_lab::{Lab, Node, NodeOptions, Run};

use crate::support::{assert_mentions, fails_saying, failure, files_with_secrets, join, run_pod};
use crate::workloads::{assert_same_lines, changing_nothing, deploy};

tests![
    a_removed_host_is_as_it_was_and_joins_again,
    a_join_that_failed_half_way_is_undone_and_a_lost_machine_is_forgotten,
    an_adopted_node_has_nothing_to_restore_and_keeps_its_volumes,
];

/// Every name, kind, mode, owner, link target and content in the places that a join writes to.
fn contents(node: &Node) -> Result<Vec<String>> {
    let listing = node.sh("find /etc /usr/local -printf '%p %y %m %U:%G %l\\n' | sort
         find /etc /usr/local -type f -exec sha256sum {} + | sort")?;
    Ok(listing.lines().map(String::from).collect())
}

fn remove(lab: &Lab, name: &str, options: &[&str]) -> Result<String> {
    let outcome = lab.okdctl(&["remove", name, "--yes"]).args(options).outcome()?;
    ensure!(outcome.code == Some(0), "{}", outcome.text());
    assert_eq!(lab.kubectl(&["get", "node", name, "--ignore-not-found"])?, "");
    Ok(outcome.text())
}

fn assert_has_left(lab: &Lab, node: &Node) -> Result<()> {
    assert_eq!(files_with_secrets(lab, node, &["/etc", "/var/lib/kubelet", "/var/lib/okdctl", "/run/okdctl"])?, "");
    assert_eq!(node.sh("test ! -e /var/lib/kubelet/pki; pgrep --list-name --exact 'kubelet|sleep' || true")?, "");
    Ok(())
}

fn a_removed_host_is_as_it_was_and_joins_again(lab: &Lab) -> Result<()> {
    let edit = |root: &Tree| root.write("/etc/sysctl.d/99-openshift.conf", "# The site's own\n", 0o640);
    let node = lab.add_node("returner", NodeOptions { edit: Some(&edit), ..Default::default() })?;
    let before = contents(&node)?;
    join(lab, &node)?;
    deploy(lab, "tenant", 1, 0)?;

    assert_mentions(&failure(lab, &["remove", "returner"], 2)?, &["--yes"]);
    let plan = changing_nothing(lab, &node, &["remove", "returner", "--dry-run"])?;
    assert_mentions(&plan, &["default/tenant", "/var/lib/kubelet/config.json", "/etc/kubernetes/kubelet.conf"]);
    remove(lab, "returner", &[])?;
    assert_has_left(lab, &node)?;
    assert_same_lines(&before, &contents(&node)?);
    assert_mentions(&changing_nothing(lab, &node, &["remove", "returner", "--yes"])?, &["nothing to remove"]);

    lab.kubectl(&["delete", "deployment", "tenant"])?;
    join(lab, &node)?;
    assert_eq!(run_pod(lab, &node, "echo back")?, "back");

    node.sh("echo 'vm.swappiness = 1' >>/etc/sysctl.d/99-openshift.conf")?;
    assert_mentions(&remove(lab, "returner", &[])?, &["/etc/sysctl.d/99-openshift.conf stays", "edited"]);
    assert_eq!(
        node.sh("cd /etc/sysctl.d; tail -n1 99-openshift.conf; cat 99-openshift.conf.before-okdctl")?,
        "vm.swappiness = 1\n# The site's own"
    );
    Ok(())
}

fn a_join_that_failed_half_way_is_undone_and_a_lost_machine_is_forgotten(lab: &Lab) -> Result<()> {
    let node = lab.add_node("half-way", NodeOptions::default())?;
    // The daemon writes every file before it finds that this unit is missing.
    node.sh("mv /usr/lib/systemd/system/openvswitch.service /root")?;
    let before = contents(&node)?;
    assert_mentions(&failure(lab, &["join", "half-way"], 1)?, &["apply"]);
    assert_ne!(files_with_secrets(lab, &node, &["/etc"])?, "");
    remove(lab, "half-way", &[])?;
    assert_has_left(lab, &node)?;
    assert_same_lines(&before, &contents(&node)?);

    node.sh("mv /root/openvswitch.service /usr/lib/systemd/system")?;
    join(lab, &node)?;
    node.sh("systemctl stop okdctl-agent")?;
    node.wait_for_agent("offline")?;
    assert_mentions(&failure(lab, &["remove", "half-way", "--yes"], 3)?, &["offline", "--forget"]);
    let forget = ["remove", "half-way", "--forget", "--yes"];
    fails_saying(lab, &forget, 3, &["kubelet still answers"])?;
    node.sh("iptables -I INPUT -p tcp --dport 10250 -j DROP")?;
    assert_mentions(&failure(lab, &forget, 3)?, &["still reports to the cluster"]);

    node.cut_power()?;
    assert_mentions(&remove(lab, "half-way", &["--forget"])?, &["revoked", "secrets stay on its disk"]);
    node.start()?;
    okdctl_lab::wait_for("the agent to be turned away", || node.sh("journalctl -b -u okdctl-agent | grep revoked"))?;
    Ok(())
}

fn an_adopted_node_has_nothing_to_restore_and_keeps_its_volumes(lab: &Lab) -> Result<()> {
    let node = lab.add_node("adopted", NodeOptions::default())?;
    join_by_script(lab, std::slice::from_ref(&node))?;
    join(lab, &node)?;
    // Bind mounts, which no change of device gives away. One is in use, and cannot be unmounted.
    node.sh("systemctl stop kubelet
         for name in idle busy; do
             volume=\"/var/lib/kubelet/pods/1/volumes/$name data\"
             mkdir -p /srv/$name \"$volume\"; echo precious >/srv/$name/file; mount --bind /srv/$name \"$volume\"
         done
         ln -s /srv/idle /var/lib/kubelet/pods/1/link
         systemd-run --service-type=exec --working-directory=\"$volume\" tail -f /dev/null")?;

    let output = remove(lab, "adopted", &[])?;
    assert_mentions(&output, &["nothing to restore", "busy data is still mounted"]);
    assert_eq!(node.sh("cat /srv/idle/file /srv/busy/file")?, "precious\nprecious");
    assert_eq!(node.sh("ls /var/lib/kubelet/pods/1/volumes")?, "busy data");
    assert_eq!(node.sh("test -e /etc/kubernetes/kubelet.conf; systemctl is-enabled kubelet || true")?, "disabled");
    assert_has_left(lab, &node)
}
