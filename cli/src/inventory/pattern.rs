//! Host patterns: a name or an address, with ranges and a port.

use super::MAX_HOSTS;
use super::error::Cause;

/// Twice the longest DNS name, which leaves room for ranges.
const MAX_PATTERN_BYTES: usize = 512;
const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

pub(super) struct HostPattern {
    pub names: Vec<String>,
    pub port: Option<u16>,
}

impl HostPattern {
    pub fn parse(pattern: &str) -> Result<Self, Cause> {
        let invalid = |reason| invalid_host(pattern, reason);
        check_characters(pattern).map_err(invalid)?;
        let (name, port) = split_port(pattern).map_err(invalid)?;
        let (ranges, suffix) = split_ranges(name).map_err(invalid)?;
        if ranges.iter().fold(1, |count, (_, range)| range.len().saturating_mul(count)) > MAX_HOSTS {
            return Err(Cause::TooManyHosts);
        }
        let mut names = vec![String::new()];
        for (prefix, range) in &ranges {
            names =
                names.iter().flat_map(|name| range.items().map(move |item| format!("{name}{prefix}{item}"))).collect();
        }
        Ok(Self { names: names.into_iter().map(|name| (name + suffix).to_lowercase()).collect(), port })
    }

    /// A name that a program has already expanded.
    pub fn literal(name: &str) -> Result<Self, Cause> {
        check_characters(name).map_err(|reason| invalid_host(name, reason))?;
        Ok(Self { names: vec![name.to_lowercase()], port: None })
    }
}

fn invalid_host(pattern: &str, reason: &'static str) -> Cause {
    // A misplaced variable may be a secret, so nothing after its `=` is shown.
    let shown = pattern.split_inclusive('=').next().unwrap_or_default();
    Cause::InvalidHost { pattern: shown.chars().take(80).collect(), reason }
}

fn check_characters(pattern: &str) -> Result<(), &'static str> {
    if pattern.contains('=') {
        Err("a variable belongs after a host's name or among a group's vars")
    } else if pattern.len() > MAX_PATTERN_BYTES {
        Err("the name is too long")
    } else if pattern.is_empty() || pattern.starts_with('-') {
        Err("a name cannot be empty or start with `-`")
    } else if !pattern.chars().all(|c| c.is_alphanumeric() || ".-_:[]%@/+".contains(c)) {
        Err("it has a character that no host name or address has")
    } else {
        Ok(())
    }
}

fn split_port(pattern: &str) -> Result<(&str, Option<u16>), &'static str> {
    let Some((name, port)) = pattern.rsplit_once(':').filter(|(_, port)| !port.contains(']')) else {
        return Ok((pattern, None));
    };
    let name = match name.strip_circumfix('[', ']') {
        Some(address) if Range::parse(address).is_err() && split_ranges(address).is_ok() => address,
        // A second colon outside the ranges makes this an IPv6 address without a port.
        _ if name.split('[').any(|part| part.rsplit(']').next().is_some_and(|text| text.contains(':'))) => {
            return Ok((pattern, None));
        }
        _ => name,
    };
    match port.parse() {
        _ if name.is_empty() => Err("expected a name before the port"),
        Ok(port @ 1..) => Ok((name, Some(port))),
        _ => Err("expected a port from 1 to 65535 after `:`"),
    }
}

/// A range and the text before it.
type PrefixedRange<'a> = (&'a str, Range);

/// Also returns the text after the last range.
fn split_ranges(name: &str) -> Result<(Vec<PrefixedRange<'_>>, &str), &'static str> {
    let mut ranges = Vec::new();
    let mut rest = name;
    while let Some((prefix, opened)) = rest.split_once('[').filter(|(prefix, _)| !prefix.contains(']')) {
        let (range, after) = opened.split_once(']').ok_or("`[` is never closed")?;
        ranges.push((prefix, Range::parse(range)?));
        rest = after;
    }
    if rest.contains(']') { Err("`]` closes nothing") } else { Ok((ranges, rest)) }
}

struct Range {
    first: usize,
    last: usize,
    stride: usize,
    notation: Notation,
}

enum Notation {
    Digits { width: usize },
    Letters,
}

impl Range {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (first, last, stride) = match *text.split(':').collect::<Vec<_>>() {
            [first, last] => (first, last, "1"),
            [first, last, stride] => (first, last, stride),
            _ => return Err("expected a range such as [1:3], [01:10:2] or [a:c]"),
        };
        let Ok(stride @ 1..) = stride.parse() else {
            return Err("a range's stride must be a positive number");
        };
        let letter = |bound: &str| LETTERS.find(bound).filter(|_| bound.len() == 1);
        let range = if let (Some(first), Some(last)) = (letter(first), letter(last)) {
            Self { first, last, stride, notation: Notation::Letters }
        } else {
            let width = if first.starts_with('0') { first.len() } else { 1 };
            if width > 1 && last.len() != width {
                return Err("a zero-padded range needs bounds of equal length");
            }
            let number = |bound: &str| bound.parse().map_err(|_| "a range needs two numbers or two letters");
            let first = if first.is_empty() { 0 } else { number(first)? };
            Self { first, last: number(last)?, stride, notation: Notation::Digits { width } }
        };
        if range.first > range.last { Err("a range must not end before it begins") } else { Ok(range) }
    }

    fn len(&self) -> usize {
        ((self.last - self.first) / self.stride).saturating_add(1)
    }

    fn items(&self) -> impl Iterator<Item = String> {
        (self.first..=self.last).step_by(self.stride).map(|position| match self.notation {
            Notation::Digits { width } => format!("{position:0width$}"),
            Notation::Letters => LETTERS.get(position..=position).unwrap_or_default().to_owned(),
        })
    }
}
