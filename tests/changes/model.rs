//! Random writes, changes of schema, backfills, reshardings, tags and restores, with crashes in the middle of them.
//! Every read must agree with a plain map. `PENNON_SEEDS=100..200` runs other seeds.

use pennon::schema::IndexKind;
use pennon::table::{Definition, Job};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const STEPS: usize = 60;
/// Few, so that a new column often has a dropped one's name.
const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Default)]
struct Model {
    rows: BTreeMap<i64, Row>,
    /// The columns that come and go. A row that is not listed is null.
    columns: BTreeMap<&'static str, BTreeMap<i64, i64>>,
    indexes: BTreeMap<&'static str, String>,
}

impl Model {
    fn values(&self, name: &str) -> Values {
        self.rows.keys().map(|id| (*id, self.columns[name].get(id).copied())).collect()
    }

    /// Makes up an alteration, and takes it as made.
    fn alter(&mut self, random: &mut StdRng, step: usize) -> Alteration {
        let [name, other] = [(); 2].map(|()| *NAMES.choose(random).unwrap());
        let Some(values) = self.columns.remove(name) else {
            let is_computed = random.random();
            let values =
                self.rows.values().filter(|_| is_computed).filter_map(|row| Some((row.id, row.price? + row.id)));
            self.columns.insert(name, values.collect());
            return if is_computed { compute(name, "price + id") } else { add(name) };
        };
        let index = self.indexes.remove(name);
        if random.random_bool(0.3) {
            return remove(name);
        }
        if other != name && !self.columns.contains_key(other) {
            self.columns.insert(other, values);
            self.indexes.extend(index.map(|index| (other, index)));
            return rename(name, other);
        }
        self.columns.insert(name, values);
        index.map(Alteration::DropIndex).unwrap_or_else(|| {
            let index = self.indexes.entry(name).or_insert(format!("index{step}")).clone();
            Alteration::CreateIndex { column: name.into(), kind: IndexKind::BTree, name: Some(index), replace: false }
        })
    }

    fn has_schema_of(&self, docs: &Docs) -> bool {
        let sorted = |mut names: Vec<String>| {
            names.sort();
            names
        };
        sorted(docs.names().split_off(4)).iter().eq(self.columns.keys())
            && sorted(docs.table.index_names().split_off(3)) == sorted(self.indexes.values().cloned().collect())
    }

    async fn check(&self, docs: &Docs, random: &mut StdRng) {
        assert!(self.has_schema_of(docs), "{:?} {:?}", docs.names(), docs.table.index_names());
        let all = Vec::from_iter(self.rows.values().cloned());
        assert_eq!(docs.scan(None).await, all);
        oracle::check_reads(random, &docs.snapshot().await, &all).await.unwrap();
        for &name in self.columns.keys() {
            let (values, bound) = (self.values(name), random.random_range(0..60));
            assert_eq!(docs.values(name).await, values, "{name}");
            let passing = values.iter().filter(|(_, value)| value.is_none_or(|value| value < bound)).map(|(id, _)| *id);
            assert_eq!(docs.ids_where(&format!("{name} < {bound} OR {name} IS NULL")).await, Vec::from_iter(passing));
        }
    }

    async fn upsert(&mut self, docs: &Docs, random: &mut StdRng) {
        let ids = oracle::distinct_ids(random);
        let rows = Vec::from_iter(ids.iter().map(|&id| oracle::random_row(random, id)));
        let mut batch = Row::batch(&rows);
        self.rows.extend(rows.into_iter().map(|row| (row.id, row)));
        for (name, values) in &mut self.columns {
            values.retain(|id, _| !ids.contains(id));
            if random.random() {
                values.extend(ids.iter().map(|&id| (id, random.random_range(0..60))));
                batch = with(batch, name, ids.iter().map(|id| values.get(id).copied()));
            }
        }
        write(&docs.node.catalog, Change::Upsert(batch)).await.unwrap();
    }

    async fn backfill(&mut self, docs: &Docs, random: &mut StdRng) {
        let Some(&name) = Vec::from_iter(self.columns.keys().copied()).choose(random) else { return };
        let mut backfill = docs.table.clone().backfill(name).await.unwrap();
        let ids = Vec::from_iter((0..oracle::KEYS).rev().filter(|_| random.random_bool(0.8)));
        for &id in ids.iter().filter(|id| self.rows.contains_key(id)) {
            self.columns.get_mut(name).unwrap().entry(id).or_insert(id);
        }
        for ids in ids.chunks(20) {
            backfill.add(&with(keys(ids), name, ids.iter().copied().map(Some))).await.unwrap();
            self.upsert(docs, random).await;
            docs.run(if random.random() { Job::Flush } else { Job::Compact }).await;
        }
        backfill.finish().await.unwrap();
    }
}

async fn run(seed: u64) {
    let (mut random, mut world) = (StdRng::seed_from_u64(seed), World::new());
    let random = &mut random;
    world.settings.memtable_rows = random.random_range(5..100);
    world.settings.maintain = seed % 2 == 1;
    let mut docs = world.node().create(Definition { shards: random.random_range(1..3), ..definition() }).await.unwrap();
    let (mut model, mut tagged) = (Model::default(), Vec::<(String, Model)>::new());

    for step in 0..STEPS {
        let choice = random.random_range(0..100);
        println!("seed {seed}, step {step}, choice {choice}");
        match choice {
            0..26 => model.upsert(&docs, random).await,
            26..30 => docs.reshard(random.random_range(1..4)).await,
            30..38 => {
                let ids = oracle::some_ids(random);
                model.rows.retain(|id, _| !ids.contains(id));
                docs.delete(&ids).await;
            }
            38..42 => drop(docs.run(Job::Flush).await),
            42..47 => drop(docs.optimize().await),
            47..66 => docs.alter([model.alter(random, step)]).await,
            66..73 => model.backfill(&docs, random).await,
            73..79 => {
                docs.table.tag(&step.to_string(), None, false).await.unwrap();
                tagged.push((step.to_string(), model.clone()));
            }
            79..85 => {
                let Some((tag, then)) = tagged.choose(random) else { continue };
                for name in then.columns.keys() {
                    let found = values_at(&docs.node.catalog, Some(At::Tag(tag.clone())), name).await;
                    assert_eq!(found.unwrap(), then.values(name));
                }
                docs.restore(At::Tag(tag.clone())).await;
                model = then.clone();
            }
            _ => {
                let parts = [GENERATION, SHARD_MANIFEST, WAL, "/data/", "/_indices/", "/_versions/"];
                let fault = *[Fault::Stall, Fault::StallReply].choose(random).unwrap();
                let (stall, mut after) =
                    (docs.node.faults.once(Op::Put, parts.choose(random).unwrap(), fault), model.clone());
                let alteration = after.alter(random, step);
                let is_acknowledged = tokio::select! {
                    () = stall.met() => false,
                    outcome = docs.node.catalog.alter("docs", vec![alteration]).finish() => outcome.map(|_| true).unwrap(),
                };
                docs = world.crash(docs).await;
                if is_acknowledged || after.has_schema_of(&docs) {
                    model = after;
                }
            }
        }
        model.check(&docs, random).await;
    }
    docs.run(Job::Compact).await;
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
    docs.node.catalog.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_agrees_with_a_plain_map_through_changes_of_schema() {
    for seed in oracle::seeds(0..6) {
        run(seed).await;
    }
}
