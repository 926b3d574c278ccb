//! The host's packet filter rules.

use std::sync::atomic::{AtomicBool, Ordering};

use super::{Host, Program};

/// OVN-Kubernetes writes nftables or iptables rules, depending on its release.
const LIST_COMMANDS: [(&str, &[&str]); 3] =
    [("nft", &["list", "ruleset"]), ("iptables-save", &[]), ("ip6tables-save", &[])];

impl Host {
    /// False also when the rules cannot be listed.
    pub async fn has_reject_rule(&self, port: u16) -> bool {
        let is_found = AtomicBool::new(false);
        for (name, arguments) in LIST_COMMANDS.into_iter().filter(|(name, _)| self.has_program(name)) {
            let inspect_rule = |rule: &str| {
                is_found.fetch_or(rejects_port(rule, port), Ordering::Relaxed);
            };
            let _ = self.run_watching(&Program::new(name, arguments), inspect_rule).await;
        }
        is_found.into_inner()
    }
}

fn rejects_port(rule: &str, port: u16) -> bool {
    let has_word = |expected: &str| rule.split([' ', '\t', ',']).any(|word| word.eq_ignore_ascii_case(expected));
    rule.contains("dport") && has_word("reject") && has_word(&port.to_string())
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_forms_of_ovns_rule_are_recognized() {
        for (rule, expected) in [
            ("\t\ttcp dport { 22623, 22624 } tcp flags syn / fin,syn,rst,ack reject", true),
            (
                "-A OUTPUT -p tcp -m tcp --dport 22623 --tcp-flags FIN,SYN,RST,ACK SYN -j REJECT --reject-with icmp-port-unreachable",
                true,
            ),
            ("-A OUTPUT -p tcp -m tcp --dport 22623 -j ACCEPT", false),
            ("tcp dport 2262 reject", false),
        ] {
            assert_eq!(super::rejects_port(rule, 22623), expected, "{rule}");
        }
    }
}
