//! How fast one agent is read. Past this it is read more slowly, and so takes nothing from the others.

use std::time::Duration;

use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(1);
const MOST_MESSAGES: usize = 2000;
const MOST_BYTES: usize = 32 << 20;

pub struct Allowance {
    ends: Instant,
    messages: usize,
    bytes: usize,
}

impl Allowance {
    pub fn new(now: Instant) -> Self {
        Self { ends: now + PERIOD, messages: 0, bytes: 0 }
    }

    /// Counts one message. Returns when the next may be read, unless that is at once.
    pub fn spend(&mut self, bytes: usize, now: Instant) -> Option<Instant> {
        if now >= self.ends {
            *self = Self::new(now);
        }
        self.messages += 1;
        self.bytes += bytes;
        (self.messages >= MOST_MESSAGES || self.bytes >= MOST_BYTES).then_some(self.ends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_second_allows_2000_messages_or_32_mib() {
        let mut now = Instant::now();
        let mut allowance = Allowance::new(now);
        for (bytes, messages) in [(1, 2000), (4 << 20, 8), (0, 2000)] {
            let pause = (1..=messages).find_map(|count| Some((count, allowance.spend(bytes, now)?)));
            now += Duration::from_secs(1);
            assert_eq!(pause, Some((messages, now)));
        }
    }
}
