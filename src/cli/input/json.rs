//! JSON Lines: an object on each line.

use anyhow::{Context, Result, bail, ensure};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, SchemaRef};

use super::column::Column;
use super::guess::Guess;
use super::lines::{Chunk, Lines, first_chunks};
use super::literal::Literal;
use super::{Pieces, Sampled, Spelling};

fn chunks(lines: Lines) -> impl Iterator<Item = Result<Chunk>> {
    lines.chunks(|lines, text| Ok(lines.next()?.inspect(|line| text.push_str(line)).is_some()))
}

fn object(record: &str) -> Result<Literal<'_>> {
    let record = record.trim();
    ensure!(
        !record.starts_with('[') && record != "{",
        "this is not JSON Lines, which has one whole object on each line; `jq -c` converts other JSON"
    );
    ensure!(record.starts_with('{'), "expected a JSON object, found {}", super::quoted(record));
    Ok(Literal::new(record))
}

pub fn pieces(lines: Lines, schema: SchemaRef, spelling: Spelling) -> Pieces {
    let row = Field::new("", DataType::Struct(schema.fields().clone()), false);
    let parse = move |records: &mut dyn Iterator<Item = &str>| {
        let mut rows = Column::new(&row);
        for record in records {
            let mut literal = object(record)?;
            rows.push_literal(&mut literal, spelling)?;
            literal.end()?;
        }
        Ok(RecordBatch::from(rows.finish()?.as_struct()))
    };
    Box::new(chunks(lines).map(move |chunk| Ok(chunk?.into_piece(parse.clone()))))
}

pub fn sample(lines: Lines, key: &[String]) -> Result<Vec<Sampled>> {
    let mut row = Guess::Unknown;
    for chunk in first_chunks(chunks(lines)) {
        for (record, line) in chunk?.records() {
            object(record)
                .and_then(|mut literal| row.see_literal(&mut literal))
                .with_context(|| format!("line {line}"))?;
        }
    }
    let Guess::Struct(columns) = row else { bail!("it has no rows") };
    Ok(columns.into_iter().map(|(name, guess)| guess.column(&name, key.contains(&name))).collect())
}
