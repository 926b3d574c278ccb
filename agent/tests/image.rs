//! `okdctl-agent image`, as a build calls it: the real program, on a folder. No test lets it run another program.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

struct Image {
    /// Holds the root, and files beside it.
    folder: tempfile::TempDir,
}

impl Image {
    fn new() -> Self {
        let image = Self { folder: tempfile::tempdir().unwrap() };
        image.write("/etc/os-release", "ID=centos\n");
        image.write_config("../agent.yaml", "okd1.id.secret");
        image
    }

    fn sealed() -> Self {
        let image = Self::new();
        image.succeed(&["prepare", "--skip-packages", "--config", "agent.yaml"]);
        image.succeed(&["seal"]);
        image
    }

    fn path(&self, path: &str) -> PathBuf {
        self.folder.path().join("root").join(path.trim_start_matches('/'))
    }

    fn vacate(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        let _ = fs::remove_file(self.path(path));
        self.path(path)
    }

    fn write(&self, path: &str, text: &str) {
        fs::write(self.vacate(path), text).unwrap();
    }

    fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.vacate(path)).unwrap();
    }

    fn write_config(&self, path: &str, token: &str) {
        let ca = rcgen::generate_simple_self_signed(["ca".to_string()]).unwrap().cert.pem();
        self.write(path, &serde_json::json!({"controllers": ["c"], "ca": ca, "token": token}).to_string());
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    fn has(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    fn run(&self, arguments: &[&str]) -> (bool, String) {
        let mut agent = Command::new(env!("CARGO_BIN_EXE_okdctl-agent"));
        agent
            .current_dir(self.folder.path())
            .env("PATH", "/nowhere")
            .arg("image")
            .args(arguments)
            .args(["--root", "root"]);
        let output = agent.output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn succeed(&self, arguments: &[&str]) -> String {
        let (is_success, text) = self.run(arguments);
        assert!(is_success, "{text}");
        text
    }
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => {
                found.extend(contents(&entry.path()).into_iter().chain([(entry.path(), Vec::new())]))
            }
            kind => drop(
                found.insert(entry.path(), if kind.is_file() { fs::read(entry.path()).unwrap() } else { Vec::new() }),
            ),
        }
    }
    found
}

#[test]
fn prepare_leaves_the_kubelet_disabled_and_the_agent_enabled() {
    let image = Image::new();
    image
        .link("/etc/systemd/system/multi-user.target.wants/kubelet.service", "/usr/lib/systemd/system/kubelet.service");
    image.write("/etc/fstab", "/dev/a / xfs defaults\n/dev/b none swap sw\n");
    let prepare = ["prepare", "--skip-packages", "--config", "agent.yaml"];
    let before = contents(&image.path("/"));
    assert!(image.succeed(&[&prepare[..], &["--dry-run"]].concat()).contains("/etc/fstab"));
    assert!(contents(&image.path("/")) == before);

    image.succeed(&prepare);
    assert!(!image.has("/etc/systemd/system/multi-user.target.wants/kubelet.service"));
    let enabled =
        fs::read_link(image.path("/etc/systemd/system/multi-user.target.wants/okdctl-agent.service")).unwrap();
    assert!(image.read(enabled.to_str().unwrap()).contains("Type=notify") && image.has("/usr/local/bin/okdctl-agent"));
    assert!(
        image
            .read("/etc/systemd/system/kubelet.service.d/05-after-cloud-init.conf")
            .contains("After=cloud-init.service")
    );
    assert_eq!(
        image.read("/etc/kubernetes/kubelet-env"),
        "CONFIG_FILE=/etc/kubernetes/kubelet.conf\nKUBECONFIG=/etc/kubernetes/kubeconfig\n"
    );
    assert_eq!(image.read("/etc/fstab"), "/dev/a / xfs defaults\n#/dev/b none swap sw\n");
    assert_eq!(image.path("/etc/okdctl/agent.yaml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(image.succeed(&prepare), "0 changes\n");
}

#[test]
fn the_origin_profile_has_the_old_paths_and_alone_takes_cloud_credentials() {
    let image = Image::new();
    image.write("/etc/sysconfig/origin-node", "OPTIONS=--loglevel=2\nKUBECONFIG=/old\n");
    image.write("../aws.env", "\u{feff}export AWS_ACCESS_KEY_ID=id\r\nAWS_SECRET_ACCESS_KEY='a b'\r\n");
    let generated = ["master/a", "node/node-config.yaml", "node/resolv.conf", "node/node-dnsmasq.conf"]
        .map(|name| format!("/etc/origin/{name}"));
    generated.iter().for_each(|path| image.write(path, "x"));
    let prepare = ["prepare", "--skip-packages", "--profile", "origin"];

    image.succeed(&prepare);
    assert!(generated.iter().all(|path| image.has(path)), "nothing goes without the marker");
    assert!(!image.read("/etc/sysconfig/origin-node").contains("AWS"));
    image.write("/etc/origin/.config_managed", "");
    assert!(!image.succeed(&[&prepare[..], &["--cloud-credentials", "aws.env"]].concat()).contains("a b"));

    assert_eq!(generated.map(|path| image.has(&path)), [false, false, true, true]);
    assert!(!image.has("/etc/origin/.config_managed") && !image.has("/etc/origin/master"));
    assert_eq!(
        image.read("/etc/sysconfig/origin-node"),
        "OPTIONS=--loglevel=2\nKUBECONFIG=/etc/origin/node/bootstrap.kubeconfig\nCONFIG_FILE=/etc/origin/node/node-config.yaml\n\
         AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY=\"a b\"\n"
    );
    assert_eq!(image.path("/etc/sysconfig/origin-node").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let ca_link = fs::read_link(image.path("/etc/docker/certs.d/docker-registry.default.svc:5000/node-client-ca.crt"));
    assert_eq!(ca_link.unwrap(), Path::new("/etc/origin/node/node-client-ca.crt"));
    for made in [
        "/root/openshift_bootstrap",
        "/var/lib/origin/openshift.local.config/node",
        "/etc/systemd/system/origin-node.service.d/override.conf",
    ] {
        assert!(image.has(made), "{made}");
    }
    assert!(image.run(&["prepare", "--cloud-credentials", "aws.env"]).1.contains("only origin"));
}

#[test]
fn packages_are_needed_unless_the_host_is_image_based() {
    let image = Image::new();
    let (is_success, text) = image.run(&["prepare", "--release", "4.18"]);
    assert!(!is_success && text.contains("cri-o=1.31, openshift-kubelet=4.18"), "{text}");
    image.write("/run/ostree-booted", "");
    image.succeed(&["prepare", "--release", "4.18"]);
}

const IDENTITIES: [&str; 13] = [
    "/etc/hostname",
    "/var/lib/dbus/machine-id",
    "/var/lib/okdctl/agent.key",
    "/var/lib/okdctl/journal.json",
    "/var/lib/kubelet/kubeconfig",
    "/var/lib/kubelet/pki/kubelet-client-current.pem",
    "/etc/ssh/ssh_host_ed25519_key",
    "/var/lib/systemd/random-seed",
    "/var/lib/cloud/instances/i-1/user-data.txt",
    "/etc/openvswitch/system-id.conf",
    "/etc/iscsi/initiatorname.iscsi",
    "/etc/nvme/hostnqn",
    "/etc/nvme/hostid",
];

#[test]
fn seal_removes_every_identity_but_not_from_a_running_member() {
    let image = Image::new();
    IDENTITIES.iter().chain(&["/etc/machine-id", "/etc/ssh/sshd_config"]).for_each(|path| image.write(path, "x"));
    image.link("/run/systemd/units/invocation:kubelet.service", "0123");
    let before = contents(&image.path("/"));
    let (is_success, text) = image.run(&["seal"]);
    assert!(!is_success && text.contains("running member") && contents(&image.path("/")) == before, "{text}");

    image.vacate("/run/systemd/units/invocation:kubelet.service");
    image.succeed(&["seal"]);
    assert_eq!(IDENTITIES.iter().filter(|path| image.has(path)).collect::<Vec<_>>(), [&""; 0]);
    assert_eq!((&*image.read("/etc/machine-id"), &*image.read("/etc/ssh/sshd_config")), ("", "x"));
}

#[test]
fn each_lint_rule_has_an_image_that_breaks_it_alone() {
    let lint = ["lint", "--skip-packages", "-o", "json"];
    let rules = |image: &Image, arguments: &[&str]| {
        let (is_success, text) = image.run(arguments);
        let report: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
        let rules: Vec<_> =
            report["faults"].as_array().unwrap().iter().map(|fault| fault["rule"].as_str().unwrap()).collect();
        assert_eq!(is_success, rules.is_empty(), "{text}");
        rules.join(" ")
    };
    assert_eq!(rules(&Image::sealed(), &lint), "");
    assert_eq!(rules(&Image::sealed(), &["lint", "-o", "json"]), "packages");

    type Spoil = fn(&Image);
    let cases: [(&str, Spoil); 13] = [
        ("identity", |image| image.write("/etc/machine-id", "0123\n")),
        ("identity", |image| image.write("/var/lib/okdctl/agent.key", "x")),
        ("cluster-secrets", |image| image.write("/var/lib/kubelet/config.json", "{}")),
        ("kubelet-enabled", |image| image.link("/etc/systemd/system/multi-user.target.wants/kubelet.service", "/x")),
        ("swap", |image| image.write("/etc/fstab", "/dev/b none swap sw\n")),
        ("swap", |image| image.write("/usr/lib/systemd/zram-generator.conf", "[zram0]\n")),
        ("swap", |image| image.write("/etc/waagent.conf", "ResourceDisk.EnableSwap=y\n")),
        ("agent", |image| drop(image.vacate("/etc/systemd/system/multi-user.target.wants/okdctl-agent.service"))),
        ("ca", |image| drop(image.vacate("/etc/okdctl/agent.yaml"))),
        ("ca", |image| image.write("/etc/okdctl/agent.yaml", "controllers: [c]\nca: none")),
        ("token", |image| image.write_config("/etc/okdctl/agent.yaml", "okd1.id.secret.1000")),
        ("", |image| image.write_config("/etc/okdctl/agent.yaml", "okd1.id.secret.99999999999")),
        ("agent-location", |image| {
            image.write("/etc/os-release", "ID=fedora\nVARIANT_ID=coreos\n");
            fs::rename(image.path("/usr/local/bin/okdctl-agent"), image.vacate("/usr/bin/okdctl-agent")).unwrap();
        }),
    ];
    for (expected, spoil) in cases {
        let image = Image::sealed();
        spoil(&image);
        assert_eq!(rules(&image, &lint), expected);
    }
}

#[test]
fn no_link_leads_out_of_the_root() {
    let image = Image::new();
    for name in ["ssh_host_rsa_key", "machine-id", "fstab", "agent.key", "instances/i-1"] {
        image.write(&format!("../outside/{name}"), "/dev/b none swap sw\n");
    }
    let outside = image.folder.path().join("outside");
    let before = contents(&outside);
    for folder in ["/etc/ssh", "/etc/okdctl", "/etc/systemd", "/var/lib/okdctl", "/usr/local"] {
        image.link(folder, &outside);
    }
    image.link("/etc/kubernetes", "../../outside");
    image.link("/var/lib/cloud/instances", outside.join("instances"));
    image.link("/etc/machine-id", outside.join("machine-id"));
    image.link("/etc/fstab", "../../outside/fstab");

    image.succeed(&["prepare", "--skip-packages", "--config", "agent.yaml"]);
    assert!(image.has(outside.join("agent.yaml").to_str().unwrap()), "the link was followed inside the root");
    image.succeed(&["seal"]);
    assert!(contents(&outside) == before);
}
