//! Who is calling, and which tables they may reach.
//!
//! Handlers hold no catalog. They get at one only through a `Caller`, by naming a table and a right, so
//! a handler cannot forget to check.

mod keys;

use std::fmt::{self, Display};
use std::sync::{Arc, Weak};

use bytes::Bytes;

pub use self::keys::Keys;
use super::gate::Room;
use super::limits;
use crate::budget::Budget;
use crate::cluster::Membership;
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::runtime::{Runtimes, compute_if_large};
use crate::table::{Catalog, SEPARATOR, Table};

/// Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Right {
    Read,
    Write,
    Admin,
}

impl Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}

/// The pattern that every name matches.
const EVERY_TABLE: &str = "*";

/// Rights, each on a table's name or on a prefix followed by `*`.
pub(super) struct Rights(Vec<(Right, String)>);

impl Rights {
    pub fn all() -> Self {
        Self(vec![(Right::Admin, EVERY_TABLE.into())])
    }

    fn patterns(&self, needed: Right) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(right, _)| *right >= needed).map(|(_, pattern)| pattern.as_str())
    }
}

#[derive(Clone)]
pub(super) struct Caller {
    catalog: Arc<Catalog>,
    /// A replica is in none.
    pub cluster: Option<Arc<Membership>>,
    rights: Arc<Rights>,
    /// Gone once the request has been served, however long the reply goes on.
    room: Weak<Room>,
}

impl Caller {
    pub fn new(catalog: Arc<Catalog>, cluster: Option<Arc<Membership>>, rights: Arc<Rights>, room: &Arc<Room>) -> Self {
        Self { catalog, cluster, rights, room: Arc::downgrade(room) }
    }

    /// Splits a gRPC request into its caller and its message.
    pub fn of<T>(request: tonic::Request<T>) -> Result<(Self, T)> {
        let (_, mut extensions, message) = request.into_parts();
        Ok((extensions.remove().ok_or_else(|| Error::internal("the request has no caller"))?, message))
    }

    pub fn may(&self, table: &str, right: Right) -> bool {
        let covers = |pattern: &str| match pattern.strip_suffix('*') {
            Some(prefix) => table.starts_with(prefix),
            None => table == pattern,
        };
        self.check_node(right).is_ok() && self.rights.patterns(right).any(covers)
    }

    /// On a replica, nobody has more than the read right.
    fn check_node(&self, right: Right) -> Result<()> {
        if right == Right::Read { Ok(()) } else { self.catalog.store().check_writable() }
    }

    pub async fn table(&self, name: &str, right: Right) -> Result<Arc<Table>> {
        self.catalog(name, right)?.table(name).await
    }

    /// The catalog, for work on this one table. A refusal does not tell whether the table exists.
    pub fn catalog(&self, table: &str, right: Right) -> Result<&Arc<Catalog>> {
        self.check_node(right)?;
        let denied = || Error::Denied(format!("this API key lacks the {right} right on table '{table}'"));
        self.may(table, right).then_some(&self.catalog).ok_or_else(denied)
    }

    /// The catalog, for work that could reach any table.
    pub fn whole_catalog(&self, right: Right) -> Result<&Arc<Catalog>> {
        self.check_node(right)?;
        let denied = || Error::Denied(format!("this needs an API key with the {right} right on every table"));
        self.rights.patterns(right).any(|pattern| pattern == EVERY_TABLE).then_some(&self.catalog).ok_or_else(denied)
    }

    /// The catalog, for making or removing a namespace, which takes the admin right on every name in it.
    pub fn governing(&self, namespace: &str) -> Result<&Arc<Catalog>> {
        self.catalog(&format!("{namespace}{SEPARATOR}*"), Right::Admin)
    }

    /// The catalog, for reading a namespace that holds names which the caller may read.
    pub fn looking_into(&self, namespace: &str) -> Result<&Arc<Catalog>> {
        let inside = format!("{namespace}{SEPARATOR}");
        if namespace.is_empty() || self.rights.patterns(Right::Read).any(|pattern| pattern.starts_with(&inside)) {
            return Ok(&self.catalog);
        }
        self.catalog(&format!("{inside}*"), Right::Read)
    }

    /// The tables that the caller may read, in order.
    pub async fn tables(&self) -> Result<Vec<String>> {
        let mut names = self.catalog.list().await?;
        names.retain(|name| self.may(name, Right::Read));
        Ok(names)
    }

    /// Waits until the request may also hold what an Arrow stream in it decompresses to.
    pub async fn make_room(&self, arrow: &Bytes) -> Result<ipc::Size> {
        let stream = arrow.clone();
        // Only the headers are read.
        let size = compute_if_large(arrow.len() / 256, move || ipc::size(stream, limits::REQUEST)).await?;
        self.grow(arrow.len(), size.bytes).await.map(|()| size)
    }

    /// Waits until the request may hold a larger copy of some of its bytes.
    pub async fn grow(&self, from_bytes: usize, to_bytes: usize) -> Result<()> {
        match self.room.upgrade() {
            Some(room) if to_bytes > from_bytes.max(limits::SMALL_BYTES) => room.take(to_bytes).await,
            _ => Ok(()),
        }
    }

    /// Says that the handler is done with what it has read of a body that it takes as a stream.
    pub fn release_request(&self) {
        self.room.upgrade().inspect(|room| room.clear());
    }

    pub fn runtimes(&self) -> &Runtimes {
        self.catalog.runtimes()
    }

    pub fn budget(&self) -> &Budget {
        self.catalog.store().budget()
    }
}
