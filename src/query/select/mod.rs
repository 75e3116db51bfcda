//! A read as Lance's scanner takes it: a scan or a search, and then steps over the rows that it gives.

mod steps;

use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema};
use futures::{StreamExt, TryStreamExt, stream};

use self::steps::{Output, ROW_ID};
use super::filter::Filter;
use super::search::MAX_DEPTH;
use super::text::TextQuery;
use super::vector::VectorQuery;
use super::{Formula, Rows, Search, Trace, Whole, count, scan, search};
use crate::budget::Budget;
use crate::error::Result;
use crate::schema::FieldId;

#[derive(Clone)]
pub struct Select {
    /// With several, each is searched for in turn, and the reply's first column is `query_index`.
    pub vectors: Vec<VectorQuery>,
    pub text: Option<TextQuery>,
    pub filter: Option<String>,
    /// Whether a search's filter only thins out the best rows, and so may leave fewer than `limit`.
    pub filters_after_ranking: bool,
    /// Each column of the reply by name, with the column or the SQL that gives it. Default: the table's.
    pub outputs: Option<Vec<(String, String)>>,
    /// A scan is sorted as a whole, and a search's best rows among themselves.
    pub order: Vec<(String, SortOptions)>,
    pub with_row_id: bool,
    pub offset: usize,
    pub limit: usize,
}

impl Select {
    pub async fn run(mut self, view: Whole, budget: &Budget, trace: Arc<Trace>) -> Result<Rows> {
        let (is_numbered, mut vectors) = (self.vectors.len() > 1, std::mem::take(&mut self.vectors).into_iter());
        if !is_numbered {
            return self.one(vectors.next(), view, budget, trace).await;
        }
        let Rows { schema, batches } =
            self.clone().one(vectors.next(), view.clone(), budget, trace.clone()).await?.numbered(0);
        let budget = budget.clone();
        let others = stream::iter((1..).zip(vectors)).then(move |(number, vector)| {
            let (select, view, budget, trace) = (self.clone(), view.clone(), budget.clone(), trace.clone());
            async move { select.one(Some(vector), view, &budget, trace).await.map(|rows| rows.numbered(number).batches) }
        });
        Ok(Rows { schema, batches: batches.chain(others.try_flatten()).boxed() })
    }

    async fn one(self, vector: Option<VectorQuery>, view: Whole, budget: &Budget, trace: Arc<Trace>) -> Result<Rows> {
        let schema = view.view.schema.clone();
        let ranking = match (&vector, &self.text) {
            (Some(_), Some(_)) => Some("_relevance_score"),
            (Some(_), None) => Some("_distance"),
            (None, text) => text.as_ref().map(|_| "_score"),
        };
        let with_row_id = self.with_row_id || self.outputs.iter().flatten().any(|(_, source)| source == ROW_ID);
        let mut added = Vec::from_iter(ranking.map(|name| Field::new(name, DataType::Float32, true)));
        added.extend(with_row_id.then(|| Field::new(ROW_ID, DataType::UInt64, true)));
        let fields = schema.arrow().fields().iter().cloned().chain(added.iter().cloned().map(Arc::new));
        let known = Schema::new(Vec::from_iter(fields));

        let outputs = outputs(self.outputs, &known, &added)?;
        let (before, after) = match &self.filter {
            Some(sql) if self.filters_after_ranking && ranking.is_some() => {
                (None, Some(Formula::condition(&known, sql)?))
            }
            sql => (sql.as_ref().map(|sql| Filter::parse(&schema, sql, None)).transpose()?, None),
        };
        // A row with no key is known by all that it holds.
        let identity = if schema.key().is_empty() { schema.columns() } else { schema.key() };
        let identity =
            Vec::from_iter(identity.iter().filter(|_| with_row_id).map(|&id| schema.field(id).name().clone()));
        let needed = outputs.iter().flat_map(Output::columns).chain(after.iter().flat_map(Formula::columns));
        let mut columns = Vec::<FieldId>::new();
        for name in needed.chain(&identity).chain(self.order.iter().map(|(name, _)| name)) {
            if added.iter().all(|field| field.name() != name) && !columns.contains(&schema.column(name)?) {
                columns.push(schema.column(name)?);
            }
        }

        // Clients ask for the greatest number that they know when they mean all.
        let depth = self.offset.saturating_add(self.limit);
        let is_worth_counting = view.others.is_empty() || ranking.is_some() && depth > MAX_DEPTH;
        let live = if is_worth_counting { count(view.clone(), None, Arc::default()).await? } else { usize::MAX };
        let depth = depth.min(live);
        // A search skips rows by itself, without fetching them, unless later steps choose which.
        let skipped =
            if ranking.is_some() && after.is_none() && self.order.is_empty() { self.offset.min(depth) } else { 0 };
        let mut rows = if ranking.is_some() {
            let (limit, text) = (depth - skipped, self.text);
            search(view, Search { vector, text, filter: before, columns, limit, offset: skipped }, trace).await?
        } else {
            scan(view, before, columns, (self.order.is_empty() && depth < live).then_some(depth), trace).await?
        };
        if with_row_id {
            rows = rows.with_row_ids(&identity)?;
        }
        if let Some(condition) = after {
            rows = rows.passing(condition);
        }
        if !self.order.is_empty() {
            rows = rows.sorted(&self.order, depth, budget).await?;
        }
        rows.skip(self.offset - skipped).select(outputs)
    }
}

/// As in Lance, the columns that a read adds are in its reply whether or not they are named.
fn outputs(asked: Option<Vec<(String, String)>>, known: &Schema, added: &[Field]) -> Result<Vec<Output>> {
    let plain = |field: &Field| Output::Column { name: field.name().clone(), source: field.name().clone() };
    let Some(asked) = asked else { return Ok(known.fields().iter().map(|field| plain(field)).collect()) };
    let unnamed =
        Vec::from_iter(added.iter().filter(|field| asked.iter().all(|(name, _)| name != field.name())).map(plain));
    let output = |(name, source): (String, String)| match known.index_of(&source) {
        Ok(_) => Ok(Output::Column { name, source }),
        Err(_) => Formula::parse(known, &source).map(|formula| Output::Computed { name, formula }),
    };
    asked.into_iter().map(output).chain(unnamed.into_iter().map(Ok)).collect()
}
