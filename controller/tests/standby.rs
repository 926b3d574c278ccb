//! Real controller programs on a real PostgreSQL, with no cluster.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a test fails by panicking")]

#[allow(dead_code, reason = "the lab uses the rest")]
#[path = "../../tests/lab/postgres.rs"]
mod postgres;

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use postgres::{PASSWORD, Postgres};
use sqlx::{Connection, Executor, PgConnection};
use tempfile::TempDir;

struct Controller {
    process: Child,
    state: TempDir,
    address: String,
    metrics: String,
}

fn program(state: &Path, url: &str) -> Command {
    let mut program = Command::new(env!("CARGO_BIN_EXE_okdctl-controller"));
    program.env_clear().env("OKDCTL_STATE_DIR", state).env("OKDCTL_DATABASE_URL", url);
    program
}

#[track_caller]
fn assert_fails(command: &mut Command, why: &str) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && text.contains(why) && !text.contains(PASSWORD), "{text}");
}

impl Controller {
    fn start(postgres: &Postgres) -> Self {
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, metrics] = free.map(|port| port.local_addr().unwrap().to_string());
        let state = TempDir::new().unwrap();
        fs::write(state.path().join("url"), postgres.url() + "\n").unwrap();
        let mut serve = program(state.path(), "");
        serve.env_remove("OKDCTL_DATABASE_URL").env("OKDCTL_DATABASE_URL_FILE", state.path().join("url"));
        serve.args(["serve", "--kubeconfig=/nowhere", "--advertise", &address]);
        serve.args(["--listen", &address, "--metrics-listen", &metrics]);
        let process = serve.stderr(File::create(state.path().join("log")).unwrap()).spawn().unwrap();
        Self { process, state, address, metrics }
    }

    /// Returns the rest of that line.
    fn wait_for(&self, words: &str) -> String {
        let log = || fs::read_to_string(self.state.path().join("log")).unwrap();
        for _ in 0..3000 {
            if let Some((line, _)) = log().split_once(words).and_then(|(_, rest)| rest.split_once('\n')) {
                assert!(!log().contains(PASSWORD));
                return line.into();
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        panic!("{words:?} is missing from:\n{}", log());
    }

    fn epoch(&self) -> i64 {
        self.wait_for("listening on");
        self.wait_for("active, in epoch ").parse().unwrap()
    }

    fn assert_stops(mut self, why: &str) {
        let said = self.wait_for("the lock in the database is lost");
        assert!(said.contains(why), "{said}");
        assert_eq!(self.process.wait().unwrap().code(), Some(1));
    }

    fn http(&self, path: &str) -> String {
        let (mut socket, mut answer) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        write!(socket, "GET {path} HTTP/1.1\r\nHost: controller\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        answer
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; `cargo lab test` runs it"]
async fn a_controller_stops_when_it_is_cut_off_or_its_epoch_has_passed_and_a_standby_takes_over() {
    let postgres = Postgres::from_env().unwrap();
    let mut database = PgConnection::connect(&postgres.url()).await.unwrap();
    let first = Controller::start(&postgres);
    let first_epoch = first.epoch();
    let second = Controller::start(&postgres);
    second.wait_for("standing by");
    assert!(TcpStream::connect(&second.address).is_err());
    let readiness = second.http("/readyz");
    assert!(readiness.starts_with("HTTP/1.1 503") && readiness.ends_with("standby\n"), "{readiness}");
    assert!(second.http("/healthz").starts_with("HTTP/1.1 200"));
    assert!(first.http("/metrics").contains("okdctl_controller_active 1"));
    assert!(second.http("/metrics").contains("okdctl_controller_active 0"));
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/backup-1.jsonl");
    assert_fails(program(second.state.path(), &postgres.url()).args(["restore", sample]), "a controller is using");

    // To the controller, a server process that hangs is a network that drops everything.
    let holder = sqlx::query_scalar("SELECT pid FROM pg_locks WHERE locktype = 'advisory'");
    let holder = Pid::from_raw(holder.fetch_one(&mut database).await.unwrap());
    kill(holder, Signal::SIGSTOP).unwrap();
    first.assert_stops("has not answered in time");
    kill(holder, Signal::SIGCONT).unwrap();
    assert!(second.epoch() > first_epoch);

    // A standby outlasts the loss of its own session.
    let third = Controller::start(&postgres);
    third.wait_for("standing by");
    let waiting = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_try_advisory%' \
                   AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')";
    assert_eq!(database.fetch_all(waiting).await.unwrap().len(), 1);
    database.execute("UPDATE settings SET value = '99999999999999' WHERE name = 'epoch'").await.unwrap();
    second.assert_stops("another controller has raised the epoch");
    assert_eq!(third.epoch(), 100_000_000_000_000);

    let state = TempDir::new().unwrap();
    let serve = ["serve", "--kubeconfig=/nowhere", "--advertise=127.0.0.1", "--listen=127.0.0.1:0"];
    let wrong = postgres.url().replace(PASSWORD, &format!("{PASSWORD}-mistyped"));
    assert_fails(program(state.path(), &wrong).args(serve), "password authentication failed");
    database.execute("UPDATE _sqlx_migrations SET version = 99 WHERE version = 2").await.unwrap();
    assert_fails(program(state.path(), &postgres.url()).args(serve), "has format 99");
    drop(postgres);
    third.assert_stops("");
}

#[test]
fn a_database_that_is_set_up_by_halves_is_refused() {
    let state = TempDir::new().unwrap();
    let url = format!("postgres://okdctl:{PASSWORD}@localhost/okdctl?host={}", state.path().display());
    let serve = |url: &str| {
        let mut serve = program(state.path(), url);
        serve.args(["serve", "--kubeconfig=/nowhere", "--listen=127.0.0.1:0"]);
        serve
    };
    assert_fails(&mut serve(""), "must read postgres://");
    assert_fails(&mut serve(&url), "list every controller's address");
    assert_fails(serve(&url).arg("--advertise=127.0.0.1"), "cannot open the database at");
    assert_fails(serve(&url).arg("--database-url-file=url"), "cannot be used with");
    assert_fails(serve("").env_remove("OKDCTL_DATABASE_URL").args(["--database-url-file", &url]), "takes a file");
    assert!(!String::from_utf8_lossy(&serve(&url).arg("--help").output().unwrap().stdout).contains(PASSWORD));
    fs::write(state.path().join("okdctl.db"), "").unwrap();
    assert_fails(&mut serve(&url), "is a second store");
}
