//! What one command has changed, or would change, kept small enough for one message.

use okdctl_proto::{
    limits::{CHANGE_LIST_BYTES, DIFF_BYTES},
    v1::Change,
};

/// About what a change takes in a message beside its text.
const FRAME_BYTES: usize = 16;
const NO_DIFF: &str = "(not shown: the diffs are over their limit)\n";

#[derive(Default)]
pub struct Changes {
    listed: Vec<Change>,
    list_bytes: usize,
    diff_bytes: usize,
    unlisted: usize,
}

impl Changes {
    pub fn push(&mut self, mut change: Change) {
        self.list_bytes += FRAME_BYTES + change.kind.len() + change.target.len() + change.summary.len();
        if self.list_bytes > CHANGE_LIST_BYTES {
            self.unlisted += 1;
            return;
        }
        if self.diff_bytes + change.diff.len() > DIFF_BYTES {
            change.diff = NO_DIFF.into();
            self.list_bytes += NO_DIFF.len();
        } else {
            self.diff_bytes += change.diff.len();
        }
        self.listed.push(change);
    }

    /// Leaves none behind. The last one counts those that are not listed, if there are any.
    pub fn take(&mut self) -> Vec<Change> {
        let Self { mut listed, unlisted, .. } = std::mem::take(self);
        let rest =
            || Change::new(Change::UNLISTED, format!("{unlisted} changes"), "not listed: the list is over its limit");
        listed.extend((unlisted > 0).then(rest));
        listed
    }
}
