//! Whether one key's calls can be given an order in which each takes effect at one moment between its start and its
//! answer, a producer's writes keep their order, and each read sees what the writes before it have left.
//!
//! It goes through the starts and answers in time, keeping every way in which the calls so far could have gone, and
//! places a call only when an answer forces that.

use std::collections::BTreeSet;

use crate::kit::Row;
use crate::kit::model::{Model, Write};

#[derive(Debug)]
pub struct Call<'a> {
    pub start: u64,
    /// A write with none may take effect at any later time, or never.
    pub answer: Option<u64>,
    pub kind: Kind<'a>,
}

#[derive(Debug)]
pub enum Kind<'a> {
    Write { producer: Option<&'a str>, write: &'a Write },
    Read(Option<&'a Row>),
}

/// What the key holds, and which of the calls that await their answers have taken effect.
#[derive(Clone, PartialEq)]
struct Course {
    model: Model,
    placed: BTreeSet<usize>,
}

/// Gives the position of the first call whose answer no order explains. No two times are equal.
pub fn first_misfit(empty: &Model, key: i64, calls: &[Call<'_>]) -> Option<usize> {
    let times = calls.iter().enumerate().map(|(at, call)| [(Some(call.start), at), (call.answer, at)]);
    let times = BTreeSet::from_iter(times.flatten().filter_map(|(time, at)| Some((time?, at))));
    let (mut open, mut courses) = (Vec::new(), vec![Course { model: empty.clone(), placed: BTreeSet::new() }]);
    for (time, at) in times {
        if time == calls[at].start {
            open.push(at);
            continue;
        }
        let (mut untried, mut tried) = (std::mem::take(&mut courses), Vec::new());
        while let Some(mut course) = untried.pop() {
            // A read changes nothing, so it is never worth placing later than it can be.
            let held = course.model.row(key);
            course.placed.extend(open.iter().filter(|&&at| matches!(calls[at].kind, Kind::Read(row) if row == held)));
            if tried.contains(&course) {
                continue;
            }
            tried.push(course.clone());
            if course.placed.remove(&at) {
                courses.push(course);
            } else {
                untried.extend(course.next(key, calls, &open));
            }
        }
        if courses.is_empty() {
            return Some(at);
        }
        open.retain(|&other| other != at);
    }
    None
}

impl Course {
    /// One for each write that could come next. `open` is in the order of the calls' starts.
    fn next(&self, key: i64, calls: &[Call<'_>], open: &[usize]) -> Vec<Self> {
        let (mut waiting, mut courses) = (BTreeSet::new(), Vec::new());
        for &at in open.iter().filter(|at| !self.placed.contains(*at)) {
            if let Kind::Write { producer, write } = calls[at].kind
                && producer.is_none_or(|producer| waiting.insert(producer))
            {
                let mut next = self.clone();
                next.model.apply(write);
                next.model.keep_only(key);
                next.placed.insert(at);
                courses.push(next);
            }
        }
        courses
    }
}

mod tests {
    use super::*;
    use crate::kit::row;

    /// A call's start, its answer or 0, and what it does: `a=1` is producer a's write of a price, `=1` has no
    /// producer, `a+` raises the price, `a?1` inserts if absent, `a-` deletes, and `1` or `-` is what a read saw.
    type Step = (u64, u64, &'static str);

    fn misfit(history: &[Step]) -> Option<usize> {
        let priced = |price: &str| Row { price: price.parse().ok(), ..row(0, "") };
        let parse = |what: &str| match what.trim_start_matches(char::is_alphabetic).split_at(1) {
            ("=", price) => Ok(Write::Upsert(vec![priced(price)])),
            ("?", price) => Ok(Write::InsertIfAbsent(vec![priced(price)])),
            ("+", _) => Ok(Write::RaisePrices { group: 0 }),
            ("-", _) if what != "-" => Ok(Write::Delete(vec![0])),
            _ => Err((what != "-").then(|| priced(what))),
        };
        let parsed = Vec::from_iter(history.iter().map(|(_, _, what)| parse(what)));
        let calls = history.iter().zip(&parsed).map(|(&(start, answer, what), parsed)| {
            let producer = what.starts_with(char::is_alphabetic).then(|| &what[..1]);
            let kind = match parsed {
                Ok(write) => Kind::Write { producer, write },
                Err(row) => Kind::Read(row.as_ref()),
            };
            Call { start, answer: (answer > 0).then_some(answer), kind }
        });
        first_misfit(&Model::default(), 0, &Vec::from_iter(calls))
    }

    #[test]
    fn calls_that_overlap_may_take_effect_in_either_order() {
        for seen in ["1", "2"] {
            assert_eq!(misfit(&[(1, 4, "a=1"), (2, 3, "b=2"), (5, 6, seen)]), None);
            assert_eq!(misfit(&[(1, 2, "a=1"), (3, 6, "b=2"), (4, 5, seen)]), None);
            assert_eq!(misfit(&[(1, 4, "a?1"), (2, 3, "b?2"), (5, 6, seen)]), None);
        }
        assert_eq!(misfit(&[(1, 8, "-"), (2, 9, "1"), (3, 4, "a=1"), (5, 6, "a=2")]), None);
    }

    #[test]
    fn a_write_with_no_answer_may_come_late_or_never() {
        assert_eq!(misfit(&[(1, 0, "=1"), (2, 3, "a=2"), (4, 5, "2")]), None);
        assert_eq!(misfit(&[(1, 0, "=1"), (2, 3, "a=2"), (4, 5, "2"), (6, 7, "1")]), None);
    }

    #[test]
    fn histories_that_no_order_explains_are_refused() {
        let cases: [(&str, &[Step]); 10] = [
            ("a lost write", &[(1, 2, "a=1"), (3, 4, "-")]),
            ("a stale read", &[(1, 2, "a=1"), (3, 4, "b=2"), (5, 6, "1")]),
            ("a deleted row", &[(1, 2, "a=1"), (3, 4, "a-"), (5, 6, "1")]),
            ("a read from the future", &[(3, 4, "a=1"), (1, 2, "1")]),
            ("a read that goes back", &[(1, 2, "a=1"), (3, 8, "a=2"), (4, 5, "2"), (6, 7, "1")]),
            ("a resend that applies again", &[(1, 10, "a=1"), (2, 3, "1"), (4, 5, "b=2"), (6, 7, "2"), (8, 9, "1")]),
            ("an update that applies twice", &[(1, 2, "a=1"), (3, 4, "a+"), (5, 6, "3")]),
            ("a write that overtakes", &[(1, 3, "a=1"), (2, 4, "a=2"), (5, 6, "1")]),
            ("two inserts that both win", &[(1, 7, "a?1"), (2, 8, "b?2"), (3, 4, "1"), (5, 6, "2")]),
            ("a doubtful write that is undone", &[(1, 0, "=1"), (2, 3, "1"), (4, 5, "-")]),
        ];
        for (name, history) in cases {
            assert_eq!(misfit(history), Some(history.len() - 1), "{name}");
        }
    }
}
