//! Opens the locations that admins name, and keeps tables out of each other's folders.

use futures::TryStreamExt;
use object_store::path::Path;
use uuid::Uuid;

use super::{Directory, Entry, Placement, Properties};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::dataset::layout::MEM_WAL_SUFFIX;
use crate::store::Store;
use crate::table::names;

/// A placement that a name may have, with its location in full.
pub struct Vetted(pub(super) Placement);

impl Vetted {
    pub fn location(&self) -> Option<&str> {
        self.0.location.as_deref()
    }
}

impl Directory {
    /// Checks what is asked for a name, and changes nothing. If `holds_table`, a dataset must be at its location, and
    /// otherwise no files at all, since a purge would delete them.
    pub async fn vet(&self, name: &str, placement: Placement, holds_table: bool) -> Result<Vetted> {
        placement.check()?;
        let is_remote = self.elsewhere.catalog.is_some();
        if !is_remote {
            self.existing_namespace(names::namespace_of(name)).await?;
        }
        let Some(asked) = &placement.location else {
            if holds_table || placement.names_storage() && !is_remote {
                return Err(Error::invalid("the table needs a location, to be registered or to have storage options"));
            }
            if !is_remote {
                self.check_unclaimed(name, &self.home(name)).await?;
            }
            return Ok(Vetted(placement));
        };
        let (store, root) = self.connect_to(asked, placement.revealed_options()?).await?;
        let location = location_of(&store, &root);
        self.check_apart(name, &location).await?;
        let is_own = self.find(name).await?.is_some_and(|site| site.location == location);
        match Dataset::latest(&store, &root).await? {
            Some(base) if holds_table => base.check_supported()?,
            None if holds_table => return Err(Error::Invalid(format!("there is no Lance table at {location}"))),
            Some(_) if is_own => {}
            Some(_) => Dataset::make_way(&store, &root).await?,
            None => check_empty(&store, &root).await?,
        }
        Ok(Vetted(Placement { location: Some(location), ..placement }))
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
        Ok((Store::connect(parent, &options, self.store.budget().clone()).await?, root))
    }

    /// The name whose entry has this location. A claim outlives its entry if a crash comes between the two.
    pub(super) async fn holder(&self, location: &str) -> Result<Option<String>> {
        let Some(name) = self.claims.get::<String>(&claim_of(location)).await? else { return Ok(None) };
        let entry = self.entries.get::<Entry>(&name).await?;
        Ok(entry.is_some_and(|entry| entry.placement.location.as_deref() == Some(location)).then_some(name))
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
