//! The calls on names: the life cycle of tables, and namespaces.

use std::collections::HashMap;
use std::sync::Arc;

use pennon_client::proto;

use super::access::{Caller, Right};
use super::convert;
use crate::error::Result;
use crate::runtime::compute_if_large;
use crate::table::{Catalog, Files, Mode, Placement, Properties, Site};

impl Caller {
    /// The catalog, for giving this name this placement. A location could be that of any table.
    pub fn placing(&self, table: &str, placement: &Placement) -> Result<&Arc<Catalog>> {
        let catalog = self.catalog(table, Right::Admin)?;
        if placement.names_storage() { self.whole_catalog(Right::Admin) } else { Ok(catalog) }
    }

    /// The full names of the namespaces in this one that the caller may look into.
    pub async fn namespaces_in(&self, parent: &str) -> Result<Vec<String>> {
        let mut names = self.looking_into(parent)?.namespaces_in(parent).await?;
        names.retain(|name| self.looking_into(name).is_ok());
        Ok(names)
    }

    /// The full names of the tables in a namespace that the caller may read.
    pub async fn tables_in(&self, namespace: &str, include_declared: bool) -> Result<Vec<String>> {
        let mut names = self.looking_into(namespace)?.tables_in(namespace, include_declared).await?;
        names.retain(|name| self.may(name, Right::Read));
        Ok(names)
    }
}

pub(super) async fn create(caller: Caller, mut request: proto::CreateTableRequest) -> Result<proto::TableInfo> {
    let (name, mode, placement) = (request.table.clone(), mode(request.mode()), placement(request.placement.take()));
    let catalog = caller.placing(&name, &placement)?;
    if let Some(arrow) = request.trial.take() {
        let bytes = if arrow.is_empty() { 0 } else { caller.make_room(&arrow).await?.bytes };
        let (definition, budget) = (convert::definition(request)?, caller.budget().clone());
        let rows = Some(arrow).filter(|arrow| !arrow.is_empty());
        let schema =
            compute_if_large(bytes, move || definition.try_out(rows.map(convert::batch).transpose()?, &budget));
        return Ok(proto::TableInfo { schema: convert::schema_message(&schema.await?)?, ..Default::default() });
    }
    let (table, is_new) = catalog.create_at(&name, convert::definition(request)?, placement, mode).await?;
    Ok(proto::TableInfo { is_new, ..convert::table_info(&table)? })
}

pub(super) async fn register(caller: Caller, request: proto::RegisterTableRequest) -> Result<proto::TableInfo> {
    let (mode, placement) = (mode(request.mode()), placement(request.placement));
    let catalog = caller.placing(&request.table, &placement)?;
    let adoption = convert::adoption(&request.adoption.unwrap_or_default());
    catalog.register(&request.table, placement, mode, Some(adoption.clone())).await?;
    convert::table_info(&*catalog.adopt(&request.table, adoption).await?)
}

pub(super) async fn deregister(caller: Caller, name: &str) -> Result<proto::TableEntry> {
    let (site, _) = caller.catalog(name, Right::Admin)?.remove(name, Files::Keep).await?;
    Ok(entry(name, site, true))
}

pub(super) async fn describe(caller: Caller, name: &str) -> Result<proto::TableEntry> {
    let found = caller.catalog(name, Right::Read)?.describe(name).await?;
    let external = found.is_external();
    Ok(entry(name, found.site, external))
}

pub(super) async fn create_namespace(
    caller: Caller,
    request: proto::CreateNamespaceRequest,
) -> Result<proto::NamespaceInfo> {
    let (mode, name) = (mode(request.mode()), request.namespace);
    caller.governing(&name)?.create_namespace(&name, request.properties.into_iter().collect(), mode).await?;
    describe_namespace(caller, name).await
}

pub(super) async fn describe_namespace(caller: Caller, namespace: String) -> Result<proto::NamespaceInfo> {
    Ok(proto::NamespaceInfo {
        properties: unordered(caller.looking_into(&namespace)?.namespace(&namespace).await?),
        namespaces: caller.namespaces_in(&namespace).await?,
        tables: caller.tables_in(&namespace, true).await?,
        namespace,
    })
}

fn mode(mode: proto::Mode) -> Mode {
    match mode {
        proto::Mode::Create => Mode::Create,
        proto::Mode::ExistOk => Mode::ExistOk,
        proto::Mode::Overwrite => Mode::Overwrite,
    }
}

fn placement(given: Option<proto::Placement>) -> Placement {
    let proto::Placement { location, storage_options, properties } = given.unwrap_or_default();
    let location = Some(location).filter(|location| !location.is_empty());
    Placement::new(location, storage_options.into_iter().collect(), properties.into_iter().collect())
}

fn entry(name: &str, site: Site, external: bool) -> proto::TableEntry {
    proto::TableEntry {
        table: name.to_owned(),
        storage_options: unordered(site.storage_options()),
        properties: unordered(site.properties),
        location: site.location,
        external,
    }
}

fn unordered(properties: Properties) -> HashMap<String, String> {
    properties.into_iter().collect()
}
