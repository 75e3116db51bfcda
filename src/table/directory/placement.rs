//! What a user says about where a table lies, and how its secrets stay out of the store.
//!
//! Whoever can read a table can read the store. So a storage option is either known to be harmless,
//! or names one of the node's environment variables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub type Properties = BTreeMap<String, String>;

/// Of the location, the storage options and the properties together.
const MAX_BYTES: usize = 64 << 10;
/// Gravitino gives a table's storage options as properties with this prefix.
const STORAGE_PROPERTY: &str = "lance.storage.";
const LOCATION_PROPERTY: &str = "location";
const VARIABLE: &str = "env:";
/// The node's other variables, such as its API keys, are not for tables to use.
const VARIABLE_PREFIX: &str = "PENNON_SECRET_";
const PROVIDERS: [&str; 4] = ["aws_", "azure_storage_", "azure_", "google_"];
const HARMLESS: [&str; 13] = [
    "account_name",
    "allow_http",
    "connect_timeout",
    "default_region",
    "endpoint",
    "endpoint_url",
    "region",
    "request_payer",
    "s3_express",
    "server_side_encryption",
    "timeout",
    "use_emulator",
    "virtual_hosted_style_request",
];

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The table's own folder, as a URL, an absolute path, or a path in the node's store.
    pub location: Option<String>,
    pub storage_options: Properties,
    pub properties: Properties,
}

impl Placement {
    /// Takes a location and storage options from among the properties too.
    pub fn new(location: Option<String>, mut storage_options: Properties, given: Properties) -> Self {
        let mut properties = Properties::new();
        for (name, value) in given {
            match name.strip_prefix(STORAGE_PROPERTY) {
                Some(option) => drop(storage_options.entry(option.to_owned()).or_insert(value)),
                None => drop(properties.insert(name, value)),
            }
        }
        Self { location: location.or(properties.remove(LOCATION_PROPERTY)), storage_options, properties }
    }

    /// Whether this could reach files that are not the table's own, which only an admin of every table may.
    pub fn names_storage(&self) -> bool {
        self.location.is_some() || !self.storage_options.is_empty()
    }

    pub(super) fn check(&self) -> Result<()> {
        if serde_json::to_vec(self).map_err(Error::internal)?.len() > MAX_BYTES {
            return Err(Error::TooLarge(format!("properties and storage options are limited to {MAX_BYTES} bytes")));
        }
        if self.location.as_deref().is_some_and(has_secret) {
            return Err(Error::invalid("a location cannot hold a password or a query; use storage options"));
        }
        let is_exposed = |(name, value): &(&String, &String)| !value.starts_with(VARIABLE) && !is_harmless(name, value);
        match self.storage_options.iter().find(is_exposed) {
            Some((name, _)) => Err(Error::Invalid(format!(
                "storage option '{name}' may be a secret, and none is kept in the store: put it in a variable of the \
                 node's environment, and give its value as {VARIABLE}{VARIABLE_PREFIX}NAME"
            ))),
            None => Ok(()),
        }
    }

    /// The storage options, with the variables read.
    pub(super) fn revealed_options(&self) -> Result<Properties> {
        let reveal = |(name, value): (&String, &String)| {
            let Some(variable) = value.strip_prefix(VARIABLE) else { return Ok((name.clone(), value.clone())) };
            let secret = variable.starts_with(VARIABLE_PREFIX).then(|| std::env::var(variable).ok()).flatten();
            secret.map(|secret| (name.clone(), secret)).ok_or_else(|| {
                Error::Invalid(format!(
                    "storage option '{name}' must name a variable that starts with {VARIABLE_PREFIX} and is set on the node"
                ))
            })
        };
        self.storage_options.iter().map(reveal).collect()
    }
}

/// Whether any reader of the table may see this storage option.
pub(super) fn is_harmless(name: &str, value: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let bare = PROVIDERS.iter().find_map(|provider| name.strip_prefix(provider)).unwrap_or(&name);
    HARMLESS.contains(&bare) && !value.starts_with(VARIABLE) && !has_secret(value)
}

/// Azure's URLs name a container where others name a user, so only a password counts.
fn has_secret(text: &str) -> bool {
    url::Url::parse(text).is_ok_and(|url| url.password().is_some() || url.query().is_some())
}
