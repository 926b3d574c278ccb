//! A backup's format: lines of JSON. A header, then the rows, then a digest of all that came before.

use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use okdctl_proto::{VERSION, limits::MESSAGE_BYTES, now_ms, sha256_hex};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::database::FORMAT as STORE_FORMAT;

const FORMAT: i64 = 1;
const HEADER_BYTES: usize = 4096;
/// A record comes from one message, and is escaped twice.
const LINE_BYTES: usize = 8 * MESSAGE_BYTES;

/// All that a later version is sure to write.
#[derive(Serialize, Deserialize)]
struct Formats {
    okdctl_backup: i64,
    #[serde(default)]
    store_format: i64,
}

#[derive(Serialize, Deserialize)]
struct Header {
    #[serde(flatten)]
    formats: Formats,
    version: String,
    created_ms: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub table: String,
    pub values: Vec<Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Row(Row),
    End(String),
}

/// The SHA-256 of the digest so far and the next line.
fn extend(digest: &str, line: &[u8]) -> String {
    sha256_hex(&[digest.as_bytes(), line].concat())
}

/// Writes a temporary file of mode 0600, which takes the backup's name only when it is whole.
pub struct Writer {
    file: BufWriter<NamedTempFile>,
    path: PathBuf,
    digest: String,
}

impl Writer {
    pub fn create(path: &Path, store_format: i64) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if let Ok(existing) = path.symlink_metadata() {
            let is_replaceable = existing.is_file() && (existing.len() == 0 || Reader::open(&path).is_ok());
            ensure!(is_replaceable, "it exists, and is no backup that this controller reads");
        }
        let file = BufWriter::new(NamedTempFile::new_in(path.with_file_name(""))?);
        let mut writer = Self { file, path, digest: String::new() };
        let formats = Formats { okdctl_backup: FORMAT, store_format };
        writer.line(&Header { formats, version: VERSION.into(), created_ms: now_ms() })?;
        Ok(writer)
    }

    pub fn row(&mut self, row: Row) -> Result<()> {
        self.line(&Line::Row(row))
    }

    pub fn finish(mut self) -> Result<()> {
        self.line(&Line::End(self.digest.clone()))?;
        let file = self.file.into_inner().map_err(|failed| failed.into_error())?;
        file.as_file().sync_all()?;
        file.persist(&self.path).map_err(|failed| failed.error)?;
        Ok(File::open(self.path.with_file_name(""))?.sync_all()?)
    }

    fn line(&mut self, content: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(content)?;
        line.push(b'\n');
        self.digest = extend(&self.digest, &line);
        Ok(self.file.write_all(&line)?)
    }
}

/// No error quotes the file, which holds the CA's key.
pub struct Reader {
    file: BufReader<File>,
    digest: String,
    lines: u64,
    pub created_ms: i64,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let mut reader =
            Self { file: File::open(path).map(BufReader::new)?, digest: String::new(), lines: 0, created_ms: 0 };
        let line = reader.line(HEADER_BYTES)?;
        let Formats { okdctl_backup, store_format } =
            serde_json::from_slice(&line).ok().context("it is no okdctl backup")?;
        for (kind, found, known) in [("format", okdctl_backup, FORMAT), ("store format", store_format, STORE_FORMAT)] {
            ensure!(
                found <= known,
                "it has {kind} {found}, and this controller reads up to {known}: update the controller"
            );
        }
        reader.created_ms = serde_json::from_slice::<Header>(&line).ok().context("it is damaged in line 1")?.created_ms;
        Ok(reader)
    }

    /// `None` only at the end of a file that has proved whole.
    pub fn row(&mut self) -> Result<Option<Row>> {
        let (digest, line) = (self.digest.clone(), self.line(LINE_BYTES)?);
        ensure!(line.ends_with(b"\n"), "it is cut short, in line {}", self.lines);
        match serde_json::from_slice(&line) {
            Ok(Line::Row(row)) => Ok(Some(row)),
            Ok(Line::End(written)) if written != digest => bail!("it is damaged: its digest does not match"),
            Ok(Line::End(_)) if self.file.fill_buf()?.is_empty() => Ok(None),
            Ok(Line::End(_)) => bail!("it is damaged: there is more after its end"),
            Err(_) => bail!("it is damaged in line {}", self.lines),
        }
    }

    fn line(&mut self, limit: usize) -> Result<Vec<u8>> {
        let mut line = Vec::new();
        self.file.by_ref().take(limit as u64).read_until(b'\n', &mut line)?;
        self.digest = extend(&self.digest, &line);
        self.lines += 1;
        Ok(line)
    }
}
