//! A place in the change feed, as text.

use std::fmt::{self, Display};

use crate::error::{Error, Result};
use crate::shard::feed::broken_feed;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Cursor {
    pub feed: u64,
    /// For each shard, the least order that is still to come.
    pub orders: Vec<u64>,
}

impl Cursor {
    /// Reads a cursor of the feed whose end is `latest`.
    pub fn parse(text: &str, latest: &Self) -> Result<Self> {
        let invalid = || Error::invalid("the cursor is not one that this table's change feed has given");
        let numbers = text.split('-').map(|number| u64::from_str_radix(number, 16)).collect::<Result<Vec<_>, _>>();
        match numbers.as_deref() {
            Ok([feed, _, ..]) if *feed != latest.feed => Err(broken_feed()),
            Ok([feed, orders @ ..])
                if orders.len() == latest.orders.len()
                    && orders.iter().zip(&latest.orders).all(|(at, end)| at <= end) =>
            {
                Ok(Self { feed: *feed, orders: orders.to_vec() })
            }
            _ => Err(invalid()),
        }
    }
}

impl Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.feed)?;
        self.orders.iter().try_for_each(|order| write!(f, "-{order:x}"))
    }
}
