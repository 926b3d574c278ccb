//! etcd and the Kubernetes control plane.

use std::fs;

use anyhow::Result;
use base64::prelude::*;
use serde_json::json;

use crate::network::SERVICES_IPV4;
use crate::{Lab, Run};

pub const MANAGER_FLAGS: &str = "--kube-api-qps=200 --kube-api-burst=400
    --cluster-signing-cert-file=PKI/kube-ca.crt --cluster-signing-key-file=PKI/kube-ca.key
    --root-ca-file=PKI/kube-ca.crt --service-account-private-key-file=PKI/api.key";

pub fn api_server_flags() -> String {
    // The kubelet's authority is set so that `kubectl logs` works only with a serving certificate, as on OKD.
    format!(
        "--etcd-servers=http://127.0.0.1:2379 --bind-address=:: --advertise-address={SERVICES_IPV4}
         --tls-cert-file=PKI/api.crt --tls-private-key-file=PKI/api.key --client-ca-file=PKI/kube-ca.crt
         --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged
         --service-cluster-ip-range=172.30.0.0/16 --service-account-issuer=https://kubernetes.default.svc
         --service-account-key-file=PKI/api.crt --service-account-signing-key-file=PKI/api.key
         --kubelet-client-certificate=PKI/admin.crt --kubelet-client-key=PKI/admin.key
         --kubelet-certificate-authority=PKI/kube-ca.crt --kubelet-preferred-address-types=InternalIP"
    )
}

impl Lab {
    /// Starts `program` with `flags`, in which a word is a flag and `PKI` the directory of certificates.
    fn start_component(&self, program: &str, flags: &str) -> Result<()> {
        let pki = self.path("pki");
        let flags = flags.split_whitespace().map(|flag| flag.replace("=PKI", &format!("={}", pki.display())));
        self.daemon(program).start(self.command(program).args(flags))
    }

    pub(crate) fn admin_kubeconfig(&self) -> Result<String> {
        let admin = json!({
            "client-certificate-data": BASE64_STANDARD.encode(self.certificate("admin")?),
            "client-key-data": BASE64_STANDARD.encode(fs::read(self.key_file("admin"))?),
        });
        self.kubeconfig_for(SERVICES_IPV4, admin)
    }

    /// Does not wait: other parts start meanwhile.
    pub(crate) fn start_api_server(&self) -> Result<()> {
        fs::write(self.kubeconfig(), self.admin_kubeconfig()?)?;
        self.start_component("etcd", &format!("--data-dir={} --unsafe-no-fsync", self.path("etcd").display()))?;
        self.daemon("etcd").wait_until(|| self.curl().arg("http://127.0.0.1:2379/health").run())?;
        let rule = json!({"level": "Metadata", "users": ["system:serviceaccount:okdctl:okdctl-controller"]});
        let policy = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["ResponseStarted", "ResponseComplete"], "rules": [rule]});
        fs::write(self.path("audit-policy.json"), policy.to_string())?;
        self.launch_api_server()
    }

    fn launch_api_server(&self) -> Result<()> {
        let audit = "--audit-policy-file=PKI/../audit-policy.json --audit-log-path=PKI/../logs/audit.log";
        self.start_component("kube-apiserver", &format!("{} {audit}", api_server_flags()))
    }

    /// How many requests the API server has had from the controller, by its own audit log.
    pub fn requests_of_controller(&self) -> Result<usize> {
        Ok(fs::read_to_string(self.path("logs/audit.log"))?.lines().count())
    }

    /// For kubelets that send no heartbeats: their Nodes stay as they last reported.
    pub fn pause_node_controller(&self) -> Result<()> {
        self.daemon("kube-controller-manager").kill()?;
        self.start_as_admin(
            "kube-controller-manager",
            &format!("{MANAGER_FLAGS} --controllers=*,-node-lifecycle-controller"),
        )
    }

    fn start_as_admin(&self, program: &str, flags: &str) -> Result<()> {
        let kubeconfig = self.kubeconfig();
        self.start_component(
            program,
            &format!("--kubeconfig={} --leader-elect=false --secure-port=0 {flags}", kubeconfig.display()),
        )
    }

    /// Kills the API server, runs `meanwhile`, and starts the server again whatever came of that.
    pub fn without_api_server(&self, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        self.daemon("kube-apiserver").kill()?;
        let result = meanwhile();
        self.launch_api_server()?;
        self.daemon("kube-apiserver").wait_until(|| self.api("/readyz").run())?;
        result
    }

    pub(crate) fn finish_control_plane(&self) -> Result<()> {
        self.daemon("kube-apiserver").wait_until(|| self.api("/readyz").run())?;
        self.start_as_admin("kube-controller-manager", MANAGER_FLAGS)?;
        self.start_as_admin("kube-scheduler", "")?;
        let manager = self.daemon("kube-controller-manager");
        manager.wait_until(|| self.get("/api/v1/namespaces/default/serviceaccounts/default")).map(drop)
    }
}
