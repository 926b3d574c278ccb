//! What all the runs of an operation need, read once.

use std::sync::Mutex;

use tokio::sync::OnceCell;

use super::{Halt, Halting};
use crate::lock;

pub(super) struct Shared<T> {
    value: OnceCell<T>,
    /// How many reads have failed, and why the last one did.
    failures: Mutex<(u64, Option<Halt>)>,
}

impl<T> Default for Shared<T> {
    fn default() -> Self {
        Self { value: OnceCell::new(), failures: Mutex::default() }
    }
}

impl<T> Shared<T> {
    /// A failure goes to those who waited for that read, and not to later ones: the API server may be back by then.
    /// The read is made in a box, so that only the caller who reads pays for its size.
    pub async fn get(&self, read: impl AsyncFnOnce() -> Halting<T>) -> Halting<&T> {
        let failed_before = lock(&self.failures).0;
        let attempt = async || {
            if let (failed, Some(halt)) = &*lock(&self.failures)
                && *failed > failed_before
            {
                return Err(halt.clone());
            }
            Box::pin(read()).await.inspect_err(|halt| *lock(&self.failures) = (failed_before + 1, Some(halt.clone())))
        };
        self.value.get_or_try_init(attempt).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn waiters_share_a_failure_and_later_callers_read_again() {
        let shared = Shared::default();
        let outage = async || {
            tokio::task::yield_now().await;
            Err(Halt::failure("outage"))
        };
        let (first, waiter) = tokio::join!(shared.get(outage), shared.get(async || { Ok(1) }));
        assert!(first.is_err() && waiter.is_err());
        assert_eq!(shared.get(async || { Ok(2) }).await.ok(), Some(&2));
        assert_eq!(shared.get(async || { Ok(3) }).await.ok(), Some(&2));
    }
}
