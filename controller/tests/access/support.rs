use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    time::Duration,
};

use futures::{StreamExt, stream};
use okdctl_proto::{
    config::{Address, ClientConfig, read_yaml},
    tls,
    v1::{agent_link_client::AgentLinkClient, enrollment_client::EnrollmentClient, operator_client::OperatorClient, *},
};
use rcgen::{CertificateParams, KeyPair};
use serde_json::json;
use tonic::{
    Status, Streaming,
    transport::{Channel, Endpoint, Identity},
};

pub struct Controller {
    pub state: tempfile::TempDir,
    process: Child,
    pub address: Address,
    metrics: String,
}

/// A key, its certificate once it has one, and the CA that it trusts.
#[derive(Clone)]
pub struct Party {
    pub key: String,
    pub certificate: Option<String>,
    pub ca: String,
}

impl Party {
    pub fn csr(&self) -> String {
        CertificateParams::default().serialize_request(&KeyPair::from_pem(&self.key).unwrap()).unwrap().pem().unwrap()
    }
}

pub fn facts(hostname: &str) -> Facts {
    Facts { hostname: hostname.into(), boot_id: "boot".into(), ..Facts::default() }
}

pub fn named(name: &str) -> Selection {
    Selection { targets: vec![Target { name: name.into(), ..Target::default() }], ..Selection::default() }
}

impl Controller {
    pub fn start() -> Self {
        Self::start_on(tempfile::tempdir().unwrap())
    }

    pub fn start_on(state: tempfile::TempDir) -> Self {
        tls::install_crypto_provider();
        let metrics = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut serve = Command::new(env!("CARGO_BIN_EXE_okdctl-controller"));
        serve.env_clear().args([
            "serve",
            "--listen=127.0.0.1:0",
            "--kubeconfig=/nowhere",
            "--log-format=json",
            "--metrics-listen",
            &metrics,
        ]);
        let mut process = serve.arg("--state-dir").arg(state.path()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map(Result::unwrap);
        let address = log.by_ref().find_map(|line| {
            let entry: serde_json::Value = serde_json::from_str(&line).expect(&line);
            entry["message"].as_str()?.strip_prefix("listening on ")?.split(';').next()?.parse().ok()
        });
        std::thread::spawn(move || log.count());
        Self { state, process, address: address.unwrap(), metrics }
    }

    /// After SIGKILL.
    pub fn restart(mut self) -> Self {
        let state = std::mem::replace(&mut self.state, tempfile::tempdir().unwrap());
        drop(self);
        Self::start_on(state)
    }

    pub fn admin_party(&self) -> Party {
        let context =
            read_yaml::<ClientConfig>(&self.state.path().join("admin.yaml")).unwrap().contexts.pop_first().unwrap().1;
        Party { key: context.key, certificate: Some(context.certificate), ca: context.ca }
    }

    pub fn newcomer(&self) -> Party {
        Party { key: KeyPair::generate().unwrap().serialize_pem(), certificate: None, ca: self.admin_party().ca }
    }

    pub fn endpoint(&self, party: &Party) -> Endpoint {
        let identity = party.certificate.as_ref().map(|certificate| Identity::from_pem(certificate, &party.key));
        tls::endpoint(&self.address, &party.ca, identity).unwrap()
    }

    pub fn channel(&self, party: &Party) -> Channel {
        self.endpoint(party).connect_lazy()
    }

    pub fn operator(&self, party: &Party) -> OperatorClient<Channel> {
        OperatorClient::new(self.channel(party))
    }

    pub fn admin(&self) -> OperatorClient<Channel> {
        self.operator(&self.admin_party())
    }

    pub async fn token(&self, spec: TokenSpec) -> String {
        self.admin().create_token(spec).await.unwrap().into_inner().token
    }

    pub async fn user(&self, name: &str, role: &str) -> Party {
        let party = self.newcomer();
        let spec = UserSpec { name: name.into(), role: role.into(), ttl_ms: 3_600_000, csr_pem: party.csr() };
        Party { certificate: Some(self.admin().create_user(spec).await.unwrap().into_inner().certificate_pem), ..party }
    }

    pub async fn enrol(&self, party: &Party, token: &str, facts: Facts) -> Result<Party, Status> {
        let mut client = EnrollmentClient::new(self.channel(&Party { certificate: None, ..party.clone() }));
        let answer = client
            .enroll(EnrollRequest { csr_pem: party.csr(), token: token.into(), facts: Some(facts) })
            .await?
            .into_inner();
        Ok(Party { key: party.key.clone(), certificate: Some(answer.certificate_pem), ca: answer.ca_pem })
    }

    pub async fn agent(&self, facts: Facts) -> Party {
        self.enrol(&self.newcomer(), &self.token(TokenSpec::default()).await, facts).await.unwrap()
    }

    /// An agent that says hello and then nothing. The stream is past its welcome.
    pub async fn attach(&self, party: &Party, facts: Facts) -> Result<Streaming<ControllerMessage>, Status> {
        let hello = AgentMessage { body: Some(agent_message::Body::Hello(facts)) };
        let mut incoming = AgentLinkClient::new(self.channel(party))
            .attach(stream::iter([hello]).chain(stream::pending()))
            .await?
            .into_inner();
        incoming.message().await?;
        Ok(incoming)
    }

    /// Each as `NAME:AGENT`.
    pub async fn nodes(&self) -> Vec<String> {
        let mut lists = self.admin().list_nodes(ListNodesRequest::default()).await.unwrap().into_inner();
        lists
            .message()
            .await
            .unwrap()
            .unwrap()
            .nodes
            .iter()
            .map(|node| format!("{}:{}", node.name, node.agent))
            .collect()
    }

    pub async fn wait_for_node(&self, listed: &str) {
        eventually(async {
            while !self.nodes().await.iter().any(|node| node == listed) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await
    }

    pub fn http(&self, path: &str) -> String {
        let (mut socket, mut answer) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        write!(socket, "GET {path} HTTP/1.1\r\nHost: controller\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        answer
    }

    /// Every byte of the database and its write-ahead log.
    pub fn stored(&self) -> String {
        let read = |name| std::fs::read(self.state.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&[read("okdctl.db"), read("okdctl.db-wal")].concat()).into()
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

/// An install, because no other operation starts without a cluster. Its host's first step asks for facts.
pub fn install(controller: &Controller, node: &str) -> StartRequest {
    let url = format!("https://{}", controller.address);
    let pointer = json!({"ignition": {
        "config": {"merge": [{"source": url}]},
        "security": {"tls": {"certificateAuthorities": [{"source": "data:,ca"}]}},
    }});
    let installer = InstallerFiles {
        bootstrap: json!({"ignition": {"version": "3.2.0"}, "storage": {"files": [{"path": "/a"}]}}).to_string(),
        master: pointer.to_string(),
        worker: pointer.to_string(),
        kubeconfig: json!({"clusters": [{"name": "c", "cluster": {"server": url}}]}).to_string(),
    };
    let options = Install { release_image: "registry.test/release:4.18".into(), ..Install::default() };
    StartRequest {
        selection: Some(named(node)),
        spec: Some(Spec { work: Some(spec::Work::Install(options)), ..Spec::default() }),
        secrets: Some(SecretInputs { installer: Some(installer), ..SecretInputs::default() }),
        ..StartRequest::default()
    }
}

/// A generous limit tells what is slow from what never happens.
pub async fn eventually<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it never happened")
}

pub async fn assert_ends<T>(mut stream: Streaming<T>) {
    eventually(async { while let Ok(Some(_)) = stream.message().await {} }).await
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, Status>, why: &str) {
    let message = result.err().map(|status| tls::describe(&status));
    assert!(message.as_ref().is_some_and(|message| message.contains(why)), "{message:?} is no refusal for {why:?}");
}

/// Every call of the contract, as `Service/Method`. From the protos themselves, so that a new one cannot be left out.
pub fn every_call() -> BTreeSet<String> {
    let mut calls = BTreeSet::new();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../proto/okdctl/v1")).unwrap() {
        let text = std::fs::read_to_string(file.unwrap().path()).unwrap();
        let code = text.lines().filter_map(|line| line.split("//").next());
        let words: Vec<_> = code
            .flat_map(|line| line.split(|c: char| !c.is_alphanumeric() && c != '_'))
            .filter(|word| !word.is_empty())
            .collect();
        let mut service = "";
        for pair in words.windows(2) {
            match *pair {
                ["service", name] => service = name,
                ["rpc", method] => _ = calls.insert(format!("{service}/{method}")),
                _ => {}
            }
        }
    }
    calls
}
