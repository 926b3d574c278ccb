//! Ends a wait that cannot succeed, so that the operator gets a cause in seconds and not a timeout.

use std::{collections::HashSet, time::Duration};

use okdctl_proto::names::NodeName;
use tokio::time::sleep;

use crate::{
    cluster::Cluster,
    engine::{Halt, Halting, Run},
    explain::{self, Finding},
};

const LOOK_INTERVAL: Duration = Duration::from_secs(3);
/// With more nodes at work, each is looked at less often, so that all the looking costs no more than for this many.
const NODES_AT_FULL_PACE: usize = 200;
/// One more than is planned is let pass, for a power cut. CoreOS plans up to three.
const MOST_BOOTS: usize = 2;
const MOST_COREOS_BOOTS: usize = 4;

pub fn look_interval(run: &Run) -> Duration {
    let crowds = run.operation.controller.engine.nodes_at_work().div_ceil(NODES_AT_FULL_PACE);
    LOOK_INTERVAL * u32::try_from(crowds.max(1)).unwrap_or(u32::MAX)
}

pub struct Watchdog<'a> {
    run: &'a Run,
    cluster: &'a Cluster,
    boots: HashSet<String>,
}

impl<'a> Watchdog<'a> {
    pub fn new(run: &'a Run, cluster: &'a Cluster) -> Self {
        Self { run, cluster, boots: HashSet::new() }
    }

    /// Returns only with the name that a cloud has given the node in place of `name`.
    pub async fn guard(&mut self, name: &str) -> Halting<NodeName> {
        let (run, cluster) = (self.run, self.cluster);
        let deleted = async {
            cluster.nodes.wait(name, |node| node.map(drop)).await;
            cluster.nodes.wait(name, |node| node.is_none().then_some(())).await;
        };
        tokio::select! {
            biased;
            renamed = self.follow_host(name) => renamed,
            () = deleted => Err(Halt::node_deleted()),
            cause = lasting_fault(run) => Err(Halt::symptom(cause)),
        }
    }

    async fn follow_host(&mut self, name: &str) -> Halting<NodeName> {
        let agent = &self.run.agent;
        let mut sessions = agent.sessions();
        // The operator may have put the name right just before a retry.
        if agent.record().facts.node_name() != name {
            agent.fresh_facts(LOOK_INTERVAL).await;
        }
        loop {
            let facts = &agent.record().facts;
            self.boots.extend((!facts.boot_id.is_empty()).then(|| facts.boot_id.clone()));
            if self.boots.len() > if facts.coreos { MOST_COREOS_BOOTS } else { MOST_BOOTS } {
                let halt = Halt::failure(format!(
                    "the host keeps rebooting: okdctl has seen it in {} boots while it waited",
                    self.boots.len()
                ));
                let journal = explain::journal(agent, &[], true, explain::EVIDENCE_LINES).await;
                return Err(halt
                    .remedy(format!("Find what reboots it: `okdctl logs {name} --previous` has the whole boot."))
                    .evidence("the previous boot's last lines", journal));
            }
            if facts.node_name() != name {
                if !facts.kubelet_node_name.is_empty() {
                    return Ok(facts.node_name().parse()?);
                }
                let halt = Halt::failure(format!(
                    "the host came back as {}, and its credential is for {name}",
                    facts.node_name()
                ));
                return Err(halt.remedy(format!("Stop what renames it (DHCP, cloud-init), run `hostnamectl set-hostname {name}`, and restart its kubelet.")));
            }
            if tokio::time::timeout(look_interval(self.run), sessions.changed()).await.is_err() {
                agent.fresh_facts(LOOK_INTERVAL).await;
            }
        }
    }
}

/// A fault that waiting does not mend, once two looks in a row have found it.
async fn lasting_fault(run: &Run) -> String {
    let (mut previous_id, mut warned_ids) = (None, HashSet::new());
    loop {
        sleep(2 * look_interval(run)).await;
        let Finding { diagnosis, is_lasting, is_slow, .. } =
            explain::evaluate_node(&run.operation.controller, &run.agent).await;
        if is_slow && warned_ids.insert(diagnosis.id.clone()) {
            run.report_warning(&diagnosis.cause);
        }
        // In a new cluster, the network's pods cannot be created until its operators have come up.
        let is_fatal = is_lasting && (run.operation.spec.kind() != "install" || diagnosis.id != "network-pods-missing");
        if is_fatal && previous_id.as_ref() == Some(&diagnosis.id) {
            return diagnosis.cause;
        }
        previous_id = is_fatal.then_some(diagnosis.id);
    }
}
