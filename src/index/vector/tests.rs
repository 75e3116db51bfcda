use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::DataType;
use hnsw_rs::prelude::{DistL2, Hnsw};

use super::testing::*;
use super::*;
use crate::index::{Bits, RowId, RowSet};
use crate::schema::Metric;

fn appended(metric: Metric, vectors: &[Vec<f32>]) -> LiveVectors {
    let column = column(vectors);
    let mut index = LiveVectors::new(metric, column.data_type()).unwrap();
    index.append(&column);
    index
}

fn link_on(threads: usize, snapshot: &VectorSnapshot, live: &Bits) {
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| while snapshot.link(live, 7) > 0 {});
        }
    });
    assert_eq!(snapshot.unlinked(), 0);
}

fn search(snapshot: &VectorSnapshot, allowed: &Bits, query: &[f32], ef: usize) -> (Vec<u32>, Method) {
    let query = Query::new(snapshot.metric(), query).unwrap();
    let mut shortlist = Shortlist::new(&query, Effort::new(1, Some(ef)));
    let method = snapshot.search(allowed, &mut shortlist);
    (listed(shortlist).into_iter().map(RowId::offset).collect(), method)
}

fn reachable(packed: &Packed, from: u32) -> usize {
    let (edges, _) = packed.graph().unwrap();
    let (mut seen, mut open) = (HashSet::from([from]), vec![from]);
    while let Some(node) = open.pop() {
        open.extend(edges.of(0, node).filter(|&next| seen.insert(next)));
    }
    seen.len()
}

#[test]
fn three_vectors_all_come_back() {
    for seed in 0..200 {
        let vectors = random_vectors(seed, 3, 4);
        let (snapshot, all) = (appended(METRICS[seed as usize % 3], &vectors).snapshot(), Bits::full(3));
        snapshot.link(&all, 3);
        assert_eq!(search(&snapshot, &all, &vectors[0], 64).0.len(), 3, "seed {seed}");
        assert_eq!(reachable(&snapshot.pack(&all), 2), 3, "seed {seed}");
    }
}

#[test]
fn every_row_is_reachable_from_any_other_among_copies_too() {
    for (metric, threads) in [(Metric::L2, 1), (Metric::Cosine, 4), (Metric::Dot, 4)] {
        let mut vectors = random_vectors(1, 3000, 8);
        for at in (0..3000).filter(|at| at % 3 > 0) {
            vectors[at] = vectors[at % 2 * 3].clone();
        }
        let (snapshot, all) = (appended(metric, &vectors).snapshot(), Bits::full(3000));
        link_on(threads, &snapshot, &all);
        let packed = snapshot.pack(&all);
        for from in (0..3000).step_by(499) {
            assert_eq!(reachable(&packed, from), 3000, "{metric} from {from}");
        }
    }
}

#[test]
fn copies_at_the_middle_of_the_data_hide_no_other_row() {
    let mut vectors = random_vectors(2, 3000, 16);
    vectors.iter_mut().step_by(2).for_each(|vector| vector.fill(0.0));
    let (snapshot, all) = (appended(Metric::L2, &vectors).snapshot(), Bits::full(3000));
    link_on(2, &snapshot, &all);
    let rows = (1..3000).step_by(30);
    let found = rows.filter(|&row| search(&snapshot, &all, &vectors[row], 24).0[0] == row as u32).count();
    assert!(found >= 97, "{found} of 100 rows were found from their own vectors");
}

#[test]
fn the_graph_finds_as_much_as_hnsw_rs() {
    let (vectors, queries) = (random_vectors(3, 2500, 16), random_vectors(4, 50, 16));
    let oracle = Hnsw::new(EDGES_CHOSEN, vectors.len(), 16, LINK_WIDTH, DistL2);
    vectors.iter().enumerate().for_each(|(row, vector)| oracle.insert_slice((vector, row)));
    let (snapshot, all) = (appended(Metric::L2, &vectors).snapshot(), Bits::full(2500));
    link_on(2, &snapshot, &all);

    let (mut ours, mut theirs) = (0, 0);
    for query in &queries {
        let truth = exhaustive(Metric::L2, &vectors, query, 10, |_| true);
        let (found, method) = search(&snapshot, &all, query, 40);
        assert_eq!(method, Method::Graph);
        ours += truth.iter().filter(|row| found.contains(row)).count();
        theirs += oracle.search(query, 10, 40).iter().filter(|found| truth.contains(&(found.d_id as u32))).count();
    }
    assert!(ours >= 480 && ours + 10 >= theirs, "of 500 neighbours we found {ours}, and hnsw_rs {theirs}");
}

#[test]
fn long_vectors_do_not_take_all_the_edges_under_the_dot_product() {
    let mut vectors = random_vectors(10, 2000, 16);
    for (vector, length) in vectors.iter_mut().zip(random_vectors(11, 2000, 1)) {
        vector.iter_mut().for_each(|value| *value *= (2.0 * length[0]).exp());
    }
    let (snapshot, all) = (appended(Metric::Dot, &vectors).snapshot(), Bits::full(2000));
    let packed = snapshot.pack(&all);
    let edges: usize = (0..2000).map(|node| packed.graph().unwrap().0.of(0, node).count()).sum();
    assert!(edges > 2000 * 5, "{edges}");

    let mut hits = 0;
    for query in random_vectors(12, 30, 16) {
        let (found, _) = search(&snapshot, &all, &query, 24);
        hits +=
            exhaustive(Metric::Dot, &vectors, &query, 10, |_| true).iter().filter(|row| found.contains(row)).count();
    }
    assert!(hits >= 291, "{hits} of 300");
}

#[test]
fn a_row_skipped_as_dead_is_still_found_from_an_older_snapshot() {
    let vectors = random_vectors(5, 2000, 4);
    let mut index = appended(Metric::L2, &vectors[..1500]);
    let older = index.snapshot();
    index.append(&column(&vectors[1500..]));
    let live: Bits = (0..2000).filter(|row| row % 10 > 0).collect();
    link_on(2, &index.snapshot(), &live);

    for row in (0..1500).step_by(50) {
        let (found, method) = search(&older, &Bits::full(1500), &vectors[row], 12);
        assert_eq!((found[0], method), (row as u32, Method::Graph));
        assert!(found.iter().all(|&row| row < 1500));
        assert!(search(&index.snapshot(), &live, &vectors[row], 12).0.iter().all(|&row| live.contains(row)));
    }
    assert_eq!(index.snapshot().pack(&live).codes.count(), 1800);
    assert_eq!(reachable(&older.pack(&Bits::full(1500)), 0), 1500);
}

#[test]
fn a_search_during_writes_finds_each_row_once() {
    let vectors = random_vectors(6, 2000, 4);
    let mut index = appended(Metric::L2, &vectors[..1]);
    std::thread::scope(|scope| {
        for rows in (1..2000).step_by(100) {
            index.append(&column(&vectors[rows..2000.min(rows + 100)]));
            let (snapshot, linker) = (index.snapshot(), index.snapshot());
            let all = Bits::full(snapshot.rows() as u32);
            scope.spawn(move || while linker.link(&Bits::full(2000), 5) > 0 {});
            for row in (0..snapshot.rows()).rev().step_by(97) {
                let (found, _) = search(&snapshot, &all, &vectors[row], 16);
                assert_eq!(found[0], row as u32);
                assert_eq!(found.iter().collect::<HashSet<_>>().len(), 16);
            }
        }
    });
}

#[test]
fn a_graph_packed_while_rows_arrive_holds_just_its_own() {
    let vectors = random_vectors(7, 600, 8);
    let mut index = appended(Metric::L2, &vectors[..500]);
    let frozen = index.snapshot();
    link_on(1, &frozen, &Bits::full(500));
    index.append(&column(&vectors[500..]));
    let packed = std::thread::scope(|scope| {
        scope.spawn(|| link_on(2, &index.snapshot(), &Bits::full(600)));
        frozen.pack(&Bits::full(500))
    });
    for packed in [packed, frozen.pack(&Bits::full(500))] {
        assert!(packed.codes.headers().iter().map(|header| header.row).eq(0..500));
        assert_eq!(reachable(&packed, packed.graph().unwrap().1), 500);
    }
}

#[test]
fn no_exact_score_is_under_its_floor() {
    for (metric, (scale, shift)) in METRICS.into_iter().flat_map(|metric| {
        [(1.0, 0.0), (1e-25, 0.0), (3e37, 0.0), (0.01, 1000.0), (127.0, 128.0)].map(|range| (metric, range))
    }) {
        for dimensions in [1, 2, 100] {
            let mut vectors = random_vectors(8, 101, dimensions);
            vectors.iter_mut().flatten().for_each(|value| *value = *value * scale + shift);
            let query = Query::new(metric, &vectors.pop().unwrap()).unwrap();
            let mut shortlist = Shortlist::new(&query, Effort::new(100, None));
            appended(metric, &vectors).snapshot().search(&Bits::full(100), &mut shortlist);
            let candidates = shortlist.into_candidates();
            assert_eq!(candidates.len(), 100);
            for Candidate { row, floor, .. } in candidates {
                let score = query.score(&vectors[row.offset() as usize]).unwrap();
                assert!(floor <= score, "{metric}, {dimensions} wide, {scale} and {shift}: {score} < {floor}");
            }
        }
    }
}

#[test]
fn a_mask_is_obeyed_whether_the_graph_is_walked_or_scanned() {
    let vectors = random_vectors(9, 3000, 4);
    let packed = appended(Metric::L2, &vectors).snapshot().pack(&Bits::full(3000));
    for (every, expected) in [(2, Method::Graph), (50, Method::Scan)] {
        let allowed = RowSet::from_fragments([(0, Arc::new((0..3000).step_by(every).collect()))]);
        let query = Query::new(Metric::L2, &vectors[1]).unwrap();
        let mut shortlist = Shortlist::new(&query, Effort::new(1, Some(12)));
        assert_eq!(packed.search(&allowed, 1.0 / every as f64, &mut shortlist), Some(expected));
        let found = listed(shortlist);
        assert!(found.len() == 12 && found.iter().all(|&row| allowed.contains(row)));
        let truth = exhaustive(Metric::L2, &vectors, &vectors[1], 5, |row| (row as usize).is_multiple_of(every));
        assert!(truth.iter().all(|&row| found.contains(&RowId::new(0, row))));
    }
}

#[test]
fn memory_follows_the_rows() {
    assert!(appended(Metric::L2, &random_vectors(1, 1, 4096)).bytes() < 64 << 10);
    let bytes = appended(Metric::L2, &random_vectors(1, 5000, 384)).bytes();
    assert!((5000 * 512..5000 * 640).contains(&bytes), "{bytes}");
}

#[test]
fn a_column_that_cannot_be_indexed_is_refused() {
    let list = |item, width| DataType::new_fixed_size_list(item, width, true);
    for column in [DataType::Utf8, list(DataType::Int32, 4), list(DataType::Float32, 0), list(DataType::Float32, 4097)]
    {
        assert!(LiveVectors::new(Metric::L2, &column).is_err(), "{column}");
    }
}

#[test]
fn rows_that_arrive_cluster_by_cluster_are_found_in_batches_of_any_size() {
    let all = clustered_vectors(13, 4141, 48);
    let (queries, mixed) = all.split_at(41);
    let vectors: Vec<_> = (0..41).flat_map(|centre| mixed.iter().skip(centre).step_by(41).cloned()).collect();
    for (metric, batch) in [(Metric::L2, 50), (Metric::Cosine, 700), (Metric::L2, LINK_BATCH)] {
        let (snapshot, live) = (appended(metric, &vectors).snapshot(), Bits::full(4100));
        while snapshot.link(&live, batch) > 0 {}
        let mut hits = 0;
        for query in queries {
            let (found, method) = search(&snapshot, &live, query, 48);
            assert_eq!(method, Method::Graph);
            hits += exhaustive(metric, &vectors, query, 10, |_| true).iter().filter(|row| found.contains(row)).count();
        }
        assert!(hits >= 390, "{metric} in batches of {batch}: {hits} of 410");
    }
}

#[test]
fn a_long_vector_among_unit_ones_is_found_by_dot_product() {
    let mut vectors = random_vectors(14, 3000, 16);
    for (at, vector) in vectors.iter_mut().enumerate() {
        let length = (1.0 - distance(Metric::Dot, vector, vector)).sqrt() as f32;
        vector.iter_mut().for_each(|value| *value *= if at > 2000 && at % 20 == 0 { 3.0 } else { 1.0 } / length);
    }
    let (snapshot, all) = (appended(Metric::Dot, &vectors).snapshot(), Bits::full(3000));
    while snapshot.link(&all, 500) > 0 {}
    let mut hits = 0;
    for query in random_vectors(15, 30, 16) {
        let (found, _) = search(&snapshot, &all, &query, 48);
        hits +=
            exhaustive(Metric::Dot, &vectors, &query, 10, |_| true).iter().filter(|row| found.contains(row)).count();
    }
    assert!(hits >= 285, "{hits} of 300");
    assert_eq!(reachable(&snapshot.pack(&all), 0), 3000);
}

#[test]
fn short_vectors_do_not_take_all_the_edges() {
    let mut vectors = random_vectors(16, 1000, 64);
    vectors.iter_mut().step_by(50).flatten().for_each(|value| *value *= 0.01);
    let packed = appended(Metric::L2, &vectors).snapshot().pack(&Bits::full(1000));
    assert!((10..1000).all(|node| packed.graph().unwrap().0.of(0, node).count() >= 6));
}

#[test]
fn a_walk_that_still_finds_better_rows_outgrows_its_beam() {
    let vectors = random_vectors(17, 4000, 16);
    let (snapshot, all) = (appended(Metric::L2, &vectors).snapshot(), Bits::full(4000));
    snapshot.link(&all, 4000);
    let hits = |persistence: f64| -> usize {
        let found = |values: &Vec<f32>| {
            let query = Query::new(Metric::L2, values).unwrap();
            let effort = Effort { anchor: 10, persistence, ..Effort::new(1, Some(10)) };
            let mut shortlist = Shortlist::new(&query, effort);
            assert_eq!(snapshot.search(&all, &mut shortlist), Method::Graph);
            let (found, truth) = (listed(shortlist), exhaustive(Metric::L2, &vectors, values, 10, |_| true));
            found.iter().filter(|row| truth.contains(&row.offset())).count()
        };
        random_vectors(18, 40, 16).iter().map(found).sum()
    };
    let (plain, persistent) = (hits(0.0), hits(2.2));
    assert!(persistent >= 380 && persistent >= plain + 20, "of 400, {plain} without and {persistent} with");
}

#[test]
fn each_of_many_centroids_is_the_nearest_to_itself() {
    // More than are compared at once, and a last block that they do not fill.
    let centroids = || Centroids::new(random_vectors(19, 600, 13).concat(), 13);
    assert!(centroids().assign(&centroids().into_codes()).into_iter().eq(0..600));
}
