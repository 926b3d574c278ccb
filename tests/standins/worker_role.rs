//! OKD's kubelet registers with the worker role, which upstream's refuses to ask for. So the lab adds that label to
//! each Node that a kubelet creates.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Lab;

pub(crate) fn label_new_node(lab: &Lab, name: &str, node: &Value) -> Result<()> {
    if node["metadata"]["labels"]["node.openshift.io/os_id"].is_null() {
        return Ok(());
    }
    lab.patch(
        &format!("/api/v1/nodes/{name}"),
        &json!({"metadata": {"labels": {"node-role.kubernetes.io/worker": ""}}}),
    )
}
