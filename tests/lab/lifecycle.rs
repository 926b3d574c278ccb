//! Bringing a lab up and taking it down.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::build::Profile;
use crate::keeper::Lease;
use crate::process::in_parallel;
use crate::settings::Settings;
use crate::{LABS_DIR, Lab, install};

#[derive(Clone, Debug, Default)]
pub struct LabOptions {
    pub profile: Profile,
    pub settings: Settings,
    /// A real machine-config-daemon for the image, in place of the stand-in.
    pub mcd: Option<PathBuf>,
    /// Leaves okdctl out: no controller, and no agent on the nodes.
    pub bare: bool,
    /// Leaves the control plane and the MCS out, for `okdctl install` to bring up.
    pub no_cluster: bool,
}

impl Lab {
    /// Starts everything but the nodes, replacing any lab of this name. The programs must have been built.
    pub fn up(&self, options: &LabOptions) -> Result<Lease> {
        install::host_packages()?;
        let programs = install::cluster_programs()?;
        install::container_root()?;
        if self.is_up() {
            eprintln!("Replacing the lab {:?}", self.name);
        }
        self.down()?;
        sweep_abandoned_labs()?;

        for directory in ["bin", "logs", "pids", "slots", "nodes", "pki"] {
            fs::create_dir_all(self.path(directory))?;
        }
        self.write_settings(&options.settings)?;
        // Copies, so that a later build does not change a running lab.
        for program in options.profile.programs()? {
            let copy = self.path("bin").join(program.file_name().context("a program has a name")?);
            fs::copy(&program, copy).with_context(|| format!("copying {}", program.display()))?;
        }
        for name in install::CLUSTER_PROGRAMS {
            symlink(programs.join(name), self.path("bin").join(name))?;
        }
        let lease = self.start_keeper()?;

        self.plan_cgroups()?;
        self.create_network()?;
        self.create_certificates()?;
        if !options.no_cluster {
            self.start_api_server()?;
        }
        self.start_jaeger()?;
        self.start_registries()?;
        self.publish_images(options.mcd.as_deref())?;
        if !options.bare {
            self.build_golden_images()?;
        }
        if options.no_cluster {
            self.start_load_balancer()?;
        } else {
            self.finish_control_plane()?;
            self.dress_as_okd()?;
            self.start_services()?;
        }
        if !options.bare {
            self.install_product()?;
        }
        Ok(lease)
    }

    /// Cancels every operation, removes every node, workload and CSR, mends the MCS, and starts a killed controller.
    pub fn reset(&self) -> Result<()> {
        in_parallel(&self.nodes()?, |node| node.clone().remove())?;
        let kinds = "nodes,deployments,daemonsets,poddisruptionbudgets,pods,csr";
        self.kubectl(&["delete", kinds, "--all", "--force", "--grace-period=0", "--wait=false"])?;
        self.set_mcs_fault(None)?;
        if self.agent_config().exists() {
            self.start_controller()?;
            // A step that may not be cut short, on a node that is gone, ends only at its timeout.
            self.cancel_operations()?;
        }
        Ok(())
    }

    pub fn is_up(&self) -> bool {
        self.daemon("keeper").process().is_some()
    }

    pub fn ensure_up(&self) -> Result<()> {
        ensure!(self.is_up(), "the lab {:?} is not up; start it with `cargo lab up`", self.name);
        Ok(())
    }

    /// Whether anything of this lab is on the host, running or not.
    pub fn exists(&self) -> bool {
        self.dir().exists() || self.namespace_file().exists()
    }

    pub fn down(&self) -> Result<()> {
        let _turn = install::lock("clean-up")?;
        self.daemon("keeper").kill()?;
        self.clean_up()
    }

    pub(crate) fn clean_up(&self) -> Result<()> {
        // Mounts need no care: each node's are in a namespace that ends with it.
        self.destroy_network()?;
        self.remove_cgroups()?;
        if self.dir().exists() {
            fs::remove_dir_all(self.dir())?;
        }
        Ok(())
    }
}

/// Removes what is left of labs whose keeper died too, as in a crash of the host.
fn sweep_abandoned_labs() -> Result<()> {
    for entry in fs::read_dir(LABS_DIR).into_iter().flatten() {
        let lab = Lab::named(&entry?.file_name().to_string_lossy())?;
        if lab.daemon("keeper").has_ended() {
            lab.down()?;
        }
    }
    Ok(())
}
