//! Which names exist, and where each one's files lie.
//!
//! A table is at home in the node's store, under its own name, unless it has an entry that says
//! otherwise. With a remote catalog, that has the last word on names and locations, and the entries
//! only remember which of its tables this node serves.

mod locations;
mod namespaces;
mod placement;
mod records;
mod remote;

use object_store::path::Path;
use serde::{Deserialize, Serialize};

pub(super) use self::locations::Vetted;
use self::locations::claim_of;
pub use self::locations::location_of;
pub use self::placement::{Placement, Properties};
use self::records::Records;
pub use self::remote::RemoteCatalog;
use super::names;
use crate::error::Result;
use crate::format::dataset::{Dataset, State};
use crate::store::{StorageOptions, Store};

/// What a node needs for the tables outside its own store.
#[derive(Default)]
pub struct Elsewhere {
    /// The node's own, which serve a location of the same scheme that has none.
    pub storage: StorageOptions,
    pub catalog: Option<RemoteCatalog>,
}

pub(super) struct Directory {
    store: Store,
    elsewhere: Elsewhere,
    entries: Records,
    namespaces: Records,
    /// From a location to the name that last had it, so that one dataset never has two.
    claims: Records,
}

#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    placement: Placement,
    /// Whether a drop keeps the files.
    external: bool,
    /// Whether this store's nodes have taken the table over. Until then it is only a name for a location.
    served: bool,
    /// What `location_of` makes of a location that a remote catalog has spelt in its own way.
    folder: Option<String>,
}

impl Entry {
    fn folder(&self) -> Option<&str> {
        self.folder.as_deref().or(self.placement.location.as_deref())
    }
}

/// Where a name leads.
#[derive(Clone)]
pub struct Site {
    pub location: String,
    pub properties: Properties,
    /// These may hold secrets.
    remote_options: Properties,
    entry: Option<Entry>,
    is_home: bool,
    is_remote: bool,
}

impl Site {
    /// Those that any reader of the table may see.
    pub fn storage_options(&self) -> Properties {
        let own = self.entry.iter().flat_map(|entry| &entry.placement.storage_options);
        let shown = self.remote_options.iter().chain(own).filter(|(name, value)| placement::is_harmless(name, value));
        shown.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Whether the name exists whatever lies at its location.
    pub(super) fn is_listed(&self) -> bool {
        self.entry.is_some() || self.is_remote
    }

    /// Whether an admin has declared or registered the table here, and nobody has used it yet.
    pub(super) fn awaits_use(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.served)
    }

    /// Whether only a remote catalog vouches for the location.
    fn is_only_given(&self) -> bool {
        self.is_remote && self.entry.is_none()
    }

    /// The location, as far as it is known in the one spelling that each folder has.
    fn folder(&self) -> &str {
        self.entry.as_ref().and_then(Entry::folder).unwrap_or(&self.location)
    }

    pub(super) fn is_home(&self) -> bool {
        self.is_home
    }

    /// Whether a Pennon table at this site is this store's, and not that of a node that only lists it here.
    pub(super) fn is_held(&self) -> bool {
        self.entry.as_ref().map_or(!self.is_remote, |entry| entry.served)
    }

    /// Whether a drop keeps the files. `None` leaves that to how the dataset came to Pennon.
    pub(super) fn is_external(&self) -> Option<bool> {
        self.entry.as_ref().map(|entry| entry.external).or(self.is_remote.then_some(true))
    }
}

impl Directory {
    pub fn new(store: &Store, elsewhere: Elsewhere) -> Self {
        let [entries, namespaces, claims] = ["tables", "namespaces", "locations"].map(|kind| Records::new(store, kind));
        Self { store: store.clone(), elsewhere, entries, namespaces, claims }
    }

    /// Gives nothing if no table can have this name at present. A site may be empty.
    pub async fn find(&self, name: &str) -> Result<Option<Site>> {
        let entry = self.entries.get::<Entry>(name).await?;
        if let Some(remote) = &self.elsewhere.catalog {
            return Ok(remote.describe(name).await?.map(|placement| remote_site(placement, entry)));
        }
        let site = self.site(name, entry);
        let is_void = site.entry.is_none()
            && (self.namespace(names::namespace_of(name)).await?.is_none()
                || self.holder(&site.location).await?.is_some());
        Ok((!is_void).then_some(site))
    }

    /// As `find`, but also for a table that the remote catalog has forgotten.
    pub async fn find_or_recall(&self, name: &str) -> Result<Option<Site>> {
        match self.find(name).await? {
            None => Ok(self.entries.get(name).await?.map(|entry| self.site(name, Some(entry)))),
            site => Ok(site),
        }
    }

    /// Whether a node on this store has to look after the table. Asks no other store or catalog.
    pub async fn is_served(&self, name: &str) -> Result<bool> {
        match self.entries.get::<Entry>(name).await? {
            Some(entry) => Ok(entry.served),
            None if self.holder(&self.home(name)).await?.is_some() => Ok(false),
            None => Ok(Dataset::latest(&self.store, &names::home_of(name))
                .await?
                .is_some_and(|base| base.state().is_some_and(State::takes_calls))),
        }
    }

    pub async fn awaits_use(&self, name: &str) -> Result<bool> {
        Ok(self.entries.get::<Entry>(name).await?.is_some_and(|entry| !entry.served))
    }

    pub async fn connect(&self, name: &str, site: &Site) -> Result<(Store, Path)> {
        if site.is_home {
            return Ok((self.store.clone(), names::home_of(name)));
        }
        let mut options = site.remote_options.clone();
        options.extend(site.entry.as_ref().map_or(Ok(Properties::new()), |entry| entry.placement.revealed_options())?);
        self.connect_to(&site.location, options).await
    }

    /// Gives the name its site. A table that Pennon creates at home, with no properties, needs no entry.
    pub async fn enter(&self, name: &str, Vetted { placement, .. }: Vetted, arrival: Arrival) -> Result<Site> {
        let mut entry = Entry { external: placement.location.is_some(), placement, served: false, folder: None };
        if let Some(remote) = &self.elsewhere.catalog {
            let action = if arrival == Arrival::Registered { "register" } else { "declare" };
            let given = remote.enter(name, action, &entry.placement).await?;
            entry.placement.location.clone_from(&given.location);
            let site = remote_site(given, Some(entry.clone()));
            let checked = async {
                let (store, root) = self.connect(name, &site).await?;
                self.check_folder(name, &store, &root, arrival).await.map(|()| location_of(&store, &root))
            };
            match checked.await {
                Ok(folder) => entry.folder = Some(folder),
                Err(refusal) => return remote.deregister(name).await.and(Err(refusal)),
            }
            return self.put(name, &entry).await.map(|()| Site { entry: Some(entry), ..site });
        }
        if arrival == Arrival::Created && entry.placement == Placement::default() {
            return Ok(self.site(name, None));
        }
        self.put(name, &entry).await.map(|()| self.site(name, Some(entry)))
    }

    async fn put(&self, name: &str, entry: &Entry) -> Result<()> {
        if let Some(folder) = entry.folder() {
            self.claims.put(&claim_of(folder), &name).await?;
        }
        self.entries.put(name, entry).await
    }

    /// Comes before the first write, so that a restart finds the table's log.
    pub async fn mark_served(&self, name: &str, site: &Site) -> Result<()> {
        match site.entry.clone() {
            _ if site.is_held() => Ok(()),
            Some(entry) => self.entries.put(name, &Entry { served: true, ..entry }).await,
            None => {
                let (store, root) = self.connect(name, site).await?;
                let placement = Placement { location: Some(site.location.clone()), ..Placement::default() };
                let folder = Some(location_of(&store, &root));
                self.put(name, &Entry { placement, external: true, served: true, folder }).await
            }
        }
    }

    pub async fn forget(&self, name: &str, site: &Site) -> Result<()> {
        if let Some(remote) = &self.elsewhere.catalog {
            remote.deregister(name).await?;
        }
        if site.is_listed() {
            self.entries.delete(name).await?;
        }
        if !site.is_home && !site.is_only_given() {
            self.claims.delete(&claim_of(site.folder())).await?;
        }
        Ok(())
    }

    fn home(&self, name: &str) -> String {
        location_of(&self.store, &names::home_of(name))
    }

    fn site(&self, name: &str, entry: Option<Entry>) -> Site {
        let placement = entry.as_ref().map(|entry| entry.placement.clone()).unwrap_or_default();
        let home = self.home(name);
        Site {
            is_home: placement.storage_options.is_empty() && placement.location.as_ref().is_none_or(|it| *it == home),
            location: placement.location.unwrap_or(home),
            properties: placement.properties,
            remote_options: Properties::new(),
            is_remote: false,
            entry,
        }
    }
}

/// How a name comes to be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arrival {
    /// Pennon is about to write its dataset.
    Created,
    /// Another program will.
    Declared,
    /// Its dataset is there.
    Registered,
}

/// An entry for another location is left from an earlier table of that name.
fn remote_site(placement: Placement, entry: Option<Entry>) -> Site {
    Site {
        entry: entry.filter(|entry| entry.placement.location == placement.location),
        location: placement.location.unwrap_or_default(),
        properties: placement.properties,
        remote_options: placement.storage_options,
        is_home: false,
        is_remote: true,
    }
}
