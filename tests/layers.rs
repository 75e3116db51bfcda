//! The latest row wins, and where a row lives never changes an answer.

use futures::FutureExt;
use pennon::table::{Definition, Job};

use crate::kit::*;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layer {
    Active,
    Frozen,
    Generation,
    Base,
}

const LAYERS: [Layer; 4] = [Layer::Active, Layer::Frozen, Layer::Generation, Layer::Base];

/// A table whose rows can be pushed down to a chosen layer.
struct Stack {
    docs: Docs,
    stall: Rule,
}

impl Stack {
    async fn new(indexed: bool, shards: u32) -> Self {
        let mut definition = Definition { shards, ..definition() };
        definition.indexes.retain(|(column, _)| indexed || column == "text");
        Self { docs: World::new().node().create(definition).await.unwrap(), stall: Rule::default() }
    }

    /// Writes rows, and moves everything above `layer` down to it.
    async fn put(&mut self, rows: &[Row], layer: Layer) {
        self.docs.upsert(rows).await;
        self.sink(layer).await;
    }

    async fn sink(&mut self, layer: Layer) {
        match layer {
            Layer::Active => {}
            Layer::Frozen => {
                if !self.stall.is_in_force() {
                    self.stall = self.docs.node.faults.always(Op::Put, GENERATION, Fault::Stall);
                }
                for shard in self.docs.table.shards().shards() {
                    shard.flush().now_or_never();
                }
                self.stall.met().await;
            }
            Layer::Generation | Layer::Base => {
                self.stall.lift();
                self.docs.run(if layer == Layer::Base { Job::Compact } else { Job::Flush }).await;
            }
        }
    }
}

/// Runs `check` with `old` and then `new` in every pair of layers, with and without indexes.
async fn for_every_pair(old: &[Row], new: &[Row], check: impl AsyncFn(&Docs)) {
    for (indexed, (older, newer)) in
        [true, false].into_iter().flat_map(|indexed| pairs().map(move |pair| (indexed, pair)))
    {
        println!("{older:?} then {newer:?}, indexed: {indexed}");
        let mut stack = Stack::new(indexed, 1).await;
        stack.put(old, older).await;
        stack.put(new, newer).await;
        check(&stack.docs).await;
    }
}

fn pairs() -> impl Iterator<Item = (Layer, Layer)> {
    LAYERS.into_iter().flat_map(|older| LAYERS.map(|newer| (older, newer)))
}

#[tokio::test]
async fn a_stale_vector_is_not_found() {
    let new = [row(1, "").at(9.0, 9.0), row(2, "").at(1.0, 0.0)];
    for_every_pair(&[row(1, "").at(0.0, 0.0)], &new, async |docs| {
        assert_eq!(docs.nearest([0.0, 0.0], 1, None).await, [(2, 1.0)]);
        assert_eq!(docs.nearest([0.0, 0.0], 2, None).await, [(2, 1.0), (1, 162.0)]);
    })
    .await;
}

#[tokio::test]
async fn a_stale_value_passes_no_filter() {
    let priced = |price| [Row { price: Some(price), ..row(1, "") }];
    for_every_pair(&priced(5), &priced(50), async |docs| {
        assert_eq!(docs.scan(Some("price < 10")).await, []);
        assert_eq!(docs.scan(Some("price > 10")).await, priced(50));
    })
    .await;
}

#[tokio::test]
async fn stale_words_are_not_found() {
    for_every_pair(&[row(1, "red apple")], &[row(1, "green pear")], async |docs| {
        assert_eq!(docs.matching("apple", 10, None).await, []);
        assert_eq!(ids(&docs.matching("pear", 10, None).await), [1]);
    })
    .await;
}

#[tokio::test]
async fn a_deleted_row_is_not_found() {
    for (older, newer) in pairs() {
        println!("{older:?} then {newer:?}");
        let mut stack = Stack::new(true, 1).await;
        stack.put(&[row(1, "red apple"), row(1, "green pear")], older).await;
        stack.docs.delete(&[1]).await;
        stack.sink(newer).await;
        let docs = &stack.docs;
        assert_eq!(docs.matching("apple pear", 10, None).await, []);
        assert_eq!(docs.nearest([0.0, 0.0], 10, None).await, []);
        assert_eq!((docs.get(&[1]).await, docs.count(None).await), (vec![], 0));
    }
}

#[tokio::test]
async fn dead_rows_do_not_eat_the_top_k() {
    let docs = World::new().create().await;
    docs.upsert(&rows(1..=10, "")).await;
    for id in 100..300 {
        docs.upsert(&[row(id, "").at(0.0, 0.0)]).await;
        docs.delete(&[id]).await;
        assert_eq!(ids(&docs.nearest([0.0, 0.0], 5, None).await), [1, 2, 3, 4, 5]);
    }
}

#[tokio::test]
async fn rewrites_do_not_eat_the_top_k() {
    let moved: Vec<_> = (0..50).map(|id| row(id, "blue").at(5000.0 + id as f32, 0.0)).collect();
    for_every_pair(&rows(0..1000, "red"), &moved, async |docs| {
        assert_eq!(ids(&docs.nearest([0.0, 0.0], 10, None).await), Vec::from_iter(50..60));
        let red = ids(&docs.matching("red", 10, None).await);
        assert!(red.len() == 10 && red.iter().all(|&id| id >= 50), "{red:?}");
    })
    .await;
}

#[tokio::test]
async fn a_null_passes_no_comparison_even_under_not() {
    let priced = [(1, None), (2, Some(1)), (3, Some(7))].map(|(id, price)| Row { price, ..row(id, "") });
    for_every_pair(&priced[..1], &priced[1..], async |docs| {
        assert_eq!(docs.ids_where("price != 7").await, [2]);
        assert_eq!(docs.ids_where("NOT (price = 7)").await, [2]);
        assert_eq!(docs.ids_where("price != 9").await, [2, 3]);
        assert_eq!(docs.ids_where("price IS NULL").await, [1]);
    })
    .await;
}

#[tokio::test]
async fn bm25_scores_one_corpus() {
    let check = async |docs: &Docs| {
        let hits = docs.matching("red", 20, None).await;
        let expected = (1.0_f32 + 1.5 / 9.5).ln();
        assert!(hits.len() == 9 && hits.iter().all(|(_, score)| (score - expected).abs() < 1e-5), "{hits:?}");
    };
    let (old, new) = (rows(1..=8, "red"), [row(9, "red"), row(10, "blue")]);
    for_every_pair(&old, &new, check).await;
    let mut sharded = Stack::new(true, 3).await;
    sharded.docs.upsert(&old).await;
    for layer in LAYERS {
        sharded.put(&new, layer).await;
        check(&sharded.docs).await;
    }
}

#[tokio::test]
async fn a_write_is_found_at_once_without_a_flush() {
    let mut world = World::new();
    world.settings.memtable_rows = 10_000;
    let docs = world.create().await;
    for id in 0..1000 {
        docs.upsert(&[row(id, &format!("word{id}"))]).await;
        assert_eq!(ids(&docs.matching(&format!("word{id}"), 10, None).await), [id]);
        assert_eq!(docs.nearest([id as f32, 0.0], 1, None).await, [(id, 0.0)]);
    }
    assert_eq!(world.objects(GENERATION).await, []);
}

/// Every batch rewrites all keys, so a read that sees two texts, or too few rows, saw a batch or a move half done.
#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn reads_see_whole_batches_while_rows_move_between_layers() {
    let mut world = World::new();
    (world.settings.memtable_rows, world.settings.maintain) = (120, true);
    let docs = std::sync::Arc::new(world.create().await);
    docs.upsert(&rows(0..50, "red 000")).await;
    let writer = tokio::spawn({
        let docs = docs.clone();
        async move {
            for round in 1..=150 {
                docs.upsert(&rows(0..50, &format!("red {round:03}"))).await;
                if round % 10 == 0 {
                    docs.optimize().await;
                }
            }
        }
    });
    let mut newest = String::new();
    while !writer.is_finished() {
        for found in [docs.scan(None).await, docs.get(&Vec::from_iter(0..50)).await] {
            let text = found[0].text.clone().unwrap();
            assert_eq!(found, rows(0..50, &text));
            assert!(text >= newest, "{text} after {newest}");
            newest = text;
        }
        assert_eq!(ids(&docs.nearest([0.0, 0.0], 60, None).await), Vec::from_iter(0..50));
        assert_eq!(docs.matching("red", 60, None).await.len(), 50);
    }
    writer.await.unwrap();
}
