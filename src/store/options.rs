//! Lance's storage options, and the environment variables that stand in for them.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::{HeaderMap, HeaderName};
use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;
use object_store::{ClientOptions, RetryConfig};

const HEADER_PREFIX: &str = "headers.";
const MAX_RETRIES: &str = "client_max_retries";
const RETRY_SECONDS: &str = "client_retry_timeout";
pub(super) const AWS_PROFILE: &str = "aws_profile";
pub(super) const AWS_PROVIDER: &str = "aws_provider_scheme";
pub(super) const GOOGLE_TOKEN: &str = "google_storage_token";
/// The options that are read here and not by a cloud's client, and the variables that stand in for them.
const OWN: [(&str, &str); 5] = [
    (MAX_RETRIES, "OBJECT_STORE_CLIENT_MAX_RETRIES"),
    (RETRY_SECONDS, "OBJECT_STORE_CLIENT_RETRY_TIMEOUT"),
    (AWS_PROFILE, "AWS_PROFILE"),
    (AWS_PROVIDER, "AWS_PROVIDER_SCHEME"),
    (GOOGLE_TOKEN, "GOOGLE_STORAGE_TOKEN"),
];
/// How the options begin that tune Lance's own reader. One set of options can then serve both programs.
const IGNORED: [&str; 6] =
    ["block_size", "download_retry_count", "use_opendal", "expires_at_millis", "refresh_offset_millis", "lance_"];

/// Keys are in lower case.
#[derive(Clone, Default, PartialEq)]
pub struct StorageOptions(BTreeMap<String, String>);

impl FromIterator<(String, String)> for StorageOptions {
    fn from_iter<T: IntoIterator<Item = (String, String)>>(options: T) -> Self {
        Self(options.into_iter().map(|(key, value)| (key.to_ascii_lowercase(), value)).collect())
    }
}

impl std::fmt::Debug for StorageOptions {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}

impl StorageOptions {
    /// From `KEY=VALUE` arguments. An error quotes none, since one may be a stray secret.
    pub fn parse(arguments: &[String]) -> Result<Self> {
        let split = |argument: &String| argument.split_once('=').map(|(key, value)| (key.into(), value.into()));
        arguments.iter().map(split).collect::<Option<_>>().context("a storage option is written KEY=VALUE")
    }

    /// Refuses a key that no store knows: a misspelt endpoint would send the tables somewhere else.
    pub(super) fn check(&self) -> Result<()> {
        for key in self.0.keys() {
            let is_known = key.parse::<AmazonS3ConfigKey>().is_ok()
                || key.parse::<AzureConfigKey>().is_ok()
                || key.parse::<GoogleConfigKey>().is_ok()
                || OWN.iter().any(|(own, _)| own == key)
                || IGNORED.iter().chain(&[HEADER_PREFIX]).any(|start| key.starts_with(start));
            let is_name = key.bytes().all(|byte| byte.is_ascii_lowercase() || b"_-.123".contains(&byte));
            ensure!(is_known || is_name, "a storage option is written KEY=VALUE");
            ensure!(is_known, "'{key}' is not a storage option");
        }
        Ok(())
    }

    /// One of `OWN`.
    pub(super) fn own(&self, key: &str) -> Option<String> {
        let variable = || OWN.iter().find(|(own, _)| *own == key).and_then(|(_, name)| std::env::var(name).ok());
        self.0.get(key).cloned().or_else(variable)
    }

    /// Those that a cloud's client knows.
    pub(super) fn given<K: FromStr + Eq + Hash>(&self) -> HashMap<K, String> {
        self.0.iter().filter_map(|(key, value)| Some((key.parse().ok()?, value.clone()))).collect()
    }

    /// As `given`, over the variables that start with `prefix`. Credentials come from one of the two,
    /// so that a key is never sent with the token of another.
    pub(super) fn with_variables<K: FromStr + Eq + Hash + AsRef<str>>(&self, prefix: &str) -> HashMap<K, String> {
        let given = self.given::<K>();
        let has_credentials = given.keys().any(|key| is_credential(key.as_ref())) || self.0.contains_key(AWS_PROFILE);
        let mut all = variables().filter(|(name, _)| name.starts_with(prefix)).collect::<Self>().given::<K>();
        all.retain(|key, _| !(has_credentials && is_credential(key.as_ref())));
        all.extend(given);
        all
    }

    pub(super) fn client(&self) -> Result<ClientOptions> {
        let mut headers = HeaderMap::new();
        for (name, value) in self.0.iter().filter_map(|(key, value)| Some((key.strip_prefix(HEADER_PREFIX)?, value))) {
            let (Ok(header), Ok(value)) = (HeaderName::from_str(name), value.parse()) else {
                bail!("'{HEADER_PREFIX}{name}' is not a valid header");
            };
            headers.insert(header, value);
        }
        Ok(ClientOptions::new().with_default_headers(headers))
    }

    pub(super) fn retry(&self) -> Result<RetryConfig> {
        let number = |key| {
            let number = self.own(key).map(|value| value.parse::<u32>()).transpose();
            number.with_context(|| format!("'{key}' is not a whole number"))
        };
        let usual = RetryConfig::default();
        Ok(RetryConfig {
            max_retries: number(MAX_RETRIES)?.map_or(usual.max_retries, |retries| retries as usize),
            retry_timeout: number(RETRY_SECONDS)?
                .map_or(usual.retry_timeout, |limit| Duration::from_secs(limit.into())),
            ..usual
        })
    }

    /// Whether S3 is asked to encrypt what is put. The other clouds' clients have no such option.
    pub(super) fn encrypts(&self) -> bool {
        self.with_variables::<AmazonS3ConfigKey>("AWS_").keys().any(|key| key.as_ref() == "aws_server_side_encryption")
    }

    /// What must not be shown of these options, and of the clouds' and proxies' variables.
    pub(super) fn secrets(&self) -> Vec<String> {
        let is_read = |name: &str| {
            ["aws_", "azure_", "google_"].iter().any(|cloud| name.starts_with(cloud)) || name.ends_with("_proxy")
        };
        let variables = variables().map(|(name, value)| (name.to_ascii_lowercase(), value));
        let mut secrets = Vec::new();
        for (key, value) in variables.filter(|(name, _)| is_read(name)).chain(self.0.clone()) {
            // The password of a URL, and the signature in its query or in an Azure SAS.
            let user = value.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
            secrets.extend(user.and_then(|(user, _)| user.split_once(':')).map(|(_, password)| password.to_owned()));
            let query = value.split_once('?').map(|(_, query)| query).or(key.contains("sas").then_some(&value));
            for (name, part) in query.into_iter().flat_map(|query| url::form_urlencoded::parse(query.as_bytes())) {
                secrets.extend(is_secret(&name.to_ascii_lowercase()).then(|| part.into_owned()));
            }
            secrets.extend(query.map(str::to_owned));
            secrets.extend((is_secret(&key) || key.starts_with(HEADER_PREFIX)).then_some(value));
        }
        secrets
    }
}

/// The environment, without what is not text.
pub(super) fn variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

fn is_secret(key: &str) -> bool {
    let mut words = key.split(['_', '-']);
    words.any(|word| ["key", "secret", "token", "password", "sig", "signature"].contains(&word))
        && !["_file", "_enabled", "_url", "skip_signature", "kms_key_id"].iter().any(|end| key.ends_with(end))
}

/// A key that encrypts objects is secret, but says nothing of who is calling.
fn is_credential(key: &str) -> bool {
    is_secret(key) && !key.contains("sse_") && !key.contains("encryption") || key.contains("service_account")
}
