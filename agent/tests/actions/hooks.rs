//! The site's hooks. Those that run are tested in the lab.

use okdctl_proto::v1::{Command, RunHooks, command::Action};

use crate::support::{Machine, changes, command, fault};

fn hooks() -> Command {
    command(Action::RunHooks(RunHooks { point: "pre-cordon".into(), node_name: "a".into() }))
}

#[tokio::test]
async fn a_link_to_nothing_is_a_fault_and_no_hook_is_none() {
    assert_eq!(changes(&Machine::with_files(&[]).send(hooks()).await), [""; 0]);
    for path in ["/etc/okdctl/hooks/pre-cordon", "/etc/okdctl/hooks/pre-cordon/10-fence"] {
        let mut machine = Machine::with_files(&[]);
        machine.root.link(path, "/opt/gone");
        assert_eq!(fault(&machine.send(hooks()).await), format!("the hook {path} is a link to nothing"));
    }
}

#[tokio::test]
async fn a_name_that_is_nearly_right_gets_a_warning() {
    let mut machine =
        Machine::with_files(&[("/etc/okdctl/hooks/pre_cordon.sh", ""), ("/etc/okdctl/hooks/common.sh", "")]);
    changes(&machine.send(Command { check_only: true, ..hooks() }).await);
    assert_eq!(machine.said, ["/etc/okdctl/hooks/pre_cordon.sh is never run: name it /etc/okdctl/hooks/pre-cordon"]);
}
