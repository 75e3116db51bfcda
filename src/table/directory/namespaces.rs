//! The namespaces, and the names in each.

use object_store::path::Path;

use super::{Directory, Placement, Properties};
use crate::error::{Error, Result};
use crate::table::names;

impl Directory {
    /// Its properties, if it exists.
    pub async fn namespace(&self, name: &str) -> Result<Option<Properties>> {
        match &self.elsewhere.catalog {
            _ if name.is_empty() => Ok(Some(Properties::new())),
            Some(remote) => remote.namespace(name).await,
            None => self.namespaces.get(name).await,
        }
    }

    pub async fn existing_namespace(&self, name: &str) -> Result<Properties> {
        self.namespace(name).await?.ok_or_else(|| Error::NotFound(format!("there is no namespace '{name}'")))
    }

    pub async fn put_namespace(&self, name: &str, properties: &Properties) -> Result<()> {
        if let Some(remote) = &self.elsewhere.catalog {
            return remote.create_namespace(name, properties).await;
        }
        self.namespaces.put(name, properties).await
    }

    /// Tables take no location or storage options from their namespace, so it may not seem to give any.
    pub fn check_namespace_properties(properties: &Properties) -> Result<()> {
        let placement = Placement::new(None, Properties::new(), properties.clone());
        if placement.names_storage() {
            return Err(Error::invalid("a namespace has no location or storage options; give them to each table"));
        }
        placement.check()
    }

    pub async fn delete_namespace(&self, name: &str) -> Result<()> {
        match &self.elsewhere.catalog {
            Some(remote) => remote.drop_namespace(name).await,
            None => self.namespaces.delete(name).await,
        }
    }

    /// The full names of the namespaces directly in this one, in order.
    pub async fn namespaces_in(&self, parent: &str) -> Result<Vec<String>> {
        let mut found = match &self.elsewhere.catalog {
            Some(remote) => remote.list(parent, "list").await?,
            None => self.namespaces.names().await?,
        };
        found.retain(|name| names::namespace_of(name) == parent && names::check_namespace(name).is_ok());
        found.sort();
        Ok(found)
    }

    /// The names directly in a namespace that may be tables, in order.
    pub async fn candidates_in(&self, namespace: &str) -> Result<Vec<String>> {
        let mut found = match &self.elsewhere.catalog {
            Some(remote) => remote.list(namespace, "table/list").await?,
            None => [self.entries.names().await?, self.folders_in(namespace).await?].concat(),
        };
        found.retain(|name| names::namespace_of(name) == namespace);
        Ok(in_order(found))
    }

    /// The names in any namespace that this node may be serving, in order.
    pub async fn candidates(&self) -> Result<Vec<String>> {
        let mut found = self.entries.names().await?;
        if self.elsewhere.catalog.is_none() {
            for namespace in [vec![String::new()], self.namespaces.names().await?].concat() {
                found.extend(self.folders_in(&namespace).await?);
            }
        }
        Ok(in_order(found))
    }

    pub fn is_remote(&self) -> bool {
        self.elsewhere.catalog.is_some()
    }

    async fn folders_in(&self, namespace: &str) -> Result<Vec<String>> {
        let folders = self.store.folders(&Path::from(namespace)).await?;
        Ok(folders.iter().filter_map(|folder| names::at_home(folder.as_ref())).map(str::to_owned).collect())
    }
}

fn in_order(mut tables: Vec<String>) -> Vec<String> {
    tables.retain(|name| names::check_table(name).is_ok());
    tables.sort();
    tables.dedup();
    tables
}
