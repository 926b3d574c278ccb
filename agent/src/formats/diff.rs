//! A file's change as a unified diff, with secrets hidden.

use std::{path::Path, time::Duration};

use okdctl_proto::text::redact;
use similar::TextDiff;

const MOST_BYTES: usize = 256 * 1024;
/// Anyone on the host may read these, yet they hold credentials.
const SECRET_NAME_PARTS: [&str; 8] =
    ["kubeconfig", "machine-config-content", "encapsulated", "secret", "config.json", ".key", "keytab", "cloud.conf"];

/// `modes` are the file's before and after: what others may not read is not shown.
pub fn describe(path: &Path, old: &[u8], new: &[u8], modes: [u32; 2]) -> String {
    let name = path.to_string_lossy();
    if modes.iter().any(|mode| mode & 0o004 == 0) || SECRET_NAME_PARTS.iter().any(|part| name.contains(part)) {
        return "(content hidden)\n".into();
    }
    match (str::from_utf8(old), str::from_utf8(new)) {
        (Ok(old), Ok(new)) if old.len().max(new.len()) <= MOST_BYTES => {
            let (old, new) = (redact(old), redact(new));
            if old == new {
                return "(no change outside hidden values)\n".into();
            }
            TextDiff::configure().timeout(Duration::from_secs(1)).diff_lines(&old, &new).unified_diff().to_string()
        }
        _ => format!("(binary or large: {} bytes become {})\n", old.len(), new.len()),
    }
}
