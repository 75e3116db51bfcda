//! Pennon's vector graph beside that of `hnsw_rs`, in one process and on one thread.
//!
//! `cargo bench --bench graph -- PASSAGES.arrow [ROWS]`, with the passages that `benches/run` builds.
//! Both link with the same `M` and `ef_construction`, and both end a search with exact distances.

use std::fs::File;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use arrow::array::{Array, AsArray};
use arrow::compute::concat;
use arrow::datatypes::Float32Type;
use arrow::ipc::reader::FileReader;
use hnsw_rs::prelude::{DistL2, Hnsw};
use pennon::index::Bits;
use pennon::index::vector::{EDGES_CHOSEN, Effort, LINK_WIDTH, LiveVectors, Query, Shortlist};
use pennon::schema::Metric;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const K: usize = 10;
const QUERIES: usize = 200;
const EFS: [usize; 4] = [32, 64, 128, 256];

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let path = arguments.next().context("usage: cargo bench --bench graph -- PASSAGES.arrow [ROWS]")?;
    let rows: usize = arguments.next().map_or(Ok(160_000), |rows| rows.parse())?;
    let batches = FileReader::try_new(File::open(path)?, None)?.collect::<Result<Vec<_>, _>>()?;
    let columns: Vec<&dyn Array> =
        batches.iter().filter_map(|batch| Some(&**batch.column_by_name("vector")?)).collect();
    let column = concat(&columns)?;
    ensure!(rows >= K && rows + QUERIES <= column.len(), "ROWS must be from {K} to {}", column.len() - QUERIES);

    // The vectors have unit length, so L2 ranks them as cosine does.
    let lists = column.as_fixed_size_list();
    let all: Vec<&[f32]> =
        lists.values().as_primitive::<Float32Type>().values().chunks(lists.value_length() as usize).collect();
    let (vectors, queries) = (&all[..rows], &all[all.len() - QUERIES..]);
    let exact = |values: &[f32]| Query::new(Metric::L2, values).expect("the vectors are finite");
    let truths: Vec<_> = queries.iter().map(|query| nearest(&exact(query), vectors, 0..rows)).collect();
    let report = |setting: &str, search: &dyn Fn(&[f32]) -> Vec<usize>| {
        let (mut hits, mut times) = (0, Vec::new());
        for (query, truth) in queries.iter().zip(&truths) {
            let start = Instant::now();
            let found = search(query);
            times.push(start.elapsed());
            hits += truth.iter().filter(|row| found.contains(row)).count();
        }
        times.sort();
        let recall = hits as f64 / (K * QUERIES) as f64;
        println!("  {setting:<8} recall@{K} {recall:.3}, p50 {} µs", times[QUERIES / 2].as_micros());
    };

    let (start, live) = (Instant::now(), Bits::full(rows as u32));
    let mut index = LiveVectors::new(Metric::L2, column.data_type())?;
    index.append(&column.slice(0, rows));
    let ours = index.snapshot();
    ours.link(&live, rows);
    println!("pennon links {:.0} rows/s", rows as f64 / start.elapsed().as_secs_f64());
    for ef in EFS.map(Some).into_iter().chain([None]) {
        report(&ef.map_or("default".into(), |ef| format!("ef {ef}")), &|values| {
            let query = exact(values);
            let mut shortlist = Shortlist::new(&query, Effort::new(K, ef));
            ours.search(&live, &mut shortlist);
            let candidates = shortlist.into_candidates().into_iter().take(2 * K);
            nearest(&query, vectors, candidates.map(|candidate| candidate.row.offset() as usize))
        });
    }

    let start = Instant::now();
    let theirs = Hnsw::new(EDGES_CHOSEN, rows, 16, LINK_WIDTH, DistL2);
    vectors.iter().enumerate().for_each(|(row, vector)| theirs.insert_slice((vector, row)));
    println!("hnsw_rs links {:.0} rows/s", rows as f64 / start.elapsed().as_secs_f64());
    for ef in EFS {
        report(&format!("ef {ef}"), &|query| theirs.search(query, K, ef).iter().map(|found| found.d_id).collect());
    }
    Ok(())
}

fn nearest(query: &Query, vectors: &[&[f32]], rows: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut scored: Vec<_> = rows.filter_map(|row| Some((query.score(vectors[row])?, row))).collect();
    scored.select_nth_unstable_by(K - 1, |a, b| a.0.total_cmp(&b.0));
    scored[..K].iter().map(|&(_, row)| row).collect()
}
