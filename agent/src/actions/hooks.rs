//! The site's own executables, at the four points of an upgrade.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use okdctl_proto::{
    names::{NodeName, Word},
    v1::{Change, RunHooks},
};

use crate::{
    host::{Entry, Program},
    job::Job,
};

const HOOKS: &str = "/etc/okdctl/hooks";

/// `HOOKS/POINT` is one executable, or a folder of them that run in order of name.
pub async fn perform(job: &Job, request: &RunHooks) -> Result<()> {
    let (point, node): (Word, NodeName) = (request.point.parse()?, request.node_name.parse()?);
    let place = Path::new(HOOKS).join(&*point);
    let is_leftover = |hook: &PathBuf| {
        let name = hook.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with('.') || ["~", ".rpmsave", ".rpmnew", ".rpmorig"].iter().any(|ending| name.ends_with(ending))
    };
    for other in job.host.list(HOOKS)?.iter().filter(|other| job.check_only && **other != place && !is_leftover(other))
    {
        if other.to_string_lossy().to_lowercase().replace('_', "-").contains(&*point) {
            job.warn(&format!("{} is never run: name it {}", other.display(), place.display()));
        }
    }
    for hook in job.host.list(&place)?.into_iter().filter(|hook| !is_leftover(hook)).chain([place]) {
        let name = hook.display();
        // Skipping a hook could skip what makes the upgrade safe.
        let (mode, user) = match job.host.entry(job.host.canonical(&hook)?)? {
            Entry::File { mode, owner: (user, _) } => (mode, user),
            Entry::Absent if job.host.entry(&hook)? != Entry::Absent => bail!("the hook {name} is a link to nothing"),
            _ => continue,
        };
        ensure!(mode & 0o111 != 0, "the hook {name} is not executable");
        ensure!(
            mode & 0o022 == 0 && user == nix::unistd::geteuid().as_raw(),
            "the hook {name} can be changed by others than root"
        );
        if job.plan(Change::new("hook", &name, "run")) {
            let environment = vec![("OKDCTL_NODE".into(), node.to_string()), ("OKDCTL_HOOK".into(), point.to_string())];
            let program = Program {
                name: job.host.locate(&hook)?.display().to_string(),
                environment,
                arguments: Vec::new(),
                is_script: true,
            };
            job.run(program).await.with_context(|| format!("the {point} hook failed"))?;
        }
    }
    Ok(())
}
