//! `okdctl-agent image`: works on files alone, so that it serves a running system, a chroot and a container build.

mod lint;
mod prepare;
mod seal;

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use okdctl_proto::{
    config::read_yaml,
    names::{Release, SimpleName},
    profile::{Library, PROFILE_DIR, Profile, Variables},
    text::printable,
    v1::{Change, HostState, agent_message::Body},
};

use crate::{
    facts,
    host::{Entry, Host},
    job::{Job, lock},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Install what a node needs, leave its service disabled, and enable the agent
    Prepare(prepare::Options),
    /// Remove every identity, as the last step of a build
    Seal(Place),
    /// Exit non-zero on anything that would make clones collide or fail
    Lint(lint::Options),
}

#[derive(clap::Args)]
pub struct Place {
    /// The image's files; nothing outside this folder is touched
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
struct Recipe {
    /// A built-in profile, or one in /etc/okdctl/profiles [default: okd, or coreos on CoreOS]
    #[arg(long, value_name = "NAME", conflicts_with = "file")]
    profile: Option<SimpleName>,
    /// A profile in a file of yours
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The cluster's release, such as 4.18, for the packages' versions [default: any version]
    #[arg(long, value_name = "VERSION")]
    release: Option<Release>,
    /// Its Kubernetes, such as 1.31 [default: that of the release]
    #[arg(long, value_name = "VERSION", requires = "release")]
    kubernetes: Option<Release>,
    /// The build installs the packages in another way
    #[arg(long)]
    skip_packages: bool,
}

impl Recipe {
    fn read(&self, host: &Host) -> Result<(Profile, HostState)> {
        let library = Library(PROFILE_DIR.into());
        let profile = match (&self.file, &self.profile) {
            (Some(file), _) => library.complete(read_yaml(file)?)?,
            (None, Some(name)) => library.named(name)?,
            (None, None) => library.named(&if facts::is_coreos(host) { "coreos" } else { "okd" }.parse()?)?,
        };
        let variables = match self.release {
            Some(release) => {
                let kubernetes = self
                    .kubernetes
                    .or(release.kubernetes())
                    .with_context(|| format!("give --kubernetes for release {release}"))?;
                Variables::default().with_cluster(release, kubernetes)
            }
            None => Variables::default().with_any_cluster(),
        };
        let profile = profile.for_image();
        let mut state = profile.render(&variables)?;
        let is_image_based =
            facts::is_coreos(host) || ["/run/ostree-booted", "/sysroot/ostree"].iter().any(|path| host.exists(path));
        if self.skip_packages || is_image_based {
            state.packages.clear();
        }
        Ok((profile, state))
    }
}

impl Command {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Prepare(options) => options.place.change(async |job| prepare::perform(job, &options).await).await,
            Self::Seal(place) => place.change(seal::perform).await,
            Self::Lint(options) => lint::perform(&options).await,
        }
    }
}

fn open(root: &Path) -> Result<Host> {
    let place = root.canonicalize().with_context(|| format!("cannot open {}", root.display()))?;
    let host = Host::image(place);
    ensure!(host.exists("/etc"), "{} is not the root of a system: it has no etc", root.display());
    Ok(host)
}

fn say(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", printable(line))?)
}

impl Place {
    /// Runs `work`, and lists what it changed, also when it fails half-way.
    async fn change(&self, work: impl AsyncFnOnce(&Job) -> Result<()>) -> Result<()> {
        let (outbox, mut progress) = tokio::sync::mpsc::channel(1024);
        let job = Job::new(open(&self.root)?, self.dry_run, outbox);
        let changes = async move {
            let result = job.labelling(work(&job)).await;
            (lock(&job.changes).take(), result)
        };
        let show = async {
            while let Some(message) = progress.recv().await {
                if let Some(Body::Output(output)) = message.body {
                    output.lines.iter().try_for_each(|line| writeln!(std::io::stderr(), "{}", printable(line)))?;
                }
            }
            anyhow::Ok(())
        };
        let ((changes, result), shown) = tokio::join!(changes, show);
        for change in &changes {
            say(&format!("{:8} {}: {}", change.kind, change.target, change.summary))?;
        }
        result.and(shown)?;
        say(&format!("{} changes{}", changes.len(), if self.dry_run { " would be made" } else { "" }))
    }
}

/// Removes a file or a whole folder, if it is there. Mounts are no part of an image, and stay.
fn discard(job: &Job, kind: &str, path: &Path) -> Result<()> {
    if is_in_image(&job.host, path)? && job.plan(Change::new(kind, path.display(), "remove")) {
        job.host.remove_tree(path)?;
    }
    Ok(())
}

/// A container build mounts its own /etc/hostname over the image's.
fn is_in_image(host: &Host, path: &Path) -> Result<bool> {
    Ok(match host.entry(path) {
        Ok(Entry::Absent) => false,
        Ok(Entry::File { .. }) => !host.mounts_below(path)?.contains(path),
        _ => true,
    })
}
