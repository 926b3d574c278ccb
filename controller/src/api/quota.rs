//! Counts connections and calls by who holds them, so that one caller cannot take the room of all.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use crate::lock;

#[derive(Clone, Default)]
pub struct Quota(Arc<Mutex<HashMap<String, usize>>>);

/// Given back when dropped.
pub struct Share {
    quota: Quota,
    holder: String,
}

impl Quota {
    pub fn take(&self, holder: impl ToString, most: usize) -> Option<Share> {
        let (mut counts, holder) = (lock(&self.0), holder.to_string());
        let count = counts.entry(holder.clone()).or_default();
        (*count < most).then(|| {
            *count += 1;
            Share { quota: self.clone(), holder }
        })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut counts = lock(&self.quota.0);
        match counts.get_mut(&self.holder) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(counts.remove(&self.holder)),
        }
    }
}
