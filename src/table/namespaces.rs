//! Namespaces, which group tables and other namespaces. The root one has the empty name.

use std::sync::Arc;

use super::catalog::those;
use super::directory::{Directory, Properties};
use super::{Catalog, Files, Mode, names};
use crate::error::{Error, Result};

impl Catalog {
    /// Returns its properties. Only an empty namespace can be overwritten.
    pub async fn create_namespace(&self, name: &str, properties: Properties, mode: Mode) -> Result<Properties> {
        names::check_namespace(name)?;
        Directory::check_namespace_properties(&properties)?;
        let _naming = self.naming.write().await;
        match (self.directory.namespace(name).await?, mode) {
            (Some(_), Mode::Create) => return Err(Error::AlreadyExists(format!("namespace '{name}' already exists"))),
            (Some(kept), Mode::ExistOk) => return Ok(kept),
            (Some(_), Mode::Overwrite) => self.delete_empty_namespace(name).await?,
            (None, _) => drop(self.directory.existing_namespace(names::namespace_of(name)).await?),
        }
        self.directory.put_namespace(name, &properties).await?;
        Ok(properties)
    }

    pub async fn namespace(&self, name: &str) -> Result<Properties> {
        names::check_namespace(name)?;
        self.directory.existing_namespace(name).await
    }

    /// The full names of the namespaces directly in this one, in order.
    pub async fn namespaces_in(&self, parent: &str) -> Result<Vec<String>> {
        self.namespace(parent).await?;
        self.directory.namespaces_in(parent).await
    }

    /// A namespace and all those below it, each after its parent.
    pub async fn namespaces_from(&self, top: &str) -> Result<Vec<String>> {
        self.namespace(top).await?;
        let (mut all, mut next) = (vec![top.to_owned()], 0);
        while let Some(parent) = all.get(next) {
            all.extend(self.directory.namespaces_in(&parent.clone()).await?);
            next += 1;
        }
        Ok(all)
    }

    /// The full names of the tables directly in a namespace, in order, whether or not Pennon has served them yet.
    /// One that cannot be read is listed too.
    pub async fn tables_in(&self, namespace: &str, include_declared: bool) -> Result<Vec<String>> {
        self.namespace(namespace).await?;
        let is_listed = |name: String| async move {
            let is_known = self.open.read().contains_key(&name) || include_declared && self.directory.is_remote();
            is_known
                || self.find(&name).await.map_or(true, |found| {
                    found.is_some_and(|found| found.exists() && (include_declared || found.dataset().is_some()))
                })
        };
        Ok(those(self.directory.candidates_in(namespace).await?, is_listed).await)
    }

    /// With `cascade`, first drops what it holds, as `drop_table` does: external tables keep their files.
    pub async fn drop_namespace(self: &Arc<Self>, name: &str, cascade: bool) -> Result<()> {
        check_not_root(name)?;
        let mut doomed = self.namespaces_from(name).await?;
        doomed.truncate(if cascade { usize::MAX } else { 1 });
        for namespace in doomed.iter().rev() {
            for table in if cascade { self.tables_in(namespace, true).await? } else { Vec::new() } {
                self.remove(&table, Files::KeepIfExternal).await?;
            }
            let _naming = self.naming.write().await;
            self.delete_empty_namespace(namespace).await?;
        }
        Ok(())
    }

    async fn delete_empty_namespace(&self, name: &str) -> Result<()> {
        check_not_root(name)?;
        let held = [self.tables_in(name, true).await?, self.directory.namespaces_in(name).await?].concat();
        if let Some(first) = held.first() {
            return Err(Error::Invalid(format!("namespace '{name}' is not empty: it holds '{first}'")));
        }
        self.directory.delete_namespace(name).await
    }
}

fn check_not_root(name: &str) -> Result<()> {
    if name.is_empty() { Err(Error::invalid("the root namespace always exists")) } else { Ok(()) }
}
