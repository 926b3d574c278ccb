//! What `remove` puts back, and what it must not.

use okdctl_proto::v1::{Command, EndTrial, FileState, HostState, Lines, Restore, command::Action, outcome::Answer};

use crate::support::{Machine, changes, command};

fn with_line(line: &str) -> Action {
    let lines = [("/etc/hosts".into(), Lines { lines: vec![line.into()] })].into();
    Action::Ensure(HostState { lines, ..HostState::default() })
}

fn with_file(path: &str, content: &str) -> Action {
    let files = [(path.into(), FileState { content: content.into(), ..FileState::default() })].into();
    Action::Ensure(HostState { files, ..HostState::default() })
}

async fn restore(machine: &mut Machine) -> String {
    let outcome = machine.send(command(Action::Restore(Restore { undo_join: true }))).await;
    let Some(Answer::Left(left)) = outcome.answer else { panic!("{outcome:?}") };
    left.lines.join("\n")
}

#[tokio::test]
async fn an_edit_between_two_of_okdctls_is_not_lost() {
    for (on_trial, edit) in [(false, ""), (true, ""), (false, "theirs\n"), (true, "theirs\n")] {
        let mut machine = Machine::with_files(&[("/etc/hosts", "old\n")]);
        changes(&machine.send(command(with_line("first"))).await);
        machine.root.write("/etc/hosts", &format!("old\nfirst\n{edit}"));
        changes(&machine.send(Command { on_trial, ..command(with_line("second")) }).await);
        let keep = EndTrial { keep: true, node_service: "kubelet.service".into() };
        changes(&machine.send(command(Action::EndTrial(keep))).await);

        assert_eq!(restore(&mut machine).await.contains("/etc/hosts stays"), !edit.is_empty());
        let expected = if edit.is_empty() { "old\n" } else { "old\nfirst\ntheirs\nsecond\n" };
        assert_eq!(machine.root.read("/etc/hosts").unwrap(), expected);
    }
}

#[tokio::test]
async fn an_earlier_secret_is_not_put_back() {
    let path = okdctl_proto::ignition::PULL_SECRET;
    let mut machine = Machine::with_files(&[(path, "earlier")]);
    machine.converge(with_file(path, "later")).await;
    restore(&mut machine).await;
    assert_eq!(machine.root.read(path), None);
}

#[tokio::test]
async fn a_file_that_okdctl_has_replaced_since_an_edit_is_put_back() {
    let mut machine = Machine::with_files(&[("/etc/site", "old")]);
    machine.converge(with_file("/etc/site", "first")).await;
    machine.root.write("/etc/site", "theirs");
    machine.converge(with_file("/etc/site", "second")).await;
    assert_eq!((&*restore(&mut machine).await, &*machine.root.read("/etc/site").unwrap()), ("", "old"));
}
