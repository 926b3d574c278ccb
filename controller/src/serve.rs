//! `okdctl-controller serve`: puts the parts together, and runs them until a signal.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use okdctl_proto::{
    config::{ADMIN_CONFIG, Address},
    names::SimpleName,
    profile::{Library, PROFILE_DIR},
};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
};

use crate::{
    Controller, api, automation, cluster, engine,
    fleet::Fleet,
    location::Location,
    metrics::{self, Metrics},
    standby,
    store::{Database, Retention, SQLITE_FILE, Store},
    telemetry,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    location: Location,
    /// Where agents and operators connect
    #[arg(long, env = "OKDCTL_LISTEN", value_name = "ADDRESS:PORT", default_value = "[::]:7443")]
    listen: SocketAddr,
    /// A name or address under which agents reach this controller, and its standby [default: this host's own]
    #[arg(long, env = "OKDCTL_ADVERTISE", value_name = "HOST[:PORT]", value_delimiter = ',')]
    advertise: Vec<String>,
    /// The cluster's kubeconfig [default: as kubectl finds it, or the pod's own]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Holds your own profiles, as NAME.yaml
    #[arg(long, env = "OKDCTL_PROFILE_DIR", value_name = "DIR", default_value = PROFILE_DIR)]
    profile_dir: PathBuf,
    /// The profile for hosts that are not CoreOS
    #[arg(long, env = "OKDCTL_DEFAULT_PROFILE", value_name = "NAME", default_value = "okd")]
    default_profile: SimpleName,
    /// Put before a trace's ID to make its link, such as http://jaeger.example.com:16686/trace/
    #[arg(long, env = "OKDCTL_TRACE_URL", value_name = "URL")]
    trace_url: Option<String>,
    /// Where /healthz, /readyz and /metrics are served [default: loopback, at the port after --listen's]
    #[arg(long, env = "OKDCTL_METRICS_LISTEN", value_name = "ADDRESS:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// The form of the log, which goes to standard error
    #[arg(long, env = "OKDCTL_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: telemetry::LogFormat,
    /// How long an agent's certificate lasts; agents renew by themselves, also after expiry
    #[arg(long, env = "OKDCTL_AGENT_CERTIFICATE_LIFE", value_name = "DURATION", default_value = "30d", value_parser = humantime::parse_duration)]
    agent_certificate_life: Duration,
    /// How long the active controller may be silent before a standby takes over
    #[arg(long, env = "OKDCTL_TAKEOVER_AFTER", value_name = "DURATION", default_value = "4s", value_parser = standby::parse_lease)]
    takeover_after: Duration,
    /// Raise the epoch to this, where agents have seen a higher one than the store has
    #[arg(long, env = "OKDCTL_MIN_EPOCH", value_name = "EPOCH", value_parser = clap::value_parser!(i64).range(0..1 << 62))]
    min_epoch: Option<i64>,
    #[command(flatten)]
    retention: Retention,
}

impl Options {
    fn listen_for_metrics(&self) -> Result<TcpListener> {
        let next_port = if self.listen.port() == 0 { 0 } else { self.listen.port().wrapping_add(1) };
        let address = self.metrics_listen.unwrap_or((Ipv4Addr::LOCALHOST, next_port).into());
        listen(address).with_context(|| format!("cannot listen on {address}; choose another with --metrics-listen"))
    }
}

pub async fn run(options: Options) -> Result<()> {
    let spans = telemetry::start(options.log_format)?;
    // Each agent takes a descriptor.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let database = options.location.database()?;
    let _guard = options.location.occupy()?;
    let serve = async {
        let store = match database {
            Database::Sqlite(_) => Store::take_over(&database, options.min_epoch.unwrap_or_default(), None).await?,
            Database::Postgres { .. } => stand_by(&options, &database).await?,
        };
        tracing::info!("active, in epoch {}", store.epoch());
        Box::pin(on_store(options, store, spans.clone())).await
    };

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let ended = tokio::select! {
        result = serve => result,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    spans.flush().await;
    ended
}

/// Until it is active, a controller leaves its port closed, so that callers go on to the next address at once.
async fn stand_by(options: &Options, database: &Database) -> Result<Store> {
    let earlier = options.location.state_dir.join(SQLITE_FILE);
    ensure!(
        !earlier.exists(),
        "{} is a second store: carry it over with `backup` and `restore`, then move it away",
        earlier.display()
    );
    ensure!(!options.advertise.is_empty(), "with PostgreSQL, list every controller's address in --advertise");
    // Mistakes should show now, and not at the takeover.
    Library(options.profile_dir.clone()).named(&options.default_profile)?;
    advertised(&options.advertise, options.listen)?;
    bind(options.listen).with_context(|| format!("cannot listen on {}", options.listen))?;
    let metrics_listener = options.listen_for_metrics()?;
    tokio::select! {
        result = standby::become_active(database, options.takeover_after, options.min_epoch.unwrap_or_default()) => result,
        () = metrics::serve(None, metrics_listener) => bail!("cannot serve health and metrics"),
    }
}

/// The controller, without what belongs to its process: the log, signals and limits.
pub async fn on_store(options: Options, store: Store, spans: telemetry::Exporter) -> Result<()> {
    let (profiles, folder) = (Library(options.profile_dir.clone()), &options.location.state_dir);
    profiles.named(&options.default_profile)?;
    let fleet = Arc::new(Fleet::load(store.clone()).await?);

    let listener = listen(options.listen).with_context(|| format!("cannot listen on {}", options.listen))?;
    let metrics_listener = options.listen_for_metrics()?;
    let advertised = advertised(&options.advertise, listener.local_addr()?)?;
    fleet.ensure_admin_config(&folder.join(ADMIN_CONFIG), &advertised).await?;

    let controller = Arc::new(Controller {
        cluster: cluster::Connection::default(),
        engine: engine::Engine::default(),
        default_profile: options.default_profile,
        trace_url: options.trace_url,
        agent_certificate_life: options.agent_certificate_life,
        metrics: Metrics::default(),
        newer_epoch: standby::NewerEpoch::default(),
        store,
        fleet,
        profiles,
        advertised,
        spans,
    });
    // Before any agent connects, or it would be told to forget its operation.
    engine::resume_all(&controller).await?;
    tracing::info!(
        "listening on {}; the admin's config is {}",
        listener.local_addr()?,
        folder.join(ADMIN_CONFIG).display()
    );
    sd_notify::notify(&[sd_notify::NotifyState::Ready])?;

    tokio::select! {
        result = api::serve(&controller, listener) => result,
        result = controller.cluster.maintain(options.kubeconfig, &controller.store, &controller.fleet) => result,
        () = controller.fleet.save_sightings() => Ok(()),
        () = controller.fleet.refresh_facts() => Ok(()),
        () = controller.store.keep_pruning(options.retention) => Ok(()),
        () = automation::run(&controller) => Ok(()),
        never = crate::workflows::label_late_nodes(&controller) => never,
        () = crate::workflows::lift_stray_cordons(&controller) => Ok(()),
        () = metrics::serve(Some(&controller), metrics_listener) => Ok(()),
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    // After a restart, the whole fleet dials at once.
    bind(address)?.listen(4096)
}

fn bind(address: SocketAddr) -> std::io::Result<TcpSocket> {
    let socket = match if address.is_ipv6() { TcpSocket::new_v6() } else { TcpSocket::new_v4() } {
        // A kernel without IPv6.
        Err(_) if address.is_ipv6() && address.ip().is_unspecified() => {
            return bind((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

fn advertised(given: &[String], listening: SocketAddr) -> Result<Vec<Address>> {
    let mut hosts = given.to_vec();
    if hosts.is_empty() && !listening.ip().is_unspecified() {
        hosts.push(listening.ip().to_string());
    } else if hosts.is_empty() {
        hosts = okdctl_proto::own_addresses();
        // Last: on a node, the name may not resolve, or only slowly.
        hosts.push(nix::unistd::gethostname()?.to_string_lossy().into());
    }
    Ok(hosts.iter().map(|host| Address::with_default_port(host, listening.port())).collect::<Result<_, _>>()?)
}
