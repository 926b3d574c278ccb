//! Files of `KEY=VALUE` lines: environment files, os-release and sysctl.d.

use std::collections::BTreeMap;

/// Each assignment in order, without its quotes.
pub fn parse(text: &str) -> impl Iterator<Item = (&str, String)> {
    entries(text).filter_map(split).map(|(key, value)| (key, unquote(value)))
}

/// The last value given to `key`.
pub fn value_of(text: &str, key: &str) -> Option<String> {
    parse(text).filter(|(name, _)| *name == key).last().map(|(_, value)| value)
}

/// Gives each key its value where it first stands, or at the end, and drops its other assignments.
pub fn set(text: &str, values: &BTreeMap<&str, &str>, write_value: fn(&str) -> String) -> String {
    let mut missing = values.clone();
    let mut edited = String::new();
    for entry in entries(text) {
        match split(entry).filter(|(key, _)| values.contains_key(key)).map(|(key, old)| (key, old, missing.remove(key)))
        {
            None => edited.push_str(entry),
            // What an unquoted backslash means depends on who reads the file.
            Some((_, old, Some(new))) if unquote(old) == new && !new.contains('\\') => edited.push_str(entry),
            Some((key, _, Some(new))) => edited.push_str(&format!("{key}={}\n", write_value(new))),
            Some((_, _, None)) => {}
        }
    }
    append_lines(edited, missing.iter().map(|(key, value)| format!("{key}={}", write_value(value))))
}

pub fn append_lines(mut text: String, lines: impl IntoIterator<Item = String>) -> String {
    for line in lines {
        // A backslash at the end would swallow the new line.
        while !text.is_empty() && (!text.ends_with('\n') || text.ends_with("\\\n")) {
            text.push('\n');
        }
        text.extend([&line, "\n"]);
    }
    text
}

/// As both systemd and a shell read it back.
pub fn quote(value: &str) -> String {
    if value.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,=@+%".contains(c)) {
        return value.into();
    }
    let escaped = value.chars().flat_map(|c| "\"\\$`".contains(c).then_some('\\').into_iter().chain([c]));
    format!("\"{}\"", escaped.collect::<String>())
}

/// systemd takes all that follows such a quote for its value, and so would take a new assignment too.
pub fn has_unclosed_quote(text: &str) -> bool {
    entries(text).any(|entry| split(entry).is_some() && first_assignment(entry).is_none())
}

/// The text in pieces: each assignment with all its lines, and each other line.
fn entries(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let line = text.split_inclusive('\n').next()?;
        let entry = split(line).and_then(|_| first_assignment(text)).unwrap_or(line);
        text = text.strip_prefix(entry)?;
        Some(entry)
    })
}

/// A value goes on past the end of a line after a backslash, and within quotes. `None` if those are never closed.
fn first_assignment(text: &str) -> Option<&str> {
    let mut chars = text.char_indices().skip_while(|(_, c)| *c != '=').skip(1);
    let (mut open_quote, mut is_bare) = (None, false);
    while let Some((at, c)) = chars.next() {
        match (open_quote, c) {
            (Some(quote), _) if c == quote => open_quote = None,
            (None, '\n') => return text.get(..=at),
            (None, '"' | '\'') if !is_bare => open_quote = Some(c),
            (None, _) => is_bare |= !c.is_ascii_whitespace(),
            (Some(_), _) => {}
        }
        if c == '\\' && open_quote != Some('\'') {
            chars.next();
        }
    }
    open_quote.is_none().then_some(text)
}

fn split(entry: &str) -> Option<(&str, &str)> {
    let (key, value) = entry.trim_ascii().split_once('=').filter(|(key, _)| !key.starts_with(['#', ';']))?;
    Some((key.trim_ascii_end(), value.trim_ascii_start()))
}

fn unquote(value: &str) -> String {
    let value = &value.replace("\\\n", "");
    let inside = |quote| value.strip_circumfix(quote, quote);
    let Some(escaped) = inside('"') else { return inside('\'').unwrap_or(value).into() };
    let (mut plain, mut chars) = (String::new(), escaped.chars().peekable());
    while let Some(c) = chars.next() {
        plain.push(chars.next_if(|next| c == '\\' && "\"\\$`".contains(*next)).unwrap_or(c));
    }
    plain
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    #[test]
    fn a_key_is_set_in_place_and_the_rest_stays() {
        let values = BTreeMap::from([("A", "1"), ("B", "two words"), ("C", "3")]);
        let edited = set("# A=0\nA = '1'\r\nB=x \\\n  y\nZ=9\nA=2\nY=8", &values, quote);
        assert_eq!(edited, "# A=0\nA = '1'\r\nB=\"two words\"\nZ=9\nY=8\nC=3\n");
    }

    #[test]
    fn a_line_within_a_value_is_no_assignment() {
        let values = BTreeMap::from([("A", "1")]);
        for (text, edited) in [
            ("A=\"x\nB=2\"\nC=3\n", "A=1\nC=3\n"),
            ("B='x\nA=2'\n", "B='x\nA=2'\nA=1\n"),
            ("B=\"x\\\"\nA=2\"\n", "B=\"x\\\"\nA=2\"\nA=1\n"),
            ("A=x\\\\\nB=2\n", "A=1\nB=2\n"),
            ("B=it's\nA=2\nC=it's\n", "B=it's\nA=1\nC=it's\n"),
        ] {
            assert_eq!((&*set(text, &values, quote), has_unclosed_quote(text)), (edited, false));
        }
        assert_eq!(parse("A=x\\\nB=2\n").collect::<Vec<_>>(), [("A", "xB=2".into())]);
        assert!(has_unclosed_quote("A=1\nB=\"x\nC=3\n"));
    }

    #[test]
    fn any_value_reads_back_and_a_second_edit_changes_nothing() {
        let mut random = StdRng::seed_from_u64(3);
        let pieces = ["a", " ", "\"", "'", "\\", "$", "`", "=", "#", "é"];
        let lines = [
            "A=old\n",
            "# note \\\n",
            "B = 2\n",
            "\n",
            "A='x'\r\n",
            "junk\n",
            "Z=it's\n",
            "W=\\\nA=w\n",
            "Q=\"one\nA=two\"\n",
            "A='one\nZ=two'\n",
            "E=even\\\\\n",
        ];
        for _ in 0..1000 {
            let value: String = (0..random.random_range(0..6)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            let text: String = lines.sample(&mut random, 4).copied().collect();
            let values = BTreeMap::from([("A", &*value)]);
            let edited = set(&text, &values, quote);
            assert_eq!(value_of(&edited, "A").as_ref(), Some(&value), "{edited:?}");
            assert_eq!(set(&edited, &values, quote), edited);
            let others = |text| parse(text).filter(|(key, _)| *key != "A").collect::<Vec<_>>();
            assert_eq!(others(&edited), others(&text));
        }
    }
}
