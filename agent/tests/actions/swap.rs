//! Swap, wherever it comes from.

use okdctl_proto::v1::{HostState, command::Action};

use crate::support::{Machine, command, fault};

const DATA_MOUNTS: &str = "UUID=1 / xfs defaults 0 0\n/dev/sdb /srv/swapdata xfs defaults 0 0\n";

fn swap_off() -> HostState {
    HostState { swap_off: true, ..HostState::default() }
}

struct Source {
    files: &'static [(&'static str, &'static str)],
    device: &'static str,
    masked: &'static [&'static str],
}

const SOURCES: [Source; 3] = [
    Source {
        files: &[
            ("/etc/fstab", "/dev/sdb /srv/swapdata xfs defaults 0 0\n/dev/sda2 none swap sw 0 0\n"),
            ("/run/systemd/generator/dev-sda2.swap", "[Unit]\nSourcePath=/etc/fstab\n"),
        ],
        device: "/dev/sda2",
        masked: &[],
    },
    Source {
        files: &[
            ("/etc/systemd/system/own.swap", "[Swap]\nWhat=/own\n"),
            ("/usr/lib/systemd/system/vendor.swap", "[Swap]\n"),
        ],
        device: "/own",
        masked: &["own.swap", "vendor.swap"],
    },
    Source {
        files: &[
            ("/usr/lib/systemd/zram-generator.conf", "[zram0]\nzram-size = ram\n"),
            ("/run/systemd/generator/dev-zram0.swap", "[Swap]\nWhat=/dev/zram0\n"),
        ],
        device: "/dev/zram0",
        masked: &["dev-zram0.swap"],
    },
];

#[tokio::test]
async fn each_source_is_turned_off_singly_and_together() {
    for mix in 1..8 {
        let sources =
            || SOURCES.iter().enumerate().filter(move |(place, _)| mix >> place & 1 == 1).map(|(_, source)| source);
        let mut machine = Machine::with_files(&sources().flat_map(|source| source.files).copied().collect::<Vec<_>>());
        let areas: String = sources().map(|source| format!("{} partition 1024 0 -2\n", source.device)).collect();
        machine.root.write("/proc/swaps", &format!("Filename Type Size Used Priority\n{areas}"));

        let changes = machine.ensure(swap_off()).await;

        assert_eq!(machine.programs.orders(), ["swapoff --all"]);
        assert!(machine.root.is_masked("swap.target"));
        for source in sources() {
            assert!(changes.contains(&format!("swap {}: turn off", source.device)), "{changes:?}");
            assert!(source.masked.iter().all(|unit| machine.root.is_masked(unit)), "{changes:?}");
        }
        let fstab = (mix & 1 == 1).then_some("/dev/sdb /srv/swapdata xfs defaults 0 0\n#/dev/sda2 none swap sw 0 0\n");
        assert_eq!(machine.root.read("/etc/fstab").as_deref(), fstab);
        assert!(!machine.root.is_masked("dev-sda2.swap"));
    }
}

#[tokio::test]
async fn zram_that_starts_at_the_next_boot_is_masked_and_its_file_systems_are_spared() {
    let config = "[zram0]\nzram-size = ram / 2\n\n[zram1]\nmount-point = /var/compressed\n";
    let mut machine = Machine::with_files(&[
        ("/etc/systemd/zram-generator.conf", config),
        ("/usr/lib/systemd/zram-generator.conf.d/more.conf", "# [zram3]\n[zram2]\r\n"),
    ]);
    machine.ensure(swap_off()).await;

    assert_eq!(
        ["dev-zram0.swap", "dev-zram2.swap", "dev-zram3.swap"].map(|unit| machine.root.is_masked(unit)),
        [true, true, false]
    );
    assert_eq!(machine.root.read("/etc/systemd/zram-generator.conf").unwrap(), config);
    assert_eq!(machine.programs.orders(), [""; 0]);
}

#[tokio::test]
async fn a_host_without_swap_is_left_alone_with_or_without_an_fstab() {
    for files in [&[][..], &[("/etc/fstab", DATA_MOUNTS)]] {
        assert_eq!(Machine::with_files(files).ensure(swap_off()).await, [""; 0]);
    }
}

#[tokio::test]
async fn swap_stays_where_it_is_not_to_be_turned_off() {
    assert_eq!(Machine::with_files(SOURCES[0].files).ensure(HostState::default()).await, [""; 0]);
}

#[tokio::test]
async fn a_failing_swapoff_is_quoted() {
    let mut machine = Machine::with_files(&[("/proc/swaps", "/own file 1024 512 -2\n")]);
    machine.programs.answer("swapoff", 2, "swapoff: /own: Cannot allocate memory");
    let outcome = machine.send(command(Action::Ensure(swap_off()))).await;
    assert_eq!(fault(&outcome), "swapoff exited with status 2\nswapoff: /own: Cannot allocate memory");
}
