//! Which shards to move. A table's shards are spread evenly, since they share its load, and so are all shards together.
//!
//! A shard stays where it is unless that is uneven. Of those that could move, the one with the highest bucket does,
//! so that a table seldom gets another leader.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::map::{Layout, Map, Member};

/// How many shards each active member has.
type Loads = BTreeMap<Uuid, usize>;

impl Map {
    fn loads<'a>(&self, layouts: impl IntoIterator<Item = &'a Layout>) -> Loads {
        let mut loads = Loads::from_iter(self.active().map(|member| (member.id, 0)));
        for owner in layouts.into_iter().flat_map(|layout| &layout.owners) {
            loads.entry(*owner).and_modify(|load| *load += 1);
        }
        loads
    }

    /// Where requests go for a table that has no owners yet.
    pub(super) fn home(&self, table: &str) -> Option<&Member> {
        let loads = self.loads(self.tables.values());
        self.active().min_by_key(|member| (loads[&member.id], Uuid::new_v5(&member.id, table.as_bytes())))
    }

    /// Finds owners for the shards of members that are gone or leaving.
    pub(super) fn rehome(&mut self) {
        let (mut tables, members) = (std::mem::take(&mut self.tables), self.members.clone());
        let mut all = self.loads(tables.values());
        tables.retain(|_, layout| {
            let mut own = self.loads([&*layout]);
            for owner in layout.owners.iter_mut() {
                if let Some(&next) = own.keys().min_by_key(|id| (own[id], all[id])).filter(|_| !own.contains_key(owner))
                {
                    (*owner, layout.is_pinned) = (next, false);
                    [&mut own, &mut all].into_iter().for_each(|loads| *loads.entry(next).or_default() += 1);
                }
            }
            // With nobody to take them, the next node to start looks for the tables itself.
            layout.owners.iter().all(|owner| members.iter().any(|member| member.id == *owner))
        });
        self.tables = tables;
    }

    /// Evens out one table. Its first shard stays.
    pub(super) fn spread(&mut self, table: &str) {
        let (mut own, mut all) = (self.loads(self.tables.get(table)), self.loads(self.tables.values()));
        while let Some((from, to)) = uneven(&own, |id| all[id]) {
            self.shift(table, from, to, [&mut own, &mut all]);
        }
    }

    pub(super) fn even_out(&mut self) {
        let uneven_tables = self.tables.iter().filter(|(_, layout)| uneven(&self.loads([*layout]), |_| 0).is_some());
        for table in Vec::from_iter(uneven_tables.map(|(table, _)| table.clone())) {
            self.spread(&table);
        }
        // A pinned table counts as one shard for the time being, which is no reason to move others.
        let mut all = self.loads(self.tables.values());
        while let Some((from, to)) = uneven(&all, |_| 0).filter(|_| self.tables.values().all(|it| !it.is_pinned)) {
            let count = |layout: &Layout, id| layout.owners.iter().filter(|&&owner| owner == id).count();
            let movable = self.tables.iter().filter(|(_, layout)| count(layout, from) > count(layout, to));
            let last = |layout: &Layout| layout.owners.iter().rposition(|&owner| owner == from);
            let (table, _) = movable.max_by_key(|(_, layout)| last(layout)).expect("it has more shards of some table");
            self.shift(&table.clone(), from, to, [&mut all]);
        }
    }

    fn shift<const N: usize>(&mut self, table: &str, from: Uuid, to: Uuid, loads: [&mut Loads; N]) {
        let owners = self.tables.get_mut(table).into_iter().flat_map(|layout| &mut layout.owners);
        *owners.rev().find(|owner| **owner == from).expect("it has a shard of the table") = to;
        for loads in loads {
            loads.entry(from).and_modify(|load| *load -= 1);
            loads.entry(to).and_modify(|load| *load += 1);
        }
    }
}

/// The members with the most and the fewest, if a move between them would help.
fn uneven(loads: &Loads, tie: impl Fn(&Uuid) -> usize) -> Option<(Uuid, Uuid)> {
    let key = |(id, load): &(&Uuid, &usize)| (**load, tie(id));
    let ((&from, most), (&to, fewest)) = (loads.iter().max_by_key(key)?, loads.iter().min_by_key(key)?);
    (most - fewest > 1).then_some((from, to))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn moves(before: &Map, after: &Map) -> Vec<Uuid> {
        before.tables.iter().flat_map(|(name, layout)| layout.losers(&after.tables[name])).collect()
    }

    #[test]
    fn shards_end_up_even_and_few_move() {
        let seed = rand::random();
        println!("seed {seed}");
        let random = &mut StdRng::seed_from_u64(seed);
        let member = |random: &mut StdRng| Member {
            id: Uuid::from_u128(random.random()),
            address: String::new(),
            socket: None,
            is_leaving: false,
        };
        for _ in 0..100 {
            let mut map = Map { members: vec![member(random)], ..Map::default() };
            for table in 0..random.random_range(1..12) {
                let parts = *[1, 1, 2, 3, 8, 64].choose(random).unwrap();
                map.tables.insert(table.to_string(), Layout::at(map.members[0].id, parts, false));
            }
            let shards: usize = map.tables.values().map(|layout| layout.owners.len()).sum();
            for _ in 0..12 {
                let before = map.clone();
                let least = if map.members.len() > 1 && random.random_bool(0.4) {
                    let gone = map.members.remove(random.random_range(0..map.members.len())).id;
                    map.rehome();
                    assert!(moves(&before, &map).iter().all(|&loser| loser == gone));
                    before.loads(before.tables.values())[&gone]
                } else {
                    map.members.push(member(random));
                    shards / map.members.len()
                };
                map.even_out();
                assert!(map.is_sound());
                assert_eq!(uneven(&map.loads(map.tables.values()), |_| 0), None);
                assert!(map.tables.values().all(|layout| uneven(&map.loads([layout]), |_| 0).is_none()));
                let moved = moves(&before, &map).len();
                assert!(
                    (least..least + map.members.len().max(map.tables.len())).contains(&moved),
                    "{moved} for {least}"
                );
                let settled = map.clone();
                map.even_out();
                assert_eq!(map, settled);
            }
        }
    }
}
