//! Opens the locations that admins name, and keeps tables out of each other's folders.

use futures::TryStreamExt;
use object_store::path::Path;
use uuid::Uuid;

use super::{Arrival, Directory, Entry, Placement, Properties, Site};
use crate::error::{Error, Result};
use crate::format::dataset::layout::{self, MEM_WAL_SUFFIX};
use crate::format::dataset::{Dataset, State};
use crate::store::Store;
use crate::table::names;

/// A placement that a name may have, with its location in full.
pub struct Vetted {
    pub(super) placement: Placement,
    /// Whether it is where the table lies that it is to replace.
    pub is_in_place: bool,
}

impl Directory {
    /// Checks what is asked for a name, and changes nothing. `old` is the site of a table that it is to replace.
    pub async fn vet(&self, name: &str, placement: Placement, arrival: Arrival, old: Option<&Site>) -> Result<Vetted> {
        placement.check()?;
        let is_old = |location: &str| old.is_some_and(|old| old.folder() == location);
        if !self.is_remote() {
            self.existing_namespace(names::namespace_of(name)).await?;
        }
        let Some(asked) = &placement.location else {
            if arrival == Arrival::Registered || placement.names_storage() && !self.is_remote() {
                return Err(Error::invalid("the table needs a location, to be registered or to have storage options"));
            }
            let is_in_place = !self.is_remote() && is_old(&self.home(name));
            if !self.is_remote() && !is_in_place {
                self.check_unclaimed(name, &self.home(name)).await?;
                check_no_table(&self.store, &names::home_of(name)).await?;
            }
            return Ok(Vetted { placement, is_in_place });
        };
        let (store, root) = self.connect_to(asked, placement.revealed_options()?).await?;
        let location = location_of(&store, &root);
        let is_in_place = is_old(&location);
        if !is_in_place || arrival == Arrival::Registered {
            self.check_folder(name, &store, &root, arrival).await?;
        }
        Ok(Vetted { placement: Placement { location: Some(location), ..placement }, is_in_place })
    }

    /// As `vet`, for a name that a remote catalog has given a location by itself.
    pub async fn vet_given(&self, name: &str, site: &Site, arrival: Arrival) -> Result<()> {
        if !site.is_only_given() {
            return Ok(());
        }
        let (store, root) = self.connect(name, site).await?;
        self.check_folder(name, &store, &root, arrival).await
    }

    /// Fails if deleting the folder would delete another table. Any program may have put one there since it was vetted.
    pub async fn check_purge(&self, name: &str, site: &Site, store: &Store, root: &Path) -> Result<()> {
        if site.is_only_given() {
            self.check_apart(name, &location_of(store, root)).await?;
        }
        check_no_inner_table(store, root).await
    }

    /// A dataset must be there to be registered, and otherwise no files at all, since a purge would delete them.
    pub(super) async fn check_folder(&self, name: &str, store: &Store, root: &Path, arrival: Arrival) -> Result<()> {
        let location = location_of(store, root);
        self.check_apart(name, &location).await?;
        if arrival != Arrival::Registered {
            check_no_table(store, root).await?;
            return check_empty(store, root).await;
        }
        let base = Dataset::latest(store, root).await?;
        base.ok_or_else(|| Error::Invalid(format!("there is no Lance table at {location}")))?.check_supported()?;
        check_no_inner_table(store, root).await
    }

    /// The store is the folder that holds the table, so that the table's paths start with its name, as they do at home.
    pub(super) async fn connect_to(&self, location: &str, options: Properties) -> Result<(Store, Path)> {
        let mut location = location.trim_end_matches('/').to_owned();
        if !location.contains("://") && !location.starts_with('/') {
            location = location_of(&self.store, &Path::parse(&location).map_err(Error::invalid)?);
        }
        if let Ok(real) = tokio::fs::canonicalize(location.strip_prefix("file://").unwrap_or(&location)).await {
            location = real.display().to_string();
        }
        let parts = location
            .rsplit_once('/')
            .filter(|(parent, name)| !parent.is_empty() && !parent.ends_with('/') && !name.is_empty());
        let Some((parent, name)) = parts else {
            return Err(Error::Invalid(format!("{location} is no table's location, such as s3://bucket/docs.lance")));
        };
        let root = Path::parse(name).map_err(Error::invalid)?;
        let scheme = |location: &str| location.split_once("://").map(|(scheme, _)| scheme.to_owned());
        let inherits = options.is_empty() && scheme(parent) == scheme(self.store.location());
        let options = if inherits { self.elsewhere.storage.clone() } else { options.into_iter().collect() };
        let store = Store::connect(parent, &options, self.store.budget().clone(), self.store.is_read_only()).await?;
        Ok((store.with_disk_cache_of(&self.store), root))
    }

    /// The name whose entry has this location. A claim outlives its entry if a crash comes between the two.
    pub(super) async fn holder(&self, location: &str) -> Result<Option<String>> {
        let Some(name) = self.claims.get::<String>(&claim_of(location)).await? else { return Ok(None) };
        let entry = self.entries.get::<Entry>(&name).await?;
        Ok(entry.is_some_and(|entry| entry.folder() == Some(location)).then_some(name))
    }

    async fn check_unclaimed(&self, name: &str, location: &str) -> Result<()> {
        self.holder(location)
            .await?
            .filter(|holder| holder != name)
            .map_or(Ok(()), |holder| Err(taken(location, &holder)))
    }

    /// Two tables in one folder would fence each other, and the purge of one would delete the other.
    async fn check_apart(&self, name: &str, location: &str) -> Result<()> {
        self.check_unclaimed(name, location).await?;
        let store = location_of(&self.store, &Path::default());
        let store = format!("{}/", store.trim_end_matches('/'));
        if store.starts_with(&format!("{location}/")) {
            return Err(Error::Invalid(format!(
                "{location} holds the node's store; give the table a folder of its own"
            )));
        }
        for above in location.match_indices('/').map(|(at, _)| &location[..at]) {
            let is_in_store = above.len() >= store.len();
            if is_in_store && above.starts_with(&store) && names::is_table_folder(above)
                || self.holder(above).await?.is_some()
            {
                return Err(Error::Invalid(format!("{location} lies inside the table at {above}")));
            }
        }
        let Some(path) = location.strip_prefix(&store) else { return Ok(()) };
        // With a remote catalog no table is at home, so only the node's own records are in the way.
        if self.is_remote() && !path.starts_with('.') {
            return Ok(());
        }
        let Some(other) = names::at_home(path) else {
            return Err(Error::Invalid(format!("in the node's store, a table's folder is NAME.lance, not {path}")));
        };
        let is_other = match self.entries.get::<Entry>(other).await? {
            Some(entry) => entry.placement.location.is_none(),
            None => self.is_served(other).await?,
        };
        if is_other && other != name { Err(taken(location, other)) } else { Ok(()) }
    }
}

/// What stock Lance opens.
pub fn location_of(store: &Store, root: &Path) -> String {
    match store.local_path(root) {
        Some(path) => path.display().to_string(),
        None => format!("{}/{root}", store.location().trim_end_matches('/')),
    }
}

pub(super) fn claim_of(location: &str) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, location.as_bytes()).to_string()
}

fn taken(location: &str, holder: &str) -> Error {
    Error::AlreadyExists(format!("{location} is the location of table '{holder}'"))
}

/// Finishes a purge that was cut short.
async fn check_no_table(store: &Store, root: &Path) -> Result<()> {
    match Dataset::latest(store, root).await? {
        None => Ok(()),
        Some(base) if base.state() == Some(State::Released) => {
            let location = location_of(store, root);
            Err(Error::AlreadyExists(format!(
                "a dropped table has kept its files at {location}; register or adopt it, and purge it to free the name"
            )))
        }
        Some(_) => Dataset::make_way(store, root).await,
    }
}

async fn check_no_inner_table(store: &Store, root: &Path) -> Result<()> {
    let mut objects = store.objects().list(Some(root));
    while let Some(object) = objects.try_next().await? {
        if let Some(inner) = layout::inner_table(root, &object.location) {
            let (outer, inner) = (location_of(store, root), location_of(store, &inner));
            return Err(Error::Invalid(format!(
                "{outer} holds another table, which a purge would delete; move {inner} out of it first"
            )));
        }
    }
    Ok(())
}

/// A dropped table leaves its shards' fences behind.
async fn check_empty(store: &Store, root: &Path) -> Result<()> {
    let mut objects = store.objects().list(Some(root));
    while let Some(object) = objects.try_next().await? {
        let folder = object.location.prefix_match(root).and_then(|mut parts| parts.next());
        if !folder.is_some_and(|folder| folder.as_ref().ends_with(MEM_WAL_SUFFIX)) {
            let location = location_of(store, root);
            return Err(Error::Invalid(format!("{location} holds other files; give the table a folder of its own")));
        }
    }
    Ok(())
}
