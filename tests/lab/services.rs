//! The process that holds what the lab itself adds: the MCS, the OTLP receiver and the controllers of Nodes.

use std::time::Duration;

use anyhow::Result;

use crate::network::API_INTERNAL_NAME;
use crate::standins::{drain_controller, mcs, worker_role};
use crate::{Lab, Run, traces};

impl Lab {
    pub(crate) fn start_services(&self) -> Result<()> {
        let services = self.daemon("services");
        services.start(self.command(self.path("bin/lab")).arg("serve"))?;
        let health = format!("https://{API_INTERNAL_NAME}:{}/healthz", mcs::PORT);
        services
            .wait_until(|| self.curl().arg("--cacert").arg(self.certificate_file("root-ca")).arg(&health).run())
            .map(drop)
    }

    fn watch_nodes(&self) -> Result<!> {
        self.watch("/api/v1/nodes", Duration::from_hours(24 * 365), |event_type, node| {
            let name = node["metadata"]["name"].as_str().unwrap_or_default();
            if event_type == "ADDED"
                && let Err(error) = worker_role::label_new_node(self, name, node)
            {
                eprintln!("Cannot label {name} with its role: {error:#}");
            }
            drain_controller::handle_node(self, name, node);
            Ok(None)
        })
    }

    pub fn serve(&self) -> Result<()> {
        let lab = self.clone();
        std::thread::spawn(move || {
            loop {
                eprintln!("The watch on Nodes has ended: {:?}", lab.watch_nodes());
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        let both =
            async { tokio::try_join!(traces::receive(self.clone()), mcs::serve(mcs::Source::Cluster(self.clone()))) };
        tokio::runtime::Runtime::new()?.block_on(both).map(drop)
    }
}
