//! `okdctl explain`, `logs` and `support`.

use std::path::PathBuf;

use clap_complete::ArgValueCandidates;
use flate2::{Compression, write::GzEncoder};
use okdctl_proto::{
    names::{InvalidName, UnitName},
    now_ms, rfc3339,
    text::some_of,
    v1::{LogsRequest, Name, ReadJournal},
};

use super::completion;
use crate::{
    client::Connection,
    error::{Error, Exit, Result},
    render::{Format, Line, Out, count, note, report, say},
    targets::Targets,
};

#[derive(clap::Args)]
pub struct Explain {
    /// A node's name, an unambiguous short name, an address or an agent's ID
    #[arg(add = ArgValueCandidates::new(completion::nodes))]
    node: String,
    /// The finding as data, with its stable ID
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

impl Explain {
    pub async fn run(self, connection: &Connection) -> Result {
        let diagnosis = connection.open().await?.explain(Name { name: self.node }).await?.into_inner();
        match self.output {
            Some(format) => format.print(&diagnosis)?,
            None => report::diagnosis(&diagnosis)?,
        }
        Ok(Exit::Done)
    }
}

#[derive(clap::Args)]
pub struct Logs {
    /// A node's name, an unambiguous short name, an address or an agent's ID
    #[arg(add = ArgValueCandidates::new(completion::nodes))]
    node: String,
    /// Such as kubelet or crio.service [default: the whole journal]
    #[arg(value_name = "UNIT", value_parser = parse_unit)]
    units: Vec<UnitName>,
    /// Go on printing new lines
    #[arg(short, long, conflicts_with = "previous")]
    follow: bool,
    /// Read the boot before this one
    #[arg(short, long)]
    previous: bool,
    /// Only the last lines [default: all of the boot, or 10 with --follow]
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Each line as an item, for programs
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

pub fn parse_unit(text: &str) -> Result<UnitName, InvalidName> {
    text.parse().or_else(|invalid| format!("{text}.service").parse().map_err(|_| invalid))
}

impl Logs {
    pub async fn run(self, connection: &Connection) -> Result {
        let journal = ReadJournal {
            units: self.units.iter().map(UnitName::to_string).collect(),
            last_lines: self.tail.or(self.follow.then_some(10)),
            previous_boot: self.previous,
            follow: self.follow,
        };
        let mut batches =
            connection.open().await?.logs(LogsRequest { node: self.node, journal: Some(journal) }).await?.into_inner();
        let mut is_empty = true;
        while let Some(batch) = batches.message().await? {
            is_empty &= batch.lines.is_empty();
            match self.output {
                Some(format) => format.print_items(batch.lines.iter().map(|line| serde_json::json!({"line": line})))?,
                None => {
                    Out::Stdout.print(&batch.lines.iter().map(|line| Line::new().plain(line)).collect::<Vec<_>>())?
                }
            }
        }
        if is_empty && self.tail != Some(0) {
            let of_units = if self.units.is_empty() {
                String::new()
            } else {
                format!(" of {}", some_of(&self.units.iter().map(UnitName::to_string).collect::<Vec<_>>(), 5))
            };
            note(&format!(
                "The journal has no line{of_units} from {} boot.",
                if self.previous { "the previous" } else { "this" }
            ))?;
        }
        Ok(Exit::Done)
    }
}

#[derive(clap::Args)]
pub struct Support {
    /// The archive to write [default: okdctl-support-TIME.tar.gz]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    targets: Targets,
}

impl Support {
    pub async fn run(self, connection: &Connection) -> Result {
        let path = self
            .file
            .unwrap_or_else(|| format!("okdctl-support-{}.tar.gz", rfc3339(now_ms()).replace([':', '-'], "")).into());
        let cannot_write =
            |why: &dyn std::fmt::Display| Error::usage(format!("cannot write {}: {why}", path.display()));
        if path.exists() {
            return Err(cannot_write(&"it exists"));
        }
        let draft = tempfile::NamedTempFile::new_in(std::path::absolute(&path)?.with_file_name(""))
            .map_err(|error| cannot_write(&error))?;
        let selection = self.targets.choose("workers")?.selection;
        let mut files = connection.open().await?.support(selection).await?.into_inner();
        let (mut archive, mut written) = (tar::Builder::new(GzEncoder::new(draft, Compression::fast())), 0);
        while let Some(file) = files.message().await? {
            let mut header = tar::Header::new_gnu();
            header.set_size(file.content.len() as u64);
            header.set_mode(0o600);
            header.set_mtime(now_ms().unsigned_abs() / 1000);
            archive.append_data(&mut header, &file.path, file.content.as_bytes())?;
            written += 1;
        }
        archive.into_inner()?.finish()?.persist_noclobber(&path).map_err(|error| cannot_write(&error))?;
        say(&format!(
            "Wrote {} to {}. Known kinds of secret are hidden; read it before you pass it on.",
            count(written, "file"),
            path.display()
        ))?;
        Ok(Exit::Done)
    }
}
