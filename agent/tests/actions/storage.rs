//! Containers' storage, and a device for it.

use okdctl_proto::v1::{Command, PrepareStorage, command::Action};

use crate::support::{Machine, changes, command, fault};

const CONFIG: &str = "/etc/containers/storage.conf";
const ROOT_MOUNT: &str = "UUID=1 / xfs defaults 0 0\n";

fn prepare(device: &str) -> Action {
    Action::PrepareStorage(PrepareStorage { device: device.into() })
}

fn with_device(content: &str) -> Machine {
    Machine::with_files(&[("/dev/vdb", content), ("/usr/sbin/mkfs.xfs", ""), ("/etc/fstab", ROOT_MOUNT)])
}

fn orders(machine: &Machine) -> Vec<String> {
    machine.programs.orders().into_iter().filter(|order| !order.starts_with("blkid")).collect()
}

#[tokio::test]
async fn the_driver_becomes_overlay_and_other_settings_stay() {
    for before in ["[storage]\ndriver = \"vfs\"\nrunroot = \"/r\"\n", "[storage]\nrunroot = \"/r\"\n"] {
        let mut machine = Machine::with_files(&[(CONFIG, before)]);
        machine.converge(prepare("")).await;
        let after = machine.root.read(CONFIG).unwrap();
        assert_eq!(after.replace(' ', ""), "[storage]\ndriver=\"overlay\"\nrunroot=\"/r\"\n");
    }
    let mut machine = Machine::with_files(&[(CONFIG, "[storage]\ndriver = \"overlay\"\n")]);
    assert_eq!(machine.converge(prepare("")).await, [""; 0]);
}

#[tokio::test]
async fn a_blank_device_is_formatted_and_mounted_but_not_in_check_mode() {
    let mut machine = with_device(&"\0".repeat(4096));
    let before = machine.root.snapshot();
    let foretold = changes(&machine.send(Command { check_only: true, ..command(prepare("/dev/vdb")) }).await);
    assert!(foretold[0].starts_with("device /dev/vdb: format"), "{foretold:?}");
    assert_eq!((machine.root.snapshot(), orders(&machine)), (before, vec![]));

    changes(&machine.send(command(prepare("/dev/vdb"))).await);
    assert_eq!(orders(&machine), ["mkfs.xfs -L okdctl-ctr /dev/vdb", "mount /var/lib/containers"]);
    let fstab = format!("{ROOT_MOUNT}UUID=77 /var/lib/containers xfs defaults,prjquota 0 0\n");
    assert_eq!(machine.root.read("/etc/fstab"), Some(fstab));
}

#[tokio::test]
async fn a_device_that_is_not_blank_is_left_alone() {
    for (content, device, cause) in [
        ("LABEL=data\nUUID=2\nTYPE=ext4\n", "/dev/vdb", "it holds ext4"),
        ("PTTYPE=gpt\n", "/dev/vdb", "it holds gpt"),
        ("\0\0\0\0a database", "/dev/vdb", "data of an unknown kind"),
        ("", "/dev/vdc", "there is no device /dev/vdc"),
        ("", "/etc/fstab", "there is no device /etc/fstab"),
    ] {
        let mut machine = with_device(content);
        let message = fault(&machine.send(command(prepare(device))).await);
        assert!(message.contains(cause), "{message}");
        assert_eq!((machine.root.read("/etc/fstab").unwrap(), orders(&machine)), (ROOT_MOUNT.into(), vec![]));
    }
}

#[tokio::test]
async fn a_device_that_okdctl_formatted_is_mounted_as_it_is() {
    let mut machine = with_device("LABEL=okdctl-ctr\nUUID=5\nTYPE=xfs\n");
    for _ in 0..2 {
        changes(&machine.send(command(prepare("/dev/vdb"))).await);
    }
    assert!(orders(&machine).iter().all(|order| order == "mount /var/lib/containers"));
    let fstab = format!("{ROOT_MOUNT}UUID=5 /var/lib/containers xfs defaults,prjquota 0 0\n");
    assert_eq!(machine.root.read("/etc/fstab"), Some(fstab));
}
