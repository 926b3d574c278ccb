//! Thousands of simulated hosts in one process, each with the real agent and its own mTLS stream.

mod api;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use http::Response;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper_util::rt::TokioIo;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use okdctl_lab::Lab;
use okdctl_lab::bench::fleet::{MCS_PORT, POOL};
use okdctl_lab::standins::machine::Machine;
use okdctl_lab::standins::mcs;
use tokio::runtime::Handle;

/// Hosts that all boot at one moment would only slow down this process.
const BOOT_INTERVAL: Duration = Duration::from_millis(2);
const REBOOT_TIME: Duration = Duration::from_secs(2);

#[derive(Parser)]
struct Arguments {
    count: u16,
    agent_config: PathBuf,
}

fn main() -> Result<()> {
    let (arguments, lab) = (Arguments::parse(), Lab::from_env()?);
    okdctl_proto::tls::install_crypto_provider();
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    // The hosts' files are in memory, and end with this process.
    let (roots, none) = (lab.path("simulated"), None::<&str>);
    std::fs::create_dir_all(&roots)?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    mount(Some("tmpfs"), &roots, Some("tmpfs"), MsFlags::empty(), none)?;

    tokio::runtime::Runtime::new()?.block_on(async {
        let api = Arc::new(api::Kubelets::connect(&lab).await?);
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(serve_config(lab.clone()));
        tasks.spawn(Arc::clone(&api).keep_open());
        for number in 0..arguments.count {
            let name = format!("sim-{number}");
            let machine = Machine::new(&name, number, roots.join(&name), api.clone(), Handle::current())?;
            tasks.spawn(live(machine, arguments.agent_config.clone()));
            tokio::time::sleep(BOOT_INTERVAL).await;
        }
        tasks.join_next().await.map_or(Ok(()), |ended| ended?)
    })
}

async fn live(machine: Arc<Machine>, config: PathBuf) -> Result<()> {
    loop {
        machine.boot()?;
        let mut orders = machine.reboot_is_ordered.subscribe();
        tokio::select! {
            ended = Arc::clone(&machine).run_agent(&config) => return ended,
            _ = async { orders.wait_for(|is_ordered| *is_ordered).await.map(drop) } => {}
        }
        tokio::time::sleep(REBOOT_TIME).await;
        let abuses = machine.state().abuses.clone();
        anyhow::ensure!(abuses.is_empty(), "{}: {abuses:?}", machine.name);
        machine.switch_off()?;
    }
}

/// The lab's own MCS starts programs for each request, and could not keep up.
async fn serve_config(lab: Lab) -> Result<()> {
    let config = Bytes::from(lab.served_config(POOL)?.to_string());
    let acceptor = mcs::acceptor(&mcs::Source::Cluster(lab))?;
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([0, 0, 0, 0], MCS_PORT).into())?;
    let listener = socket.listen(4096)?;
    loop {
        let (handshake, config) = (acceptor.accept(listener.accept().await?.0), config.clone());
        let service = hyper::service::service_fn(move |_| {
            std::future::ready(Ok::<_, !>(Response::new(Full::new(config.clone()))))
        });
        tokio::spawn(async {
            anyhow::Ok(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(handshake.await?), service)
                    .await?,
            )
        });
    }
}
