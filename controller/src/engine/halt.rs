//! Why a node's run ends early.

use okdctl_proto::{
    text::error_chain,
    v1::{Evidence, Failure, Fault, State, fault::Kind},
};

pub type Halting<T = ()> = Result<T, Halt>;

#[derive(Debug, Clone)]
pub struct Halt {
    pub state: State,
    pub failure: Box<Failure>,
    /// What the agent called it.
    pub kind: Kind,
    /// The agent says that the same attempt may succeed later.
    pub is_passing: bool,
    /// The cause is only a symptom, so `explain` is asked.
    pub needs_diagnosis: bool,
}

impl Halt {
    pub fn failure(cause: impl Into<String>) -> Self {
        let failure = Box::new(Failure { cause: cause.into(), ..Failure::default() });
        Self { state: State::Failed, failure, kind: Kind::Other, is_passing: false, needs_diagnosis: false }
    }

    /// For a run that has changed nothing.
    pub fn refusal(cause: impl Into<String>) -> Self {
        Self { state: State::Refused, ..Self::failure(cause) }
    }

    pub fn symptom(cause: impl Into<String>) -> Self {
        Self { needs_diagnosis: true, ..Self::failure(cause) }
    }

    pub fn node_deleted() -> Self {
        Self::failure("its Node was deleted")
            .remedy("Restart its kubelet, which registers it again, or run `okdctl join` for it.")
    }

    pub fn cancelled() -> Self {
        Self { state: State::Cancelled, ..Self::failure("the operation was cancelled") }
    }

    pub fn remedy(mut self, remedy: impl Into<String>) -> Self {
        self.failure.remedy = remedy.into();
        self
    }

    pub fn evidence(mut self, source: impl Into<String>, lines: Vec<String>) -> Self {
        if !lines.is_empty() {
            self.failure.evidence.push(Evidence { source: source.into(), lines });
        }
        self
    }
}

impl<E: Into<anyhow::Error>> From<E> for Halt {
    fn from(error: E) -> Self {
        Self::failure(error_chain(&error.into()))
    }
}

pub fn from_fault(fault: Fault) -> Halt {
    let kind = fault.kind();
    let remedy = match kind {
        Kind::Dns => "Give the node a DNS record or an /etc/hosts entry for that name.",
        Kind::Tcp => {
            "Check that the server runs, and that firewalls and the load balancer pass that port from this node."
        }
        Kind::Tls => {
            "Check the node's clock, and that this address leads to the cluster's own server. After a CA rotation, renew the server's certificate."
        }
        Kind::Proxy => {
            "If this server is internal, add it to noProxy in the cluster's Proxy object. Otherwise check the proxy."
        }
        Kind::McsBlocked => {
            "OVN-Kubernetes blocks this port on a node until the host reboots, also after `okdctl remove`. Reboot the host with `okdctl reboot NODE`, then join it again."
        }
        Kind::Http => "The server was reached: its own log says why it answered so.",
        Kind::Other | Kind::Program | Kind::Timeout | Kind::KeyLost | Kind::Unsupported => "",
    };
    Halt { kind, is_passing: fault.is_passing, ..Halt::failure(fault.message) }
        .remedy(remedy)
        .evidence("its last lines", fault.output)
}
