//! The text of an enrolment token: `okd1.ID.SECRET`, and `.END` if it expires.
//! The end is there for `image lint`. The controller goes by its own record.

use crate::v1::TokenInfo;

pub fn format(id: &str, secret: &str, expires_ms: Option<i64>) -> String {
    let end = expires_ms.map(|end| format!(".{}", end / 1000)).unwrap_or_default();
    format!("okd1.{id}.{secret}{end}")
}

pub fn id_of(token: &str) -> Option<&str> {
    token.trim().strip_prefix("okd1.")?.split('.').next()
}

pub fn expiry_ms(token: &str) -> Option<i64> {
    token.trim().split('.').nth(3)?.parse::<i64>().ok()?.checked_mul(1000)
}

impl TokenInfo {
    /// Why it admits nobody, if so.
    pub fn defect(&self) -> Option<&'static str> {
        let is_expired = self.expires_ms.is_some_and(|end| end <= crate::now_ms());
        let defects = [(self.is_revoked, "revoked"), (is_expired, "expired"), (self.uses_left == Some(0), "spent")];
        defects.into_iter().find_map(|(holds, word)| holds.then_some(word))
    }
}
