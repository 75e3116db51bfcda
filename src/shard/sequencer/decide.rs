//! From a write to its effect: first the duplicates go, and then `judge` has the rest.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt64Array};
use arrow::compute::concat;
use bytesize::ByteSize;
use foldhash::HashSet;

use super::judge::{Rule, judge};
use super::known::Known;
use super::{marks, ranks, rounds};
use crate::error::{Error, Result};
use crate::format::dataset::Streams;
use crate::format::notes::Notes;
use crate::format::wal::Changes;
use crate::query::filter::Filter;
use crate::schema::Keys;
use crate::shard::write::{Action, Columns, Matched, Others, Outcome, Part, Plan, Rewrite};

const UPSERT: Rule<'static> = Rule { deletes: false, matched: &Matched::Update, insert_missing: true, ordered: true };
const DELETE: Rule<'static> = Rule { deletes: true, ..UPSERT };

#[derive(Default)]
pub(super) struct Decision {
    pub changes: Vec<Changes>,
    pub notes: Notes,
    pub outcome: Outcome,
}

/// Whether a write's effect does not depend on the stored rows.
pub(super) fn is_blind(plan: &Plan, streams: &Streams) -> bool {
    matches!(plan.action, Action::Upsert | Action::Delete) && plan.origin.round.is_none() && !needs_stored(streams)
}

fn needs_stored(streams: &Streams) -> bool {
    streams.sequence.is_some() || streams.feed.is_some()
}

pub(super) async fn blindly(known: &Known, part: Part, plan: &Plan) -> Result<Decision> {
    let mut decision = Decision::default();
    if let Some(given) = decision.drop_resent(known, plan, &part).await? {
        decision.log_as_given(known, &given, matches!(plan.action, Action::Delete), part.bytes);
        decision.count(known, plan, &given, |outcome| &mut outcome.applied)?;
    }
    Ok(decision)
}

pub(super) async fn by_lookup(known: &Known, part: Part, plan: &Plan) -> Result<Decision> {
    let mut decision = Decision::default();
    let Some(mut given) = decision.drop_resent(known, plan, &part).await? else { return Ok(decision) };
    let rule = match &plan.action {
        Action::Upsert => UPSERT,
        Action::Delete => DELETE,
        Action::Merge { matched, insert_missing, others } => {
            if let Some(others) = others {
                Box::pin(decision.delete_others(known, plan, &given, others)).await?;
            }
            Rule { matched, insert_missing: *insert_missing, ..UPSERT }
        }
        Action::Matching { filter, rewrite } => {
            Box::pin(decision.change_matching(known, plan, given, filter.as_deref(), rewrite.as_ref())).await?;
            return Ok(decision);
        }
    };
    if plan.origin.round.is_some() {
        let [new, duplicates] = Box::pin(rounds::sort(known, plan, &given, &mut decision.notes)).await?;
        decision.count(known, plan, &given.take(&duplicates)?, |outcome| &mut outcome.duplicates)?;
        given = given.take(&new)?;
    }
    let applied = match plan.action {
        Action::Upsert | Action::Delete if !needs_stored(&known.streams) => {
            decision.log_as_given(known, &given, rule.deletes, part.bytes);
            given.clone()
        }
        _ => judge(known, &given, rule, &mut decision).await?,
    };
    decision.count(known, plan, &applied, |outcome| &mut outcome.applied)?;
    decision.outcome.skipped = given.rows() - applied.rows();
    decision.outcome.rows += decision.outcome.skipped;
    Ok(decision)
}

impl Decision {
    /// The rows that their producer has not sent before, or `None` if the whole part is a duplicate.
    async fn drop_resent(&mut self, known: &Known, plan: &Plan, part: &Part) -> Result<Option<Columns>> {
        let done = marks::advance(known, plan, part, &mut self.notes).await?;
        let resent = done.unwrap_or(part.rows());
        if resent > 0 && !matches!(plan.action, Action::Matching { .. }) {
            self.count(known, plan, &part.columns.slice(0, resent), |outcome| &mut outcome.duplicates)?;
        }
        Ok(done.map(|done| part.columns.slice(done, part.rows() - done)))
    }

    /// Accounts for rows of the write that were not skipped.
    fn count(
        &mut self,
        known: &Known,
        plan: &Plan,
        rows: &Columns,
        count: fn(&mut Outcome) -> &mut usize,
    ) -> Result<()> {
        *count(&mut self.outcome) += rows.rows();
        self.outcome.rows += rows.rows();
        if plan.returns_keys && rows.rows() > 0 {
            self.outcome.keys.push(rows.copy_of_key(known.schema())?);
        }
        Ok(())
    }

    fn log_as_given(&mut self, known: &Known, given: &Columns, deletes: bool, bytes: usize) {
        let columns = known.schema().columns().iter().map(|&column| given.get(column).cloned());
        self.changes.push(Changes::sized(columns.collect(), deletes, bytes));
    }

    async fn change_matching(
        &mut self,
        known: &Known,
        plan: &Plan,
        mut keys: Columns,
        filter: Option<&Filter>,
        rewrite: Option<&Rewrite>,
    ) -> Result<()> {
        // An earlier shard that has done this write has left these keys as they should be.
        if let Some(ancestry) = &known.ancestry {
            keys = keys.take(&ancestry.undone(&plan.origin, &keys, false).await?.unwrap_or_default())?;
        }
        let schema = known.schema();
        let stored = known.locate(&Keys::encode(&keys.key(schema))?, keys.rows()).await?;
        let passing = stored.passing(filter).await?;
        match rewrite {
            _ if passing.is_empty() => {}
            Some(rewrite) => {
                let rows =
                    RecordBatch::try_new(schema.arrow().clone(), stored.read(&passing, schema.columns()).await?)?;
                let rows = Columns { ids: schema.columns().into(), arrays: rewrite(&rows)?.columns().to_vec() };
                judge(known, &rows, Rule { ordered: false, ..UPSERT }, self).await?;
            }
            None if needs_stored(&known.streams) => {
                self.outcome.deleted += judge(known, &keys.take(&passing)?, DELETE, self).await?.rows();
            }
            None => {
                let doomed = keys.take(&passing)?;
                self.log_as_given(known, &doomed, true, crate::format::wal::column_bytes(&doomed.arrays));
                self.outcome.deleted += passing.len();
            }
        }
        Ok(())
    }

    async fn delete_others(&mut self, known: &Known, plan: &Plan, given: &Columns, others: &Others) -> Result<()> {
        let (schema, limit) = (known.schema(), known.state.store.budget().write_bytes());
        let at_most = limit / known.state.set()?.tombstone_bytes() + given.rows();
        let check = |rows: usize| {
            let too_many = || {
                Error::TooLarge(format!(
                    "the filter matches over {at_most} rows, and this node's limit for one write is {}; delete them by filter",
                    ByteSize(limit as u64),
                ))
            };
            if rows > at_most { Err(too_many()) } else { Ok(()) }
        };
        let kept = Keys::encode(&given.key(schema))?;
        let chunks = known.candidates(&others.filter, check).await?;
        if chunks.is_empty() {
            return Ok(());
        }
        let column = |at: usize| concat(&Vec::from_iter(chunks.iter().map(|chunk| chunk.arrays[at].as_ref())));
        let arrays = (0..schema.key().len()).map(column).collect::<Result<Vec<ArrayRef>, _>>()?;
        let candidates = Keys::encode(&arrays)?;
        let mut seen = HashSet::from_iter(kept.iter());
        let rows = (0..candidates.len() as u32).filter(|&row| seen.insert(candidates.get(row as usize)));
        let mut keys = Columns { ids: schema.key().into(), arrays }.take(&Vec::from_iter(rows))?;
        if let Some((column, rank)) = known.streams.sequence.zip(others.sequence) {
            let ranks = UInt64Array::from_value(rank, keys.rows());
            keys.arrays.push(ranks::values(ranks, schema.field(column).data_type())?);
            keys.ids = Arc::from([schema.key(), &[column]].concat());
        }
        self.change_matching(known, plan, keys, Some(&others.filter), None).await
    }
}
