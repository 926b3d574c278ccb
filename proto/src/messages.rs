//! What both ends read out of the generated messages.

use crate::v1::{
    Change, ConfigSummary, Facts, Lines, Spec, State, Survey, UnitStatuses, check_result::Verdict, command::Action,
    outcome::Answer, spec::Work,
};

impl Facts {
    /// The name under which this host's kubelet registers. Not yet validated.
    pub fn node_name(&self) -> String {
        let name = if self.kubelet_node_name.is_empty() { &self.hostname } else { &self.kubelet_node_name };
        name.to_lowercase()
    }
}

impl Change {
    /// The kind of the one that stands for all that a list has no room for.
    pub const UNLISTED: &str = "more";

    pub fn new(kind: &str, target: impl ToString, summary: impl ToString) -> Self {
        Self { kind: kind.into(), target: target.to_string(), summary: summary.to_string(), diff: String::new() }
    }
}

impl State {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }

    pub fn is_success(self) -> bool {
        matches!(self, Self::Done | Self::Unchanged)
    }

    pub fn word(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Done => "done",
            Self::Unchanged => "unchanged",
            Self::Failed => "failed",
            Self::Refused => "refused",
            Self::Cancelled => "cancelled",
            Self::Skipped => "skipped",
        }
    }
}

impl Verdict {
    pub fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Warning => "warning",
            Self::Failed => "failed",
            Self::Waived => "waived",
        }
    }
}

/// The defaults of `okdctl join`, and the limits of automatic joins.
impl crate::v1::Join {
    pub const AT_ONCE: u32 = 25;
    pub const MOST_FAILURES: u32 = 3;
}

impl crate::v1::Operation {
    pub fn retry_command(&self) -> String {
        format!("okdctl operation retry {} {}", self.id, self.retry_options).trim_end().into()
    }
}

impl Spec {
    pub fn kind(&self) -> &'static str {
        match self.work {
            Some(Work::Join(_)) => "join",
            Some(Work::Check(_)) => "check",
            Some(Work::Upgrade(_)) => "upgrade",
            Some(Work::Configure(_)) => "configure",
            Some(Work::Reboot(_)) => "reboot",
            Some(Work::Recover(_)) => "recover",
            Some(Work::Remove(_)) => "remove",
            Some(Work::Install(_)) => "install",
            None => "unknown",
        }
    }

    pub fn changes_nothing(&self) -> bool {
        self.dry_run || matches!(self.work, Some(Work::Check(_)))
    }
}

impl Action {
    pub fn name(&self) -> &'static str {
        match self {
            Self::ReportFacts(_) => "report facts",
            Self::Survey(_) => "survey",
            Self::Probe(_) => "probe",
            Self::FetchConfig(_) => "fetch config",
            Self::Ensure(_) => "ensure host state",
            Self::InstallTrust(_) => "install trust",
            Self::PullImage(_) => "pull image",
            Self::ApplyConfig(_) => "apply config",
            Self::RequestCredential(_) => "request credential",
            Self::InstallCredential(_) => "install credential",
            Self::Reboot(_) => "reboot",
            Self::ReadJournal(_) => "read journal",
            Self::InspectUnits(_) => "inspect units",
            Self::Release(_) => "release",
            Self::UpgradePackages(_) => "upgrade packages",
            Self::RunHooks(_) => "run hooks",
            Self::StartService(_) => "start service",
            Self::EndTrial(_) => "end trial",
            Self::StopNode(_) => "stop node",
            Self::Restore(_) => "restore",
            Self::PrepareStorage(_) => "prepare storage",
            Self::OrderUnits(_) => "order units",
            Self::StageOs(_) => "stage OS",
        }
    }

    /// Such a command is journalled, and runs once per ID.
    pub fn changes_host(&self) -> bool {
        !matches!(
            self,
            Self::ReportFacts(_)
                | Self::Survey(_)
                | Self::Probe(_)
                | Self::FetchConfig(_)
                | Self::RequestCredential(_)
                | Self::ReadJournal(_)
                | Self::InspectUnits(_)
                | Self::Release(_)
        )
    }
}

macro_rules! picks {
    ($($name:ident: $variant:ident($payload:ty)),*) => {
        impl Answer {
            $(pub fn $name(self) -> Option<$payload> {
                if let Self::$variant(payload) = self { Some(payload) } else { None }
            })*
        }
    };
}

picks!(facts: Facts(Facts), survey: Survey(Survey), config: Config(ConfigSummary), text: Text(String), units: Units(UnitStatuses), left: Left(Lines));
