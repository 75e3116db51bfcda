//! The cluster's map: its members, and the owner of each shard. Each version is one create-only put.
//!
//! The map says who should own a shard, and the shard's own manifest says who does. So a node with an old map
//! can cost time, and never a write.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Map {
    /// That of its object.
    #[serde(skip)]
    pub version: u64,
    /// In the order in which they joined.
    pub members: Vec<Member>,
    /// A node that is alone lists none of the tables that it opens.
    pub tables: BTreeMap<String, Layout>,
}

/// One process. A node that restarts is a new member.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: Uuid,
    /// Where the others reach it.
    pub address: String,
    /// The network stack and the socket that it listens on, by which a node beside it can tell that it has ended.
    pub socket: Option<(String, SocketAddr)>,
    /// It takes no shards, and gives up those that another member can take.
    pub is_leaving: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Layout {
    /// By bucket, or just one if that has all. The first leads the table.
    pub owners: Vec<Uuid>,
    /// Its one owner is at work that needs all its shards.
    pub is_pinned: bool,
}

impl Layout {
    pub fn at(owner: Uuid, parts: usize, is_pinned: bool) -> Self {
        Self { owners: vec![owner; if is_pinned { 1 } else { parts }], is_pinned }
    }

    pub fn owner(&self, bucket: usize) -> Uuid {
        self.owners[bucket % self.owners.len()]
    }

    /// The nodes that have a shard under this layout and not under the next, some of them more than once.
    pub fn losers<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = Uuid> + 'a {
        let buckets = 0..self.owners.len().max(next.owners.len());
        buckets.filter(|&bucket| self.owner(bucket) != next.owner(bucket)).map(|bucket| self.owner(bucket))
    }
}

impl Map {
    pub fn member(&self, id: Uuid) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The members that take shards.
    pub fn active(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.is_leaving)
    }

    pub fn is_active(&self, id: Uuid) -> bool {
        self.active().any(|member| member.id == id)
    }

    pub fn is_sound(&self) -> bool {
        let is_owned = |layout: &Layout| layout.owners.iter().all(|&owner| self.member(owner).is_some());
        self.tables.values().all(|layout| !layout.owners.is_empty() && is_owned(layout))
    }
}
