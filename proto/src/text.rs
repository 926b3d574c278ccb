//! Makes text from a node fit to show: no terminal escapes, no secrets.

use std::{borrow::Cow, ops::Range};

use tracing_subscriber::{
    field::MakeExt,
    fmt::{FormatFields, format::debug_fn},
};

pub const HIDDEN: &str = "<hidden>";

/// One line, with control and direction characters spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe.into()
}

/// The whole characters in the first `bytes`.
pub fn cut(text: &str, bytes: usize) -> &str {
    text.get(..text.floor_char_boundary(bytes)).unwrap_or_default()
}

/// The same JSON, with escapes for the characters that JSON allows as they are and a terminal acts on.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe(c) && c != '\n' { safe += &format!("\\u{:04x}", u32::from(c)) } else { safe.push(c) }
    }
    safe
}

/// Keeps each event of a log on its one line, whoever wrote the text in it.
pub fn log_fields() -> impl for<'w> FormatFields<'w> + Send + Sync {
    let fields = debug_fn(|out, field, value| match (field.name(), printable(&format!("{value:?}"))) {
        ("message", text) => write!(out, "{text}"),
        (name, text) => write!(out, "{name}={text}"),
    });
    fields.delimited(" ")
}

fn is_unsafe(c: char) -> bool {
    (c.is_control() && c != '\t') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Hides private keys, passwords in URLs, bearer tokens, and the values of keys that are named like secrets.
/// It is fed a text's lines in order, because a key spans many.
#[derive(Default)]
pub struct Redactor {
    in_private_key: bool,
    /// The indentation of a YAML key whose secret value is on the lines below it.
    block_indent: Option<usize>,
}

impl Redactor {
    pub fn line<'a>(&mut self, line: &'a str) -> Cow<'a, str> {
        let lower = line.to_ascii_lowercase();
        let indent = line.len() - line.trim_start().len();
        if self.block_indent.is_some_and(|key| indent > key || line.trim().is_empty()) {
            return if line.trim().is_empty() { line } else { HIDDEN }.into();
        }
        let opens_block = |value: Range<usize>| {
            matches!(line.get(value.start..).map(str::trim_end), Some("|" | "|-" | "|+" | ">" | ">-" | ">+"))
        };
        let values: Vec<_> = named_values(&lower).collect();
        self.block_indent = values.iter().cloned().any(opens_block).then_some(indent);
        let marks_key = lower.contains("private key-----") || lower.contains("private key block-----");
        // A key's body has no spaces, though a journal puts its own prefix before each line.
        let is_key_body = || {
            line.split_whitespace().next_back().is_none_or(|last| last.bytes().all(is_base64))
                || ["proc-type:", "dek-info:", "version:", "comment:"].iter().any(|header| lower.contains(header))
        };
        if marks_key || (self.in_private_key && is_key_body()) {
            self.in_private_key = !(marks_key && lower.contains("-----end"));
            return HIDDEN.into();
        }
        self.in_private_key = false;
        let mut secrets: Vec<_> = url_passwords(&lower).chain(values).chain(bare_tokens(line)).collect();
        if secrets.is_empty() {
            return line.into();
        }
        secrets.sort_by_key(|range| range.start);
        let (mut shown, mut done) = (String::new(), 0);
        for secret in secrets {
            if let Some(before) = line.get(done..secret.start) {
                shown.extend([before, HIDDEN]);
            }
            done = done.max(secret.end);
        }
        (shown + line.get(done..).unwrap_or_default()).into()
    }
}

pub fn redact(text: &str) -> String {
    let mut redactor = Redactor::default();
    text.split('\n').map(|line| redactor.line(line)).collect::<Vec<_>>().join("\n")
}

fn is_base64(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)
}

fn run_from(line: &str, start: usize, belongs: impl Fn(u8) -> bool) -> Range<usize> {
    start..start + line.bytes().skip(start).take_while(|byte| belongs(*byte)).count()
}

fn url_passwords(line: &str) -> impl Iterator<Item = Range<usize>> {
    line.match_indices("://").filter_map(|(at, _)| {
        let authority = run_from(line, at + 3, |byte| !b"/ \t\"".contains(&byte));
        let user_info = line.get(authority.clone())?.rsplit_once('@')?.0;
        Some(authority.start + user_info.find(':')? + 1..authority.start + user_info.len())
    })
}

fn named_values(line: &str) -> impl Iterator<Item = Range<usize>> {
    const ENDINGS: &[&str] = &[
        "password",
        "passwd",
        "passwordhash",
        "token",
        "secret",
        "\"auth",
        "_key",
        "key-data",
        "psk",
        "authorization",
        "passphrase",
        "_pass",
        "apikey",
        "api-key",
        "accesskey",
        "access-key",
        "secretkey",
        "secret-key",
        "privatekey",
        "private-key",
    ];
    line.match_indices([':', '=']).filter_map(|(at, _)| {
        let name = line.get(..at)?.trim_end_matches(['"', '\'', '\\', ' ']);
        let ending = ENDINGS.iter().find(|ending| name.ends_with(**ending))?;
        let gap = run_from(line, at + 1, |byte| b" \t\"'\\".contains(&byte));
        let quote = line.get(gap.clone())?.find(['"', '\'']).map(|offset| gap.start + offset);
        let starts_line = !name.trim_start_matches([' ', '\t', '-']).contains([' ', '\t', '"', '=']);
        let value = match quote {
            Some(opening) => gap.end..closing_quote(line.as_bytes(), opening, gap.end).unwrap_or(line.len()),
            // In a config file, a value with no quotes goes to the end of its line.
            None if *ending == "authorization" || starts_line => gap.end..line.len(),
            None => run_from(line, gap.end, |byte| !b" \t\"".contains(&byte)),
        };
        (!value.is_empty()).then_some(value)
    })
}

/// The first quote from `start` on that is escaped as deeply as the opening one: JSON inside a JSON string has `\"`.
fn closing_quote(line: &[u8], opening: usize, start: usize) -> Option<usize> {
    let backslashes = |at: usize| line.iter().take(at).rev().take_while(|byte| **byte == b'\\').count();
    let (quote, depth) = (line.get(opening)?, backslashes(opening));
    // YAML writes a single quote as '', and a shell as '\''.
    let is_doubled = |at: usize| {
        *quote == b'\'' && (line.get(at - 1) == Some(quote) || matches!(line.get(at + 1), Some(b'\'' | b'\\')))
    };
    (start..line.len())
        .find(|at| line.get(*at) == Some(quote) && backslashes(*at) % (2 * depth + 2) == depth && !is_doubled(*at))
}

/// JSON web tokens, OpenShift's and okdctl's tokens, and Ignition's inline files.
fn bare_tokens(line: &str) -> impl Iterator<Item = Range<usize>> {
    ["eyJ", "sha256~", "okd1.", "data:", "Bearer "].into_iter().flat_map(move |prefix| {
        let mut covered = 0;
        line.match_indices(prefix).filter_map(move |(at, _)| {
            (at >= covered)
                .then(|| {
                    covered =
                        run_from(line, at + prefix.len(), |byte| byte.is_ascii_graphic() && !b"\"'".contains(&byte))
                            .end;
                    at..covered
                })
                .filter(|token| token.len() >= 20)
        })
    })
}

/// An error with its causes, but for those that a library has already worked into its message.
pub fn error_chain(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.ends_with(&cause) { text } else { format!("{text}: {cause}") })
}

/// The first few, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], most: usize) -> String {
    let shown = names.iter().take(most).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > most { format!("{shown} and {} more", names.len() - most) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_wherever_they_stand() {
        for text in [
            "HTTPS_PROXY=http://user:CANARY@proxy:3128",
            "Environment=\"HTTP_PROXY=http://u:p@CANARY@proxy/\"",
            r#"{"auths":{"quay.io":{"auth":"CANARY","email":"a@b"}}}"#,
            r#"{\"auth\": \"CANARY\"}"#,
            r#"{"password":"a\"CANARY", "token": "a\\\"CANARY", "secret": "'a'CANARY"}"#,
            r#"{\"password\":\"a\\\"CANARY\"}"#,
            r"password: 'a''CANARY' PASSWORD='a'\''CANARY'",
            "    token: CANARY",
            "AWS_SECRET_ACCESS_KEY=CANARY",
            "password = 'two CANARY words'",
            "  - password: two CANARY words",
            "psk = two CANARY words",
            "Authorization: Basic CANARY",
            "passphrase=CANARY DB_PASS=CANARY apiKey: CANARY secret-key = CANARY PrivateKey = CANARY",
            "a:\n  token: |-\r\n    one\n\n    CANARY\n",
            "-----BEGIN RSA PRIVATE KEY-----\r\nProc-Type: 4,ENCRYPTED\r\n\r\n\tCANARY\r\n",
            "-----BEGIN PGP PRIVATE KEY BLOCK-----\nVersion: 2.0\n\nCANARY\n",
            "using eyJhbGciOiJSUzI1NiCANARY.x.y now",
            "source data:,%7B%22auths%22CANARY",
            "a\n-----BEGIN EC PRIVATE KEY-----\nCANARY\nkubelet[1]: CANARY\n-----END EC PRIVATE KEY-----\nb",
        ] {
            assert!(!redact(text).contains("CANARY"), "{}", redact(text));
        }
        assert_eq!(redact(r#"{"token":"a\\","b":1} token='a' b"#), r#"{"token":"<hidden>","b":1} token='<hidden>' b"#);
        assert_eq!(redact("é http://u:pw@h/ é"), "é http://u:<hidden>@h/ é");
    }

    #[test]
    fn other_text_stays() {
        for text in ["https://api:6443/x@y", "quay.io/a@sha256:0f", "metadata: {}", "net.ipv4.ip_forward=1", "token:"] {
            assert_eq!(redact(text), text);
        }
        assert_eq!(redact("token: |\n  a\nsize: |\n  3"), "token: <hidden>\n<hidden>\nsize: |\n  3");
        assert_eq!(redact("no -----BEGIN PRIVATE KEY----- here\nnext: line!"), "<hidden>\nnext: line!");
    }

    #[test]
    fn an_event_is_one_line_of_the_log() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let format = tracing_subscriber::fmt().without_time().with_target(false).fmt_fields(log_fields());
        tracing::subscriber::with_default(format.with_writer(log.reopen().unwrap()).finish(), || {
            tracing::warn!(host = %"b\r", "{} failed", "a\n INFO \x1b[2J");
        });
        assert_eq!(std::fs::read_to_string(&log).unwrap(), " WARN a\\n INFO \\u{1b}[2J failed host=b\\r\n");
    }

    #[test]
    fn a_cause_is_given_once() {
        let error = anyhow::anyhow!("refused").context("cannot connect: refused").context("the store");
        assert_eq!(error_chain(&error), "the store: cannot connect: refused");
    }

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(printable("a\x1b[2J\r\nb\u{9b}\u{202e}\té"), "a\\u{1b}[2J\\r\\nb\\u{9b}\\u{202e}\té");
    }
}
