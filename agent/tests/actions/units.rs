//! Units, and their journals.

use okdctl_proto::v1::{HostState, ReadJournal, UnitState, command::Action};

use crate::support::{Machine, changes, command, fault, programs::Unit};

fn unit(name: &str, is_wanted: bool) -> UnitState {
    UnitState { name: name.into(), enabled: Some(is_wanted), running: Some(is_wanted), ..UnitState::default() }
}

fn units(units: impl Into<Vec<UnitState>>) -> HostState {
    HostState { units: units.into(), ..HostState::default() }
}

#[tokio::test]
async fn only_what_differs_is_ordered_and_in_the_order_given() {
    let mut machine = Machine::with_files(&[]);
    machine.programs.install_unit("firewalld.service", Unit { enabled: true, running: true });
    machine.programs.install_unit("crio.service", Unit { enabled: true, running: false });
    machine.ensure(units([unit("firewalld.service", false), unit("crio.service", true)])).await;

    let orders = [
        "systemctl disable -- firewalld.service",
        "systemctl stop -- firewalld.service",
        "systemctl start -- crio.service",
    ];
    assert_eq!(machine.programs.orders(), orders);
}

#[tokio::test]
async fn a_missing_unit_is_a_fault_only_if_it_is_needed() {
    let mut machine = Machine::with_files(&[]);
    let optional = UnitState { if_installed: true, ..unit("tuned.service", true) };
    assert_eq!(machine.ensure(units([unit("firewalld.service", false), optional])).await, [""; 0]);

    let outcome = machine.send(command(Action::Ensure(units([unit("crio.service", true)])))).await;
    assert_eq!(fault(&outcome), "the unit crio.service is not installed");
}

#[tokio::test]
async fn a_unit_that_does_not_start_is_named_and_the_earlier_changes_are_reported() {
    let mut machine = Machine::with_files(&[]);
    machine.programs.install_unit("crio.service", Unit::default());
    machine.programs.answer("systemctl start", 1, "Job for crio.service failed");
    let outcome = machine.send(command(Action::Ensure(units([unit("crio.service", true)])))).await;

    assert_eq!(
        fault(&outcome),
        "cannot start crio.service: systemctl start exited with status 1\nJob for crio.service failed"
    );
    assert_eq!(outcome.changes[0].summary, "enable");
}

#[tokio::test]
async fn a_journal_is_read_with_its_secrets_hidden() {
    let mut machine = Machine::with_files(&[]);
    machine.programs.answer("journalctl", 0, "started\nproxy is http://me:hunter2@proxy");
    let request =
        ReadJournal { units: vec!["kubelet.service".into()], last_lines: Some(5), previous_boot: true, follow: false };
    changes(&machine.send(command(Action::ReadJournal(request))).await);

    assert_eq!(machine.said, ["started", "proxy is http://me:<hidden>@proxy"]);
    assert!(machine.programs.orders()[0].ends_with("--boot=-1 --lines=5 --unit=kubelet.service"));
}

#[tokio::test(start_paused = true)]
async fn a_journal_that_comes_line_by_line_goes_out_in_full_batches() {
    let (mut machine, lines) = (Machine::with_files(&[]), Vec::from_iter((0..2560).map(|number| number.to_string())));
    machine.programs.answer("journalctl", 0, &lines.join("\n"));
    changes(&machine.send(command(Action::ReadJournal(ReadJournal::default()))).await);

    assert_eq!((machine.batches, machine.said), (10, lines));
}

#[tokio::test]
async fn new_files_are_labelled_before_a_unit_starts_and_after_a_fault() {
    let files = [("/sys/fs/selinux/enforce", "1"), ("/usr/sbin/restorecon", ""), ("/etc/folder/file", "")];
    for (second, later_orders) in [("/etc/folder/file", 2), ("/etc/folder", 0)] {
        let mut machine = Machine::with_files(&files);
        machine.programs.install_unit("crio.service", Unit::default());
        machine.programs.answer("restorecon", 0, "");
        let files = ["/etc/a", second].map(|path| (path.into(), Default::default())).into();
        machine.send(command(Action::Ensure(HostState { files, ..units([unit("crio.service", true)]) }))).await;
        let orders = machine.programs.orders();
        assert_eq!(orders[0], "restorecon -i -- /etc/a");
        assert_eq!(orders.iter().filter(|order| order.ends_with("crio.service")).count(), later_orders);
    }
}
