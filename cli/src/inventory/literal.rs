//! INI values, which Ansible reads as Python literals where it can and as text otherwise.

use serde_json::{Number, Value};

/// Lists and dictionaries stay text.
pub(super) fn parse(text: &str) -> Value {
    match text {
        "True" => Value::Bool(true),
        "False" => Value::Bool(false),
        "None" => Value::Null,
        _ => number(text).map_or_else(|| quoted(text).unwrap_or_else(|| text.to_owned()).into(), Value::Number),
    }
}

fn number(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') || unsigned.split('_').any(str::is_empty) {
        return None;
    }
    let sign: i8 = if text.starts_with('-') { -1 } else { 1 };
    let unsigned = unsigned.replace('_', "").to_ascii_lowercase();
    let (radix, digits) = match unsigned.split_at_checked(2) {
        Some(("0x", digits)) => (16, digits),
        Some(("0o", digits)) => (8, digits),
        Some(("0b", digits)) => (2, digits),
        _ if unsigned.contains(['.', 'e']) => return Number::from_f64(f64::from(sign) * unsigned.parse::<f64>().ok()?),
        // Python has no decimal with a leading zero, so a mode such as 0644 stays text.
        _ if unsigned.starts_with('0') && unsigned.contains(|c| c != '0') => return None,
        _ => (10, unsigned.as_str()),
    };
    Number::from_i128(i128::from(sign) * i128::from(u64::from_str_radix(digits, radix).ok()?))
}

fn quoted(text: &str) -> Option<String> {
    let mut chars = text.chars();
    let quote = chars.next().filter(|c| matches!(c, '"' | '\''))?;
    let mut content = String::new();
    loop {
        match chars.next()? {
            '\\' => match chars.next()? {
                'n' => content.push('\n'),
                'r' => content.push('\r'),
                't' => content.push('\t'),
                escaped @ ('\\' | '"' | '\'') => content.push(escaped),
                other => content.extend(['\\', other]),
            },
            c if c == quote => return chars.as_str().is_empty().then_some(content),
            c => content.push(c),
        }
    }
}
