//! The files that a command's arguments stand for.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cli::output::note;

/// The files of a folder that are read. One that is named by itself may have any name.
const EXTENSIONS: [&str; 11] =
    ["parquet", "pq", "arrow", "arrows", "feather", "ipc", "jsonl", "ndjson", "json", "csv", "tsv"];

#[derive(Clone, Default)]
pub struct Source {
    /// `-` is standard input.
    pub path: PathBuf,
    /// Unknown for a pipe.
    pub bytes: Option<u64>,
    /// The columns that Spark, DuckDB and pandas leave out of a file, and put in its folders' names as `name=value`.
    pub partitions: Vec<(String, String)>,
}

impl Source {
    /// Every file that `paths` name or hold. So a mistyped name is found before anything is written.
    pub fn find(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut found = Vec::new();
        for path in paths {
            let before = found.len();
            Self { path: path.clone(), ..Self::default() }.add_to(&mut found, true)?;
            ensure!(found.len() > before, "{} holds no file that ends in .{}", path.display(), EXTENSIONS.join(", ."));
        }
        Ok(found)
    }

    fn add_to(self, found: &mut Vec<Self>, is_named: bool) -> Result<()> {
        if self.is_stdin() {
            found.push(self);
            return Ok(());
        }
        let metadata = fs::metadata(&self.path).with_context(|| self.to_string())?;
        if !metadata.is_dir() {
            if is_named || self.has_extension(&EXTENSIONS) {
                found.push(Self { bytes: metadata.is_file().then_some(metadata.len()), ..self });
            } else {
                note(format!("skipping {self}, which is not named as Parquet, Arrow, JSON or CSV"));
            }
            return Ok(());
        }
        let names = fs::read_dir(&self.path).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.with_context(|| self.to_string())?;
        // Hidden files, Spark's `_SUCCESS` and `_temporary`, and a spreadsheet's lock files.
        names.retain(|name| !name.to_string_lossy().starts_with(['.', '_', '~']));
        names.sort_by_cached_key(|name| (counting_order(&name.to_string_lossy()), name.clone()));
        for name in names {
            let (path, mut partitions) = (self.path.join(&name), self.partitions.clone());
            partitions.extend(partition(&name.to_string_lossy()).filter(|_| path.is_dir()));
            Self { path, bytes: None, partitions }.add_to(found, false)?;
        }
        Ok(())
    }

    pub fn open(&self) -> io::Result<File> {
        if self.is_stdin() { Ok(io::stdin().as_fd().try_clone_to_owned()?.into()) } else { File::open(&self.path) }
    }

    pub fn has_extension(&self, extensions: &[&str]) -> bool {
        self.path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
    }

    fn is_stdin(&self) -> bool {
        self.path == Path::new("-")
    }
}

impl Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_stdin() { f.write_str("standard input") } else { self.path.display().fmt(f) }
    }
}

/// Sorts `part-2` before `part-10`. The order matters, since the later row of a key wins.
fn counting_order(name: &str) -> Vec<(Option<u128>, String)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).map(String::from_utf8_lossy);
    runs.map(|run| (run.parse().ok(), run.into_owned())).collect()
}

/// A null is given as an empty value.
fn partition(folder: &str) -> Option<(String, String)> {
    // These are percent-encoded, but a plus is not a space, as it is in a form.
    let encoded = folder.contains('=').then(|| folder.replace('+', "%2B").replace('&', "%26"))?;
    let (name, value) = url::form_urlencoded::parse(encoded.as_bytes()).next()?;
    Some((name.into(), if value == "__HIVE_DEFAULT_PARTITION__" { String::new() } else { value.into() }))
}
