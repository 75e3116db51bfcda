//! Writes a damaged generation again from its data file, from which all its other files follow.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use lance_core::datatypes::Schema;
use object_store::path::Path;

use super::Repair;
use super::salvage::Salvage;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, layout, physical_rows};
use crate::format::file::{FileReader, FragmentReader};
use crate::format::generation::{self, GenerationRows};
use crate::format::shard_manifest::ListedGeneration;
use crate::format::shard_paths::ShardPaths;
use crate::index::Bits;
use crate::maintenance::survey::missing;
use crate::runtime;
use crate::schema::{Keys, TOMBSTONE, TableSchema};

const EARLIER_ROWS: &str = ", so the rows that they replaced or deleted are back";

impl Repair<'_> {
    /// The generation to list in place of this one, with its number of rows. It is the same if it is sound.
    pub(super) async fn generation(
        &self,
        base: &Dataset,
        paths: &ShardPaths,
        listed: &ListedGeneration,
    ) -> Result<Option<(ListedGeneration, u64)>> {
        let root = paths.root.clone().join(listed.name.as_str());
        let (dataset, versions) = self.survey.versions(&root).await?;
        let mut damage: Vec<_> = versions.into_iter().map(|(_, error)| error).collect();
        let rows = dataset.as_ref().map(|dataset| dataset.fragments().iter().map(physical_rows).sum::<u32>());
        match &dataset {
            Some(dataset) => damage.extend(self.survey.files(dataset).await?.into_iter().map(|(_, error)| error)),
            None if damage.is_empty() => damage.push(missing(&root.clone().join(layout::VERSIONS))),
            None => {}
        }
        if let Some(rows) = rows.filter(|_| damage.is_empty()) {
            return Ok(Some((listed.clone(), rows.into())));
        }
        for error in &damage {
            self.set_aside(error).await?;
        }

        let (name, key_index) = (describe(paths, listed.number), layout::generation_key_index(&root));
        let file = match &self.store().list(&root.clone().join(layout::DATA)).await?[..] {
            [] => None,
            [only] => self.open_file(&only.location).await?,
            _ => return Err(foreign(&root)),
        };
        let Some(file) = file else {
            let Some(rows) = rows else {
                self.lost(format!("all rows of {name}{EARLIER_ROWS}"));
                return Ok(None);
            };
            let keys = self.keys_of(&Vec::from_iter(0..rows), &base.table_schema()?, None, &key_index).await?;
            return self.lost_rows(rows as usize, &name, &keys, EARLIER_ROWS).await.map(|()| None);
        };

        self.rewrite_generation(base, paths, listed.number, &root, &file).await
    }

    /// Makes generations that are gone again. A merge takes their data files into the base table as they are.
    pub(super) async fn merged_generations(
        &self,
        base: &Dataset,
        paths: &ShardPaths,
        numbers: &[u64],
        added: &[Path],
    ) -> Result<Vec<(ListedGeneration, u64)>> {
        let (mut generations, shard) = (Vec::new(), paths.id.simple().to_string());
        for path in added {
            if let Some(&number) = numbers.get(generations.len()).filter(|_| path.as_ref().contains(&shard))
                && let Some(file) = self.open_file(path).await?.filter(|file| file.schema().field(TOMBSTONE).is_some())
            {
                generations.extend(self.rewrite_generation(base, paths, number, &self.root, &file).await?);
            }
        }
        Ok(generations)
    }

    /// `file` is a data file of the dataset at `root`.
    async fn rewrite_generation(
        &self,
        base: &Dataset,
        paths: &ShardPaths,
        number: u64,
        root: &Path,
        file: &FileReader,
    ) -> Result<Option<(ListedGeneration, u64)>> {
        let (name, key_index) = (describe(paths, number), layout::generation_key_index(root));
        let (declared, schema) = schemas(base, root, file)?;
        let reader = FragmentReader::of_file(self.store(), root, file, &declared)?;
        let all = Vec::from_iter(0..file.rows() as u32);
        let columns: Vec<_> = declared.fields.iter().map(|field| field.id).collect();
        let (mut salvage, mut batches) = (Salvage::new(&reader, &all, &columns), Vec::new());
        while let Some(columns) = salvage.next().await? {
            batches.push(RecordBatch::try_from_iter(declared.fields.iter().map(|field| &field.name).zip(columns))?);
        }
        let keys = self.keys_of(&salvage.lost, &schema, Some(&reader), &key_index).await?;
        self.lost_rows(salvage.lost.len(), &name, &keys, EARLIER_ROWS).await?;
        if batches.is_empty() {
            return Ok(None);
        }
        let kept = all.len() - salvage.lost.len();
        let new = ListedGeneration { number, name: ShardPaths::generation_name(number, runtime::new_id()) };
        let (newest, live) = newest_and_live(&schema, &batches)?;
        // The merge builds the indexes that a generation lacks.
        let rows = GenerationRows { batches, newest: &newest, live: &live, indexes: &[] };
        generation::write(self.store(), &paths.root.clone().join(new.name.as_str()), &schema, file.version(), rows)
            .await?;
        self.mended(format!("wrote {kept} rows of {name} again"));
        Ok(Some((new, kept as u64)))
    }
}

fn describe(paths: &ShardPaths, number: u64) -> String {
    format!("generation {number} of shard {}", paths.id)
}

fn foreign(root: &Path) -> Error {
    Error::Invalid(format!("cannot repair {root}, which another program wrote"))
}

/// The schema that a generation's file was written with, and the same without `_tombstone`.
fn schemas(base: &Dataset, root: &Path, file: &FileReader) -> Result<(Schema, TableSchema)> {
    let mut declared = file.schema().as_ref().clone();
    // A file does not keep the fields of a blob column.
    for blob in declared.fields.iter_mut().filter(|field| field.is_blob()) {
        *blob = base.manifest().schema.field_by_id(blob.id).ok_or_else(|| foreign(root))?.clone();
    }
    let mut table = declared.clone();
    table.fields.pop_if(|last| last.name == TOMBSTONE).ok_or_else(|| foreign(root))?;
    Ok((declared, TableSchema::new(table, Vec::new())))
}

/// The last row of each key, and those of them that are not tombstones.
fn newest_and_live(schema: &TableSchema, batches: &[RecordBatch]) -> Result<(Bits, Bits)> {
    let key: Vec<_> = schema.key().iter().map(|&column| schema.position(column)).collect();
    let mut newest = Bits::full(batches.iter().map(|batch| batch.num_rows() as u32).sum());
    let (mut last, mut tombstones, mut first) = (HashMap::new(), Bits::default(), 0);
    for batch in batches {
        batch[TOMBSTONE].as_boolean().values().set_indices_u32().for_each(|row| tombstones.insert(first + row));
        if !key.is_empty() {
            for (row, key) in (first..).zip(Keys::encode(batch.project(&key)?.columns())?.iter()) {
                last.insert(key.to_vec(), row).into_iter().for_each(|earlier| newest.remove(earlier));
            }
        }
        first += batch.num_rows() as u32;
    }
    let live = newest.iter().filter(|&row| !tombstones.contains(row)).collect();
    Ok((newest, live))
}
