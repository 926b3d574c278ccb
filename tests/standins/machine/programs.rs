//! The programs that the agent starts on a simulated host. A command line that is not known here is an abuse.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::stream::{self, BoxStream, StreamExt};
use okdctl_agent::host::{ProcessEvent, Program, Runner};
use tokio::time::sleep;

use super::{Machine, SWAPS_HEADER};

const WORK_TIME: Duration = Duration::from_millis(300);

pub(super) struct Programs(pub Arc<Machine>);

impl Runner for Programs {
    fn spawn(&self, program: &Program) -> io::Result<BoxStream<'static, ProcessEvent>> {
        let (machine, program) = (Arc::clone(&self.0), program.clone());
        // An agent that is being killed has lost its root, and starts nothing more.
        if !machine.root.path("/usr").exists() {
            return Ok(stream::pending().boxed());
        }
        let stop = machine.state().power.clone().unwrap_or_default().child_token();
        let run = self.0.units.spawn(stop.clone().run_until_cancelled_owned(async move {
            let words: Vec<_> = [&program.name].into_iter().chain(&program.arguments).map(String::as_str).collect();
            machine.run(&words).await
        }));
        let killed_when_dropped = stop.drop_guard();
        let events = async move {
            let (ended, _guard) = (run.await.ok().flatten().context("killed").flatten(), killed_when_dropped);
            stream::iter(match ended {
                Ok(output) => output
                    .lines()
                    .map(|line| ProcessEvent::Stdout(line.into()))
                    .chain([ProcessEvent::Exit(0)])
                    .collect(),
                Err(error) => vec![ProcessEvent::Stderr(format!("{error:#}").to_lowercase()), ProcessEvent::Exit(1)],
            })
        };
        Ok(stream::once(events).flatten().boxed())
    }
}

impl Machine {
    async fn run(self: &Arc<Self>, words: &[&str]) -> Result<String> {
        match words {
            ["kubelet", "--version"] => return Ok("Kubernetes v1.34.0".into()),
            ["crio", "--version"] => return Ok("crio version 1.34.0".into()),
            ["systemctl", arguments @ ..] => return self.systemctl(arguments),
            ["journalctl", ..] => return Ok(self.state().journal.clone()),
            ["rpm", "--query", .., name] => {
                let version = self.state().installed.get(*name).cloned().context("no package provides it")?;
                return Ok(format!("{name} {version}"));
            }
            ["dnf", "repoquery", _, _, _, question @ ..] => return self.repoquery(question).await,
            ["dnf", "install", "--assumeyes", rest @ ..] => self.install(rest).await?,
            ["systemd-run", arguments @ ..] => self.run_daemon(arguments).await?,
            ["podman", "pull", "--tls-verify=true", auth_file, image] => {
                self.start_podman().await;
                let secret = std::fs::read_to_string(auth_file.trim_start_matches("--authfile="))?;
                ensure!(secret.contains("auths"), "unauthorized");
                self.download().await?;
                self.store(
                    "/var/lib/containers/storage/overlay-images/images.json",
                    format!("[\"{image}\"]").as_bytes(),
                    0o600,
                )?;
            }
            ["podman", "rm", ..] => self.start_podman().await,
            ["swapoff", "--all"] => self.root.write("/proc/swaps", SWAPS_HEADER, 0o444)?,
            ["update-ca-trust", "extract"] => sleep(WORK_TIME).await,
            [hook] if hook.contains("/etc/okdctl/hooks/") => {
                ensure!(std::fs::read_to_string(hook)? == "pass", "it fails")
            }
            _ => return self.unknown(words),
        }
        Ok(String::new())
    }

    pub(super) fn unknown(&self, words: &[&str]) -> Result<String> {
        self.state().abuses.insert(format!("an unknown command: {words:?}"));
        bail!("unknown command")
    }

    pub(super) async fn start_podman(&self) {
        let _ = self.podman_hangs.subscribe().wait_for(|hangs| !hangs).await;
    }

    async fn download(&self) -> Result<()> {
        sleep(WORK_TIME).await;
        let mut is_cut_off = self.is_cut_off.subscribe();
        let reached =
            tokio::time::timeout(Duration::from_secs(30), is_cut_off.wait_for(|is_cut_off| !is_cut_off)).await;
        reached.map(drop).context("i/o timeout")
    }

    async fn repoquery(&self, question: &[&str]) -> Result<String> {
        if !question.iter().any(|word| word.ends_with("metadata_expire=never")) {
            self.download().await?;
        }
        let state = self.state();
        let is_asked = |name: &String, version: &String| match question {
            ["--whatprovides", wanted, ..] => name == wanted,
            _ => state.installed.get(name).is_some_and(|installed| installed != version),
        };
        let found = state.on_offer.iter().filter(|(name, version)| is_asked(name, version));
        Ok(found.map(|(name, version)| format!("{name} {version}\n")).collect())
    }

    async fn install(&self, arguments: &[&str]) -> Result<()> {
        const CACHE: &str = "/var/cache/dnf/packages";
        let specs: Vec<_> = arguments.iter().copied().filter(|word| !word.starts_with('-')).collect();
        if self.read(CACHE) != specs.join(" ") {
            self.download().await?;
            self.store(CACHE, specs.join(" ").as_bytes(), 0o644)?;
        }
        if !arguments.contains(&"--downloadonly") {
            sleep(WORK_TIME).await;
            self.store("/var/lib/rpm/history", specs.join(" ").as_bytes(), 0o644)?;
            let mut state = self.state();
            let mut wanted = state.on_offer.clone();
            wanted.retain(|name, _| specs.iter().any(|spec| spec.starts_with(name)));
            state.installed.extend(wanted);
            state.needs_reboot = true;
        }
        Ok(())
    }
}
