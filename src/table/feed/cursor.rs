//! A place in the change feed, as text, and the share of the keys that one of several readers takes.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::format::dataset::{MAX_SHARDS, Sharding};
use crate::schema::FieldId;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(in crate::table) struct Cursor {
    pub feed: u64,
    /// Which of the table's shardings it is in.
    pub since: u64,
    /// For each shard of that, the least order that is still to come.
    pub orders: Vec<u64>,
    /// It has moved for these keys alone.
    pub share: Option<Share>,
}

/// The keys in one bucket of a column. They stay the same when the table is resharded.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(in crate::table) struct Share {
    pub bucket: u32,
    pub count: u32,
    pub column: FieldId,
}

impl Share {
    /// The shards that may have some of these keys. A hash has the same remainder by a common divisor of two counts.
    pub fn shards(share: Option<Self>, sharding: Sharding) -> Vec<usize> {
        let (mut divisor, mut bucket) = (1, 0);
        if let Some(share) = share.filter(|share| Some(share.column) == sharding.column) {
            let divides =
                |&divisor: &u32| share.count.is_multiple_of(divisor) && sharding.shards.is_multiple_of(divisor);
            (divisor, bucket) = ((1..=share.count).rfind(divides).unwrap_or(1), share.bucket);
        }
        (bucket % divisor..sharding.shards).step_by(divisor as usize).map(|shard| shard as usize).collect()
    }
}

impl Cursor {
    pub fn parse(text: &str) -> Result<Self> {
        let numbers =
            |text: &str| text.split('-').map(|number| u64::from_str_radix(number, 16).ok()).collect::<Option<Vec<_>>>();
        let parse = || {
            let (place, share) = text.split_once('_').map_or((text, None), |(place, share)| (place, Some(share)));
            let (head, orders) = place.split_once('-')?;
            let (feed, since) = head.split_once('.').unwrap_or((head, "0"));
            let share = match share.map(numbers) {
                None => None,
                Some(share) => match share.as_deref()? {
                    &[bucket, count, column] if bucket < count && count <= MAX_SHARDS.into() => {
                        Some(Share { bucket: bucket as u32, count: count as u32, column: column.try_into().ok()? })
                    }
                    _ => return None,
                },
            };
            let [feed, since] = [feed, since].map(|number| u64::from_str_radix(number, 16).ok());
            Some(Self { feed: feed?, since: since?, orders: numbers(orders)?, share })
        };
        parse().ok_or_else(unknown)
    }
}

pub(super) fn unknown() -> Error {
    Error::invalid("the cursor is not one that this table's change feed has given")
}

impl Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.feed)?;
        if self.since > 0 {
            write!(f, ".{:x}", self.since)?;
        }
        self.orders.iter().try_for_each(|order| write!(f, "-{order:x}"))?;
        self.share.map_or(Ok(()), |Share { bucket, count, column }| write!(f, "_{bucket:x}-{count:x}-{column:x}"))
    }
}
