//! Objects by name and by other keys, so that no join has to look through the whole fleet.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Name(String),
    /// One of a Node's addresses, or its name.
    Called(String),
    MachineId(String),
    PendingServing,
    /// A pending CSR, by its node's short name in lower case.
    PendingFor(String),
    /// An issued serving CSR, by its node's name.
    Served(String),
}

pub trait Keyed {
    fn keys(&self) -> Vec<Key>;
}

pub(super) struct Index<V> {
    pub by_name: HashMap<String, Arc<V>>,
    by_key: HashMap<Key, BTreeSet<String>>,
}

impl<V: Keyed> Index<V> {
    pub fn new() -> Self {
        Self { by_name: HashMap::new(), by_key: HashMap::new() }
    }

    /// Returns what had the name before.
    pub fn set(&mut self, name: &str, view: Option<Arc<V>>) -> Option<Arc<V>> {
        let before = self.by_name.remove(name);
        for key in before.iter().flat_map(|before| before.keys()) {
            if self.by_key.get_mut(&key).is_some_and(|names| names.remove(name) && names.is_empty()) {
                self.by_key.remove(&key);
            }
        }
        for key in view.iter().flat_map(|view| view.keys()) {
            self.by_key.entry(key).or_default().insert(name.into());
        }
        self.by_name.extend(view.map(|view| (name.into(), view)));
        before
    }

    pub fn find(&self, key: &Key) -> Vec<Arc<V>> {
        self.by_key.get(key).into_iter().flatten().filter_map(|name| self.by_name.get(name).cloned()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Keyed for Vec<&str> {
        fn keys(&self) -> Vec<Key> {
            self.iter().map(|name| Key::Called(name.to_string())).collect()
        }
    }

    #[test]
    fn a_key_follows_its_objects_and_goes_with_the_last() {
        let mut index = Index::<Vec<&str>>::new();
        index.set("a", Some(vec!["x", "y", "y"].into()));
        index.set("b", Some(vec!["y"].into()));
        index.set("a", Some(vec!["z"].into()));
        assert_eq!(["x", "y", "z"].map(|name| index.find(&Key::Called(name.into())).len()), [0, 1, 1]);
        index.set("a", None);
        index.set("b", None);
        assert!(index.by_key.is_empty() && index.by_name.is_empty());
    }
}
