//! All output. Text for people goes through `Line`, which lets no escape sequence of a node's reach the terminal.

mod board;
pub mod events;
mod live;
pub mod progress;
pub mod report;
pub mod rows;
pub mod table;
pub mod waterfall;

use std::{
    fs::{File, Permissions},
    io::{self, Write},
    os::{fd::AsFd, unix::fs::PermissionsExt},
};

use console::Style;
use okdctl_proto::{
    text::{printable, printable_json},
    v1::State,
};
use serde::Serialize;

pub use self::board::Board;

/// The longest step's name, and a space.
const STEP_WIDTH: usize = "post-upgrade ".len();

#[derive(Clone, Default)]
pub struct Line(Vec<(Style, String)>);

impl Line {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn styled(mut self, style: Style, text: impl AsRef<str>) -> Self {
        self.0.push((style, printable(text.as_ref()).into()));
        self
    }

    pub fn plain(self, text: impl AsRef<str>) -> Self {
        self.styled(Style::new(), text)
    }

    pub fn bold(self, text: impl AsRef<str>) -> Self {
        self.styled(Style::new().bold(), text)
    }

    pub fn dim(self, text: impl AsRef<str>) -> Self {
        self.styled(Style::new().dim(), text)
    }

    pub fn red(self, text: impl AsRef<str>) -> Self {
        self.styled(Style::new().red().bold(), text)
    }

    pub fn yellow(self, text: impl AsRef<str>) -> Self {
        self.styled(Style::new().yellow(), text)
    }

    /// In the colour of a state.
    pub fn state(self, state: State, text: impl AsRef<str>) -> Self {
        let style = match state {
            State::Done | State::Unchanged => Style::new().green(),
            State::Failed | State::Refused => Style::new().red(),
            State::Running => Style::new().cyan(),
            State::Pending | State::Cancelled | State::Skipped => Style::new().yellow(),
        };
        self.styled(style, text)
    }

    fn paint(&self, out: Out) -> String {
        let has_colour = if out == Out::Stdout { console::colors_enabled() } else { console::colors_enabled_stderr() };
        let text: String =
            self.0.iter().map(|(style, text)| style.apply_to(text).force_styling(has_colour).to_string()).collect();
        text.trim_end_matches(' ').into()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Out {
    Stdout,
    Stderr,
}

impl Out {
    pub fn print(self, lines: &[Line]) -> io::Result<()> {
        let text: String = lines.iter().map(|line| line.paint(self) + "\n").collect();
        self.write(&text)
    }

    fn write(self, text: &str) -> io::Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(text.as_bytes()),
            Self::Stderr => io::stderr().write_all(text.as_bytes()),
        }
    }
}

pub fn say(text: &str) -> io::Result<()> {
    Out::Stdout.print(&[Line::new().plain(text)])
}

/// Beside a command's data, and so not on its standard output.
pub fn note(text: &str) -> io::Result<()> {
    Out::Stderr.print(&[Line::new().plain(text)])
}

pub fn warn(text: &str) -> io::Result<()> {
    Out::Stderr.print(&[Line::new().yellow("warning: ").plain(text)])
}

/// Call it before a secret is printed: a file that the shell has made for the output is readable by all.
pub fn make_output_private() -> io::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    if output.metadata()?.is_file() && output.set_permissions(Permissions::from_mode(0o600)).is_err() {
        warn("the output holds a secret, and its file cannot be made private")?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

impl Format {
    pub fn print(self, value: &impl Serialize) -> io::Result<()> {
        Out::Stdout.write(&self.document(value)?)
    }

    fn document(self, value: &impl Serialize) -> io::Result<String> {
        match self {
            Self::Json => Ok(printable_json(&serde_json::to_string_pretty(value)?) + "\n"),
            Self::Yaml => serde_saphyr::to_string(value).map_err(io::Error::other),
        }
    }

    /// One item of a stream: a line of JSON, or a YAML document.
    pub fn print_item(self, value: &impl Serialize) -> io::Result<()> {
        self.print_items([value])
    }

    /// In one write.
    pub fn print_items(self, values: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
        let item = |value| match self {
            Self::Json => Ok(printable_json(&serde_json::to_string(&value)?) + "\n"),
            Self::Yaml => Ok(format!("---\n{}", self.document(&value)?)),
        };
        Out::Stdout.write(&values.into_iter().map(item).collect::<io::Result<String>>()?)
    }
}

/// How long something took.
pub fn duration(ms: i64) -> String {
    match ms.max(0) {
        ms @ 0..100 => format!("{ms}ms"),
        ms @ 100..60_000 => format!("{:.1}s", ms as f64 / 1000.0),
        ms @ 60_000..3_600_000 => format!("{}m{:02}s", ms / 60_000, ms / 1000 % 60),
        ms => format!("{}h{:02}m", ms / 3_600_000, ms / 60_000 % 60),
    }
}

/// How far a time is from now, in its largest unit.
pub fn age(time_ms: i64) -> String {
    match okdctl_proto::now_ms().abs_diff(time_ms) / 1000 {
        seconds @ 0..120 => format!("{seconds}s"),
        seconds @ 120..7200 => format!("{}m", seconds / 60),
        seconds @ 7200..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn data_holds_no_escape_and_reads_back_whole() {
        for escape in ['\x1b', '\r', '\x07', '\x7f', '\u{85}', '\u{9b}'] {
            for text in
                [format!("a{escape}b"), format!("a\n{escape}\nb\n"), "long words ".repeat(30) + &escape.to_string()]
            {
                let value = json!({"name": text, text.clone(): [text]});
                for format in [Format::Json, Format::Yaml] {
                    let document = format.document(&value).unwrap();
                    assert!(!document.contains(escape), "{document:?}");
                    assert_eq!(serde_saphyr::from_str::<Value>(&document).unwrap(), value);
                }
            }
        }
    }
}
