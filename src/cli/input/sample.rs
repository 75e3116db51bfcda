//! The columns that some files suggest for a new table.

use anyhow::{Context, Result, bail};
use arrow::datatypes::Field;

use super::guess::Guess;
use super::text::Chunk;
use super::{Encoded, Input, Source, csv, find_name, json, typed};

/// How much text decides the types.
const SAMPLE_BYTES: usize = 16 << 20;

/// A column as a file suggests it.
pub struct Sampled {
    pub field: Field,
    /// For lists, their length if the file's first rows all have the same.
    pub width: Option<usize>,
}

/// What has been seen of text files.
#[derive(Default)]
pub struct Sample {
    pub columns: Vec<(String, Guess)>,
    /// How many of them earlier files had. Another file may spell their names in its own way.
    earlier: usize,
    bytes: usize,
}

impl Sample {
    pub fn read(
        &mut self,
        mut chunks: impl Iterator<Item = Result<Chunk>>,
        mut see: impl FnMut(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        while self.bytes < SAMPLE_BYTES {
            let Some(chunk) = chunks.next().transpose()? else { break };
            chunk.each(|record| see(self, record))?;
            self.bytes += chunk.bytes();
        }
        Ok(())
    }

    /// That of a column, which is added if it is new.
    pub fn position(&mut self, name: &str) -> usize {
        let alike = || find_name(&self.columns[..self.earlier].iter().map(|(name, _)| name).collect::<Vec<_>>(), name);
        let position = self.columns.iter().position(|(known, _)| known == name).or_else(alike);
        position.unwrap_or_else(|| {
            self.columns.push((name.to_owned(), Guess::Unknown));
            self.columns.len() - 1
        })
    }

    pub fn column(&mut self, name: &str) -> &mut Guess {
        let position = self.position(name);
        &mut self.columns[position].1
    }
}

/// A Parquet or Arrow file settles the columns by itself. Text is read until there has been enough.
///
/// The names in `key` and `indexed` help to find a CSV file's header, and their spelling is kept.
pub fn sample(sources: &[Source], key: &[String], indexed: &[String], encoded: Encoded) -> Result<Vec<Sampled>> {
    let mut sample = Sample::default();
    let mut columns = Vec::new();
    for source in sources {
        let mut key_in_file = key.to_vec();
        key_in_file.retain(|name| source.partitions.iter().all(|(partition, _)| partition != name));
        let read = Input::open(source, encoded).and_then(|input| match input {
            Input::Typed(batches) => typed::sample(batches).map(|typed| columns = typed),
            Input::Json(text) => json::sample(text, &mut sample, key),
            Input::Csv(text) => csv::sample(text, &mut sample, &key_in_file, indexed),
        });
        read.with_context(|| source.to_string())?;
        sample.earlier = sample.columns.len();
        if !columns.is_empty() || sample.bytes >= SAMPLE_BYTES {
            break;
        }
    }
    for (name, value) in sources.iter().flat_map(|source| &source.partitions) {
        sample.column(name).see_cell(value, b',');
    }

    let guessed = sample.columns;
    let names: Vec<_> = guessed.iter().map(|(name, _)| name.clone()).collect();
    let typed = columns.len();
    for (position, (name, guess)) in guessed.into_iter().enumerate() {
        let spelt = key.iter().chain(indexed).find(|spelt| find_name(&names, spelt) == Some(position)).unwrap_or(&name);
        if columns[..typed].iter().all(|column| column.field.name() != spelt) {
            columns.push(guess.column(spelt, key.contains(spelt)));
        }
    }
    match sources.first() {
        Some(source) if columns.is_empty() => bail!("{source}: it has no rows"),
        _ => Ok(columns),
    }
}
