//! One controller, some nodes and a cluster, taking turns on one thread and one paused clock.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use base64::prelude::*;
use clap::{Args, FromArgMatches};
use futures::FutureExt;
use okdctl_controller::telemetry::Exporter;
use okdctl_controller::{Store, serve};
use okdctl_lab::standins::machine::Machine;
use serde_json::json;
use tokio::sync::watch;

use crate::cable::Break;
use crate::cluster::{API_NAME, Cluster};
use crate::kernel::{UNSYNCED, WALL_CLOCK_MS};
use crate::node::Node;
use crate::observer::{SEEN, Seen, now};
use crate::process::Process;
use crate::servers::{serve_cluster, serve_collector};

pub const SCRATCH: &str = "/dev/shm";
/// Time passes faster the longer nothing happens, up to a tick that is well under any timeout.
const QUIET_ROUNDS: usize = 3;
const LONGEST_TICK: Duration = Duration::from_millis(400);

pub struct World {
    pub cluster: Arc<Cluster>,
    /// Faults befall the first.
    pub nodes: Vec<Node>,
    pub controller_address: SocketAddr,
    pub controller_clock_offset_ms: i64,
    pub api_address: SocketAddr,
    pub collector_is_stopped: watch::Sender<bool>,
    collector_address: SocketAddr,
    /// For each node, where its agent dials.
    pub cable_addresses: Vec<SocketAddr>,
    controller: Option<(Process, Arc<OnceLock<Store>>)>,
    /// Runs the network, the cluster, the hosts' units and the operator.
    pub outside: Process,
    began_ms: i64,
    folder: tempfile::TempDir,
}

impl World {
    pub fn new(names: &[&str]) -> Result<Self> {
        // An address of its own, so that no other socket takes the controller's port while it is down.
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let number = (std::process::id() % 250 + 1) << 16 | (COUNT.fetch_add(1, Ordering::Relaxed) % 0xfff0 + 1);
        let listen = || -> Result<_> {
            let listener = TcpListener::bind((Ipv4Addr::from_bits(127 << 24 | number), 0))?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        SEEN.set(Seen::default());
        UNSYNCED.take();
        WALL_CLOCK_MS.set(None);
        let ((controller_address, _reserved), (api_address, api), (collector_address, collector)) =
            (listen()?, listen()?, listen()?);
        let mut world = Self {
            cluster: Cluster::new(api_address)?,
            outside: Process::start(std::future::pending()),
            folder: tempfile::Builder::new().prefix("okdctl-matrix-").tempdir_in(SCRATCH)?,
            began_ms: okdctl_proto::now_ms(),
            collector_is_stopped: watch::Sender::new(false),
            controller_clock_offset_ms: 0,
            controller: None,
            nodes: Vec::new(),
            cable_addresses: Vec::new(),
            controller_address,
            api_address,
            collector_address,
        };
        let outside = world.outside.handle().clone();
        for (name, number) in names.iter().zip(0..) {
            let machine = Machine::new(name, number, world.path(name), world.cluster.clone(), outside.clone())?;
            let (node, (address, listener)) = (Node::new(machine, world.path(&format!("{name}.yaml"))), listen()?);
            outside.spawn(Arc::clone(&node.cable).serve(listener, controller_address));
            world.nodes.push(node);
            world.cable_addresses.push(address);
        }
        outside.spawn(serve_cluster(Arc::clone(&world.cluster), api, world.nodes[0].machine.is_cut_off.subscribe()));
        outside.spawn(serve_collector(collector, world.collector_is_stopped.subscribe()));
        let ca = BASE64_STANDARD.encode(world.cluster.authority.pem());
        let cluster = json!({"server": format!("https://{api_address}"), "tls-server-name": API_NAME, "certificate-authority-data": ca});
        let kubeconfig = json!({
            "current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
            "clusters": [{"name": "c", "cluster": cluster}], "users": [{"name": "c", "user": {}}],
        });
        std::fs::write(world.path("kubeconfig"), kubeconfig.to_string())?;
        std::fs::create_dir(world.state_dir())?;
        // The images were made long ago.
        UNSYNCED.take();
        Ok(world)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.path("controller")
    }

    pub fn start_controller(&mut self, exports_traces: bool) -> Result<()> {
        let arguments = [
            "serve".into(),
            format!("--state-dir={}", self.state_dir().display()),
            format!("--profile-dir={}", self.path("profiles").display()),
            format!("--kubeconfig={}", self.path("kubeconfig").display()),
            format!("--listen={}", self.controller_address),
            format!("--metrics-listen={}:0", self.controller_address.ip()),
        ];
        let matches = serve::Options::augment_args(clap::Command::new("serve")).try_get_matches_from(arguments)?;
        let (options, folder) = (serve::Options::from_arg_matches(&matches)?, self.state_dir());
        let (opened, collector) = (Arc::new(OnceLock::new()), format!("http://{}", self.collector_address));
        let store = Arc::clone(&opened);
        let main = async move {
            let spans = if exports_traces { Exporter::to(Some(&collector))? } else { Exporter::default() };
            SEEN.with_borrow_mut(|seen| seen.exporter = spans.clone());
            let fresh = Store::open(&folder).await?;
            Box::pin(serve::on_store(options, store.get_or_init(|| fresh).clone(), spans)).await
        };
        self.controller = Some((Process::start(main), opened));
        Ok(())
    }

    /// With one last turn that is not waited out, so that it may die inside a transaction.
    pub fn kill_controller(&mut self) {
        self.controller.take().inspect(|(process, _)| process.turn(Duration::ZERO, self.wall_clock_ms()));
        self.nodes.iter().for_each(|node| drop(node.cable.breaks.send(Break::Closed)));
    }

    fn wall_clock_ms(&self) -> i64 {
        self.began_ms + i64::try_from(now().as_millis()).unwrap()
    }

    /// Gives every process one turn. No time passes while the store works.
    pub fn round(&mut self) -> Result<()> {
        let tick = SEEN.with_borrow_mut(|seen| {
            seen.round += 1;
            let doublings = (seen.round - seen.last_active).saturating_sub(QUIET_ROUNDS).min(10);
            let tick = Duration::from_millis(1 << doublings).min(LONGEST_TICK);
            seen.now += tick;
            tick
        });
        let wall_clock_ms = self.wall_clock_ms();
        self.nodes.iter().for_each(|node| self.cluster.reconcile(&node.machine));
        self.outside.turn(tick, wall_clock_ms);
        if let Some((process, store)) = &mut self.controller {
            let own_clock_ms = wall_clock_ms + self.controller_clock_offset_ms;
            process.turn(tick, own_clock_ms);
            loop {
                let exit = process.exit();
                ensure!(exit.is_none(), "the controller ended: {exit:?}");
                if store.get().is_some_and(|store| !store.is_busy()) {
                    break;
                }
                std::thread::yield_now();
                process.turn(Duration::ZERO, own_clock_ms);
            }
        }
        self.nodes.iter_mut().for_each(|node| node.turn(tick, wall_clock_ms));
        Ok(())
    }

    /// Runs rounds until a task of the outside world ends.
    pub fn run<T: Send + 'static>(
        &mut self,
        what: &str,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (task, give_up) = (self.outside.handle().spawn(task), now() + Duration::from_secs(1800));
        while !task.is_finished() {
            ensure!(now() < give_up, "waited half an hour for {what}");
            self.round()?;
        }
        task.now_or_never().unwrap()?
    }

    pub fn pass(&mut self, time: Duration) -> Result<()> {
        let end = now() + time;
        while now() < end {
            self.round()?;
        }
        Ok(())
    }
}

impl Drop for World {
    fn drop(&mut self) {
        crate::kernel::set_full(&self.state_dir(), false);
        crate::kernel::set_full(&self.nodes[0].machine.root.0, false);
    }
}
