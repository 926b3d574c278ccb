//! The stand-in API server's objects: versions, conflicts, merge patches and the history that watches read.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub type Answer = (u16, Value);

#[derive(Default)]
pub struct Objects {
    /// By path.
    pub all: BTreeMap<String, Value>,
    /// Each event with its object's collection. A version is an index here, plus one.
    pub history: Vec<(String, Value)>,
    /// No watch can start before this version.
    pub compacted: usize,
    /// Each one silences the watches that were open then, and leaves them open.
    pub stalls: usize,
}

pub fn refusal(code: u16, reason: &str) -> Answer {
    let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "reason": reason, "message": reason});
    (code, status)
}

impl Objects {
    pub fn get(&self, path: &str) -> Answer {
        self.all.get(path).map_or_else(|| refusal(404, "NotFound"), |object| (200, object.clone()))
    }

    pub fn list(&self, collection: &str, keeps: impl Fn(&Value) -> bool) -> Answer {
        let members = self.all.iter().filter(|(path, object)| collection_of(path) == collection && keeps(object));
        let items: Vec<_> = members.map(|(_, object)| object).collect();
        (200, json!({"metadata": {"resourceVersion": self.history.len().to_string()}, "items": items}))
    }

    pub fn create(&mut self, collection: &str, mut object: Value) -> Answer {
        let (metadata, unique) = (&mut object["metadata"], self.history.len());
        if let Some(prefix) = metadata["generateName"].as_str() {
            metadata["name"] = format!("{prefix}{unique}").into();
        }
        metadata["uid"] = format!("uid-{unique}").into();
        let path = format!("{collection}/{}", metadata["name"].as_str().unwrap());
        if self.all.contains_key(&path) { refusal(409, "AlreadyExists") } else { self.record("ADDED", &path, object) }
    }

    pub fn patch(&mut self, path: &str, patch: &Value) -> Answer {
        let (200, mut object) = self.get(path) else { return self.get(path) };
        let version = &patch["metadata"]["resourceVersion"];
        if !version.is_null() && *version != object["metadata"]["resourceVersion"] {
            return refusal(409, "Conflict");
        }
        merge(&mut object, patch);
        self.record("MODIFIED", path, object)
    }

    /// With `DeleteOptions`.
    pub fn delete(&mut self, path: &str, options: &Value) -> Answer {
        let (200, object) = self.get(path) else { return self.get(path) };
        let uid = &options["preconditions"]["uid"];
        if !uid.is_null() && *uid != object["metadata"]["uid"] {
            return refusal(409, "Conflict");
        }
        let answer = self.record("DELETED", path, object);
        self.all.remove(path);
        answer
    }

    /// A change elsewhere in the cluster, after which no earlier version can be watched from.
    pub fn compact(&mut self) {
        self.history.push((String::new(), Value::Null));
        self.compacted = self.history.len();
    }

    fn record(&mut self, kind: &str, path: &str, mut object: Value) -> Answer {
        object["metadata"]["resourceVersion"] = (self.history.len() + 1).to_string().into();
        self.history.push((collection_of(path).into(), json!({"type": kind, "object": object})));
        self.all.insert(path.into(), object.clone());
        (200, object)
    }
}

fn collection_of(path: &str) -> &str {
    path.rsplit_once('/').unwrap().0
}

fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, value) in fields {
        match value {
            Value::Null => drop(target.as_object_mut().unwrap().remove(key)),
            _ => merge(&mut target[key], value),
        }
    }
}
