//! Pennon's text index beside tantivy's, in one process and on one thread.
//!
//! `cargo bench --bench text -- PASSAGES.arrow [WRITES]`, with the passages that `benches/run` builds.
//! Both index the standard stream's text and make every batch searchable before they take the next.

use std::fs::File;
use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::ipc::reader::FileReader;
use pennon::budget::Budget;
use pennon::format::file::FileVersion;
use pennon::format::generation;
use pennon::index::RowSet;
use pennon::query::Trace;
use pennon::query::text::{Gathered, TextQuery};
use pennon::schema::{IndexKind, TOMBSTONE, TableSchema, TextOptions};
use pennon::segment::memtable::Memtable;
use pennon::segment::{Masked, Segment, StoredSegment, View};
use pennon::store::Store;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tantivy::collector::TopDocs;
use tantivy::query::QueryParser;
use tantivy::schema::{INDEXED, IndexRecordOption, TextFieldIndexing};
use tantivy::tokenizer::{Language, LowerCaser, SimpleTokenizer, Stemmer, StopWordFilter, TextAnalyzer};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH_ROWS: usize = 1000;
const QUERIES: usize = 1000;
/// Tantivy commits so slowly that this many show its rate.
const SINGLE_ROWS: usize = 200;
const KINDS: [&str; 3] = ["any word", "all words", "phrase"];

struct Workload<'a> {
    /// A key and its text. A fifth of them rewrite an earlier key.
    writes: Vec<(u64, &'a str)>,
    /// Three words from the middle of a passage that is never written.
    queries: Vec<String>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let path = arguments.next().context("usage: cargo bench --bench text -- PASSAGES.arrow [WRITES]")?;
    let count = arguments.next().map_or(Ok(200_000), |count| count.parse())?;
    let batches = FileReader::try_new(File::open(path)?, None)?.collect::<Result<Vec<_>, _>>()?;
    let passages: Vec<_> = batches.iter().flat_map(|batch| batch["text"].as_string::<i32>()).flatten().collect();
    let (written, unseen) = passages.split_at(passages.len() - QUERIES);

    let mut random = StdRng::seed_from_u64(2);
    let mut writes: Vec<(u64, &str)> = Vec::new();
    for (at, text) in written.iter().cycle().take(count).enumerate() {
        let rewrites = at > 0 && random.random_ratio(1, 5);
        writes.push((if rewrites { writes[random.random_range(0..at)].0 } else { at as u64 }, text));
    }
    let query = |text: &&str| {
        let words: Vec<_> = text.split(' ').filter(|word| word.chars().all(char::is_alphabetic)).collect();
        words.iter().skip(words.len() / 2).take(3).copied().collect::<Vec<_>>().join(" ").to_lowercase()
    };
    let workload = Workload { writes, queries: unseen.iter().map(query).collect() };
    pennon(&workload).await?;
    tantivy(&workload)
}

async fn pennon(workload: &Workload<'_>) -> Result<()> {
    let columns =
        Schema::new(vec![Field::new("id", DataType::UInt64, false), Field::new("text", DataType::Utf8, true)]);
    let index = ("text".into(), IndexKind::Text(TextOptions::default()));
    let schema = Arc::new(TableSchema::define(&columns, &["id".into()], &[index])?);
    let folder = tempfile::tempdir()?;
    let store = Store::open(&folder.path().to_string_lossy(), Budget::new(1 << 30))?;
    let batch = |writes: &[(u64, &str)]| {
        RecordBatch::try_from_iter([
            ("id", Arc::new(UInt64Array::from_iter_values(writes.iter().map(|write| write.0))) as ArrayRef),
            ("text", Arc::new(StringArray::from_iter_values(writes.iter().map(|write| write.1)))),
            (TOMBSTONE, Arc::new(BooleanArray::from(vec![false; writes.len()]))),
        ])
    };
    let fill = |writes: &[(u64, &str)], batch_rows: usize| {
        let batches = writes.chunks(batch_rows).map(batch).collect::<Result<Vec<_>, _>>()?;
        let mut memtable = Memtable::new("memtable".into(), schema.clone(), store.budget())?;
        let start = Instant::now();
        for batch in batches {
            memtable.append(vec![batch], 0)?;
            black_box(memtable.snapshot());
        }
        report_rate(&format!("pennon: index in batches of {batch_rows}"), writes.len(), start);
        anyhow::Ok(memtable)
    };
    fill(&workload.writes[..workload.writes.len() / 10], 1)?;
    let memtable = fill(&workload.writes, BATCH_ROWS)?;
    println!("pennon: keys and index take {} MB", memtable.bytes() / 1_000_000);

    let (snapshot, start) = (memtable.snapshot(), Instant::now());
    let (dataset, _) =
        generation::write(&store, &"rows".into(), &schema, FileVersion::V2_2, snapshot.as_generation()).await?;
    report_rate("pennon: flush rows, keys and index", workload.writes.len(), start);
    let stored = StoredSegment::open("generation".into(), Arc::new(dataset), schema.clone()).await?;

    for segment in [Arc::new(snapshot) as Arc<dyn Segment>, Arc::new(stored)] {
        // The first pass over a generation reads its index.
        for (kind, after_write) in
            [(KINDS[0], false), (KINDS[0], false), (KINDS[0], true), (KINDS[1], false), (KINDS[2], false)]
        {
            let mut times = Vec::new();
            for words in &workload.queries {
                let mut live = segment.rows().clone();
                if after_write {
                    live = live.union(&live);
                }
                let allowed: [RowSet; 1] = [live.clone()];
                let view = View { schema: schema.clone(), segments: vec![Masked { segment: segment.clone(), live }] };
                let query = TextQuery { query: typed(kind, words), columns: Vec::new(), all_words: kind == KINDS[1] };
                let start = Instant::now();
                let trace = Trace::default();
                black_box(Gathered::of(&view, &query, &trace).await?.best(&allowed, 10).await?);
                times.push(start.elapsed().as_secs_f64());
            }
            report_times(
                &format!("pennon: {kind} in a {}{}", segment.name(), if after_write { ", new mask" } else { "" }),
                times,
            );
        }
    }
    Ok(())
}

fn tantivy(workload: &Workload) -> Result<()> {
    let mut schema = tantivy::schema::Schema::builder();
    let indexing = TextFieldIndexing::default().set_index_option(IndexRecordOption::WithFreqsAndPositions);
    let options = tantivy::schema::TextOptions::default().set_indexing_options(indexing.set_tokenizer("english"));
    let (id, text) = (schema.add_u64_field("id", INDEXED), schema.add_text_field("text", options));
    let schema = schema.build();
    let fill = |writes: &[(u64, &str)], batch_rows: usize| {
        let index = tantivy::Index::create_in_ram(schema.clone());
        let stop_words = StopWordFilter::new(Language::English).context("tantivy has English stop words")?;
        let english = TextAnalyzer::builder(SimpleTokenizer::default()).filter(LowerCaser).filter(stop_words);
        index.tokenizers().register("english", english.filter(Stemmer::default()).build());
        let (mut writer, start) = (index.writer_with_num_threads(1, 64 << 20)?, Instant::now());
        for batch in writes.chunks(batch_rows) {
            for &(key, words) in batch {
                writer.delete_term(tantivy::Term::from_field_u64(id, key));
                writer.add_document(tantivy::doc!(id => key, text => words))?;
            }
            writer.commit()?;
        }
        report_rate(&format!("tantivy: index in batches of {batch_rows}"), writes.len(), start);
        writer.wait_merging_threads()?;
        anyhow::Ok(index)
    };
    fill(&workload.writes[..SINGLE_ROWS.min(workload.writes.len())], 1)?;
    let index = fill(&workload.writes, BATCH_ROWS)?;
    let searcher = index.reader()?.searcher();
    for kind in KINDS {
        let mut parser = QueryParser::for_index(&index, vec![text]);
        if kind == KINDS[1] {
            parser.set_conjunction_by_default();
        }
        let mut times = Vec::new();
        for words in &workload.queries {
            let (query, start) = (typed(kind, words), Instant::now());
            black_box(
                searcher.search(&parser.parse_query_lenient(&query).0, &TopDocs::with_limit(10).order_by_score())?,
            );
            times.push(start.elapsed().as_secs_f64());
        }
        report_times(&format!("tantivy: {kind}"), times);
    }
    Ok(())
}

fn typed(kind: &str, words: &str) -> String {
    if kind == KINDS[2] { format!("\"{words}\"") } else { words.into() }
}

fn report_rate(what: &str, rows: usize, start: Instant) {
    println!("{what:48} {:>9.0} rows/s", rows as f64 / start.elapsed().as_secs_f64());
}

fn report_times(what: &str, mut seconds: Vec<f64>) {
    seconds.sort_by(f64::total_cmp);
    let [p50, p99] = [50, 99].map(|percent| 1e6 * seconds[seconds.len() * percent / 100]);
    println!("{what:48} p50 {p50:>7.1} µs, p99 {p99:>7.1} µs");
}
