//! A simulated process is a runtime of its own on a paused clock. Dropping it kills every task at once.

use std::time::Duration;

use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

use crate::kernel::WALL_CLOCK_MS;

pub struct Process {
    main: JoinHandle<anyhow::Result<()>>,
    runtime: Runtime,
}

impl Process {
    pub fn start(main: impl Future<Output = anyhow::Result<()>> + Send + 'static) -> Self {
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        Self { main: runtime.spawn(main), runtime }
    }

    pub fn handle(&self) -> &tokio::runtime::Handle {
        self.runtime.handle()
    }

    /// Lets `elapsed` pass, and runs the tasks that are ready.
    pub fn turn(&self, elapsed: Duration, wall_clock_ms: i64) {
        WALL_CLOCK_MS.set(Some(wall_clock_ms));
        self.runtime.block_on(async {
            // Each of the two looks for timers and sockets only after it has run what was ready.
            tokio::time::advance(elapsed).await;
            tokio::task::yield_now().await;
        });
    }

    /// Why it has ended by itself, if it has.
    pub fn exit(&mut self) -> Option<String> {
        self.main.is_finished().then(|| format!("{:?}", self.runtime.block_on(&mut self.main)))
    }
}
