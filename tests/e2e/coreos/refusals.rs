//! Joins that are refused before any change.

use anyhow::Result;
use okdctl_lab::{Lab, Node, NodeOptions};
use serde_json::json;

use super::{add_node, create_pool};
use crate::preflight::{Report, set_for_now, snapshot};

tests![
    a_live_system_is_refused,
    a_pool_that_needs_ignition_is_refused,
    a_profile_with_packages_is_refused,
    a_hypershift_cluster_is_refused,
    fedora_coreos_is_refused_unless_waived,
];

const WAIVE_ALL: &str = "--ignore-preflight-errors=all";

/// The join must fail the check `check_id` and no other, and must change nothing.
fn assert_refused(lab: &Lab, node: &Node, options: &[&str], check_id: &str, phrases: &[&str]) -> Result<()> {
    let before = snapshot(lab, node)?;
    let report = Report::of(lab, &[&["join", node.name()], options].concat(), 3)?;
    assert_eq!(report.with("failed"), [check_id]);
    report.assert_check(check_id, "failed", phrases);
    assert_eq!(snapshot(lab, node)?, before);
    Ok(())
}

fn a_live_system_is_refused(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "live")?;
    node.sh("touch /run/ostree-live")?;
    assert_refused(lab, &node, &[WAIVE_ALL], "os", &["live system", "coreos-installer"])
}

fn a_pool_that_needs_ignition_is_refused(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "encrypted")?;
    for section in ["luks", "disks", "raid", "filesystems", "links", "directories"] {
        let config = create_pool(lab, section, json!({"config": {"storage": {section: [{"name": "root"}]}}}))?;
        let options = [WAIVE_ALL, "--pool", section];
        assert_refused(lab, &node, &options, "ignition", &[&config, &format!("storage.{section}")])?;
    }
    let package_based = lab.add_node("unencrypted", NodeOptions::default())?;
    assert_refused(lab, &package_based, &[WAIVE_ALL, "--pool=luks"], "ignition", &["storage.luks"])
}

fn a_profile_with_packages_is_refused(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "packaged")?;
    let path = lab.path("with-packages.yaml");
    std::fs::write(&path, "extends: coreos\npackages: [htop]\n")?;
    let file = path.to_str().unwrap();
    assert_refused(lab, &node, &[WAIVE_ALL, "-f", file], "packages", &["htop", "CoreOS"])?;
    assert_refused(lab, &node, &[WAIVE_ALL, "-f", file, "--dry-run"], "packages", &["htop", "CoreOS"])?;
    Report::of(lab, &["configure", node.name(), "-f", file], 3)?.assert_check("packages", "failed", &["htop"]);
    Ok(())
}

fn a_hypershift_cluster_is_refused(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "hosted")?;
    let path = "/apis/config.openshift.io/v1/infrastructures/cluster";
    let _restore = set_for_now(lab, path, "/status/controlPlaneTopology", json!("External"))?;
    assert_refused(lab, &node, &[WAIVE_ALL], "topology", &["HyperShift", "NodePool"])
}

fn fedora_coreos_is_refused_unless_waived(lab: &Lab) -> Result<()> {
    let node = add_node(lab, "fcos")?;
    node.sh("sed -i s/^ID=.*/ID=fedora/ /usr/lib/os-release")?;
    assert_refused(lab, &node, &[], "os", &["Fedora CoreOS"])?;
    Report::of(lab, &["join", node.name(), "--ignore-preflight-errors=os"], 0)?.assert_check(
        "os",
        "waived",
        &["Fedora"],
    );
    node.ensure_joined()
}
