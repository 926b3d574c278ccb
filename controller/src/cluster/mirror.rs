//! One shared watch on a kind, reduced to what okdctl reads, that wakes only those who wait for the changed object.

use std::{
    collections::{HashMap, HashSet},
    fmt::Debug,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use futures::StreamExt;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{self, Event, watcher},
};
use serde::de::DeserializeOwned;
use tokio::sync::{broadcast, watch};

use super::{
    call,
    index::{Index, Key, Keyed},
};
use crate::lock;

/// A watch that brings nothing for this long may have stalled without ending. So it starts over.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// For one page of a list.
const LIST_PATIENCE: Duration = Duration::from_secs(90);

pub struct Mirror<K, V> {
    pub(super) api: Api<K>,
    kind: &'static str,
    reduce: fn(K) -> V,
    entries: Mutex<Index<V>>,
    waiters: Mutex<HashMap<Key, watch::Sender<()>>>,
    changes: broadcast::Sender<String>,
    is_synced: watch::Sender<bool>,
}

impl<K, V> Mirror<K, V>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    V: PartialEq + Keyed,
{
    pub(super) fn new(client: &Client, kind: &'static str, reduce: fn(K) -> V) -> Self {
        Self {
            api: Api::all(client.clone()),
            kind,
            reduce,
            entries: Mutex::new(Index::new()),
            waiters: Mutex::default(),
            changes: broadcast::Sender::new(1024),
            is_synced: watch::Sender::new(false),
        }
    }

    pub(super) async fn follow(&self, on_error: impl Fn(&str)) {
        let start = || watcher(self.api.clone(), watcher::Config::default()).boxed();
        let mut events = start();
        let mut listed = HashSet::new();
        let (mut patience, mut last_error) = (LIST_PATIENCE, String::new());
        loop {
            let Ok(Some(event)) = tokio::time::timeout(patience, events.next()).await else {
                events = start();
                continue;
            };
            match event {
                Ok(Event::Init) => {
                    listed.clear();
                    patience = LIST_PATIENCE;
                }
                Ok(Event::InitApply(object)) => {
                    listed.insert(object.name_any());
                    self.set(object.name_any(), Some(object));
                }
                Ok(Event::InitDone) => {
                    let gone: Vec<_> =
                        lock(&self.entries).by_name.keys().filter(|name| !listed.contains(*name)).cloned().collect();
                    gone.into_iter().for_each(|name| self.set(name, None));
                    self.is_synced.send_replace(true);
                    patience = LONGEST_SILENCE;
                }
                Ok(Event::Apply(object)) => self.set(object.name_any(), Some(object)),
                Ok(Event::Delete(object)) => self.set(object.name_any(), None),
                Err(error) => {
                    if std::mem::replace(&mut last_error, error.to_string()) != last_error {
                        tracing::warn!("the watch on {} broke, and will start again: {last_error}", self.kind);
                        on_error(&last_error);
                    }
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    fn set(&self, name: String, object: Option<K>) {
        let view = object.map(|object| Arc::new((self.reduce)(object)));
        let before = lock(&self.entries).set(&name, view.clone());
        if before != view {
            let mut waiters = lock(&self.waiters);
            for key in view.iter().flat_map(|view| view.keys()).chain([Key::Name(name.clone())]) {
                if waiters.get(&key).is_some_and(|waiter| waiter.send(()).is_err()) {
                    waiters.remove(&key);
                }
            }
            // It fails when nobody listens.
            let _ = self.changes.send(name);
        }
    }

    pub(super) async fn synced(&self) {
        let _ = self.is_synced.subscribe().wait_for(|is_synced| *is_synced).await;
    }

    pub fn get(&self, name: &str) -> Option<Arc<V>> {
        lock(&self.entries).by_name.get(name).cloned()
    }

    pub fn filter(&self, keeps: impl Fn(&V) -> bool) -> Vec<Arc<V>> {
        lock(&self.entries).by_name.values().filter(|view| keeps(view)).cloned().collect()
    }

    pub(super) fn find(&self, key: &Key) -> Vec<Arc<V>> {
        lock(&self.entries).find(key)
    }

    /// From the API server itself, for decisions that a lagging watch must not make.
    pub async fn fetch(&self, name: &str) -> Result<Option<Arc<V>>> {
        let object = call(&format!("read {name} among the {}", self.kind), || self.api.get_opt(name)).await?;
        Ok(object.map(|object| Arc::new((self.reduce)(object))))
    }

    /// The name of each object that changes.
    pub fn changes(&self) -> broadcast::Receiver<String> {
        self.changes.subscribe()
    }

    pub(super) fn changes_of(&self, key: Key) -> watch::Receiver<()> {
        lock(&self.waiters).entry(key).or_default().subscribe()
    }

    /// Asks `decide` now, and at each change of the object, until it answers.
    pub async fn wait<T>(&self, name: &str, mut decide: impl FnMut(Option<&V>) -> Option<T>) -> T {
        let mut changes = self.changes_of(Key::Name(name.into()));
        loop {
            if let Some(answer) = decide(self.get(name).as_deref()) {
                return answer;
            }
            // Its sender stays for as long as it has a receiver.
            let _ = changes.changed().await;
        }
    }
}
