//! What the tests of the samples share. Each program includes this file.

use serde::Serialize;
use serde_json::Value;

pub fn sample(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/samples").join(name)
}

/// Fails unless all that was `stored` is in what was `read`. Defaults would hide a field that has been renamed.
#[track_caller]
pub fn assert_read_whole(stored: &Value, read: &impl Serialize) {
    fn holds(read: &Value, stored: &Value) -> bool {
        match (read, stored) {
            (Value::Object(read), Value::Object(stored)) => {
                stored.iter().all(|(name, stored)| read.get(name).is_some_and(|read| holds(read, stored)))
            }
            (Value::Array(read), Value::Array(stored)) => {
                read.len() == stored.len() && read.iter().zip(stored).all(|(read, stored)| holds(read, stored))
            }
            _ => read == stored,
        }
    }
    let read = serde_json::to_value(read).unwrap();
    assert!(holds(&read, stored), "stored: {stored}\nread: {read}");
}
