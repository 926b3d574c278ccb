//! What holds for every command: it runs once, and stays within the root.

use okdctl_proto::v1::{Command, Empty, FileState, HostState, Reboot, command::Action};

use crate::support::{BOOT_ID, Machine, changes, command, fault};

fn write(path: &str) -> Action {
    let file = FileState { content: "ours".into(), ..FileState::default() };
    Action::Ensure(HostState { files: [(path.into(), file)].into(), ..HostState::default() })
}

fn reboot() -> Command {
    command(Action::Reboot(Reboot { leave_boot_id: "first-boot".into() }))
}

#[tokio::test]
async fn a_resent_command_gets_its_first_outcome_until_its_operation_ends() {
    let (mut machine, order) = (Machine::with_files(&[]), command(write("/etc/motd")));
    let first = machine.send(order.clone()).await;
    assert_eq!(changes(&first), ["file /etc/motd: create, mode 0644"]);
    machine.root.write("/etc/motd", "theirs");

    assert_eq!(machine.send(order.clone()).await, first);
    machine.root.write(BOOT_ID, "second-boot");
    let mut machine = machine.restart_agent();
    assert_eq!(machine.send(order.clone()).await, first);
    assert_eq!(machine.root.read("/etc/motd").unwrap(), "theirs");

    machine.send(command(Action::Release(Empty {}))).await;
    assert_eq!(changes(&machine.restart_agent().send(order).await), ["file /etc/motd: change"]);
}

#[tokio::test]
async fn a_resent_command_that_changed_nothing_does_not_run_again_either() {
    let (mut machine, order) = (Machine::with_files(&[("/etc/motd", "ours")]), command(write("/etc/motd")));
    assert_eq!(changes(&machine.send(order.clone()).await), [""; 0]);
    machine.root.write("/etc/motd", "a later step's");
    assert_eq!(changes(&machine.send(order).await), [""; 0]);
}

#[tokio::test]
async fn a_new_agent_removes_the_files_that_the_last_one_was_writing() {
    let mut machine = Machine::with_files(&[("/etc/app/.okdctl-theirs", "theirs")]);
    machine.send(command(write("/etc/app/file"))).await;
    machine.send(Command { on_trial: true, ..command(write("/etc/tried/file")) }).await;
    let partial = ["/etc/app", "/etc/tried", "/var/lib/okdctl", "/var/lib/kubelet/pki"]
        .map(|folder| format!("{folder}/.okdctl-partial-a1B2c3"));
    partial.iter().for_each(|path| machine.root.write(path, "half"));

    let machine = machine.restart_agent();
    assert_eq!(partial.map(|path| machine.root.read(&path)), [None, None, None, None]);
    assert_eq!(machine.root.read("/etc/app/file").unwrap(), "ours");
    assert_eq!(machine.root.read("/etc/app/.okdctl-theirs").unwrap(), "theirs");
}

#[tokio::test]
async fn a_boot_is_left_once() {
    let (mut machine, order) = (Machine::with_files(&[]), reboot());
    assert_eq!(changes(&machine.send(Command { check_only: true, ..reboot() }).await), ["host the host: reboot"]);
    assert_eq!(machine.programs.orders(), [""; 0]);

    // Resent while it runs, after it has ended, and to a new agent in the same boot.
    machine.executor.accept(order.clone());
    machine.send(order.clone()).await;
    machine.send(order.clone()).await;
    let mut machine = machine.restart_agent();
    machine.send(order).await;
    // Sent anew, by a controller that never got the answer.
    machine.root.write(BOOT_ID, "second-boot");
    assert_eq!(changes(&machine.send(reboot()).await), [""; 0]);
    assert_eq!(machine.programs.orders(), ["systemctl reboot"]);
}

#[tokio::test]
async fn a_reboot_fails_if_it_is_refused_or_could_not_be_told() {
    let mut machine = Machine::with_files(&[]);
    machine.programs.answer("systemctl reboot", 143, "");
    assert_eq!(changes(&machine.send(reboot()).await).len(), 1, "the shutdown may end systemctl");
    machine.programs.answer("systemctl reboot", 1, "Operation inhibited by \"backup\"");
    assert!(fault(&machine.send(reboot()).await).contains("inhibited"));

    let mut machine = Machine::with_files(&[(BOOT_ID, "")]);
    assert!(fault(&machine.send(command(Action::Reboot(Reboot::default()))).await).contains("no boot ID"));
    assert_eq!(machine.programs.orders(), [""; 0]);
}

#[tokio::test]
async fn links_cannot_lead_out_of_the_root() {
    let outside = tempfile::tempdir().unwrap();
    let (folder, file) = (outside.path().to_str().unwrap(), outside.path().join("file"));
    std::fs::write(&file, "theirs").unwrap();
    let climbing = format!("{}{folder}", "../".repeat(30));
    for (link, target) in [("/etc/app", folder), ("/etc/app", &climbing), ("/etc/app/file", file.to_str().unwrap())] {
        let mut machine = Machine::with_files(&[]);
        machine.root.link(link, target);
        machine.converge(write("/etc/app/file")).await;

        assert_eq!(machine.root.read(file.to_str().unwrap()).unwrap(), "ours", "{link} to {target}");
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "theirs");
    }
}

#[tokio::test]
async fn a_loop_of_links_is_a_fault() {
    let mut machine = Machine::with_files(&[]);
    machine.root.link("/etc/motd", "motd");
    assert_eq!(fault(&machine.send(command(write("/etc/motd"))).await), "/etc/motd leads into a loop of links");
}
