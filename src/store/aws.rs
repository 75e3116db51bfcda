//! S3, with the region, endpoint and credentials that Amazon's own tools would find.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_trait::async_trait;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential, resolve_bucket_region};
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, Profile, SharedConfig};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, ProvideCredential, SigningCredential, StaticEnv};
use tokio::sync::Mutex;

use super::options::{AWS_PROFILE, AWS_PROVIDER, StorageOptions, variables};
use crate::secrets::{self, Hidden};

/// Keys that do not say when they expire are looked up again after this, since their file may be rewritten.
const REREAD_AFTER: Duration = Duration::from_secs(300);
/// While keys that could not be renewed still work, requests do not each wait for another try.
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Away from Amazon's machines, nothing answers at the address of the instance's credentials.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const NONE_FOUND: &str = "found no AWS credentials in the storage options, the AWS_* variables, the profile, \
                          or the role of the pod, task or instance";

pub(super) async fn builder(bucket: &str, options: &StorageOptions) -> Result<AmazonS3Builder> {
    let mut config = options.with_variables::<Key>("AWS_");
    let given = options.given::<Key>();
    if given.contains_key(&Key::Endpoint) && !given.contains_key(&Key::S3Endpoint) {
        config.remove(&Key::S3Endpoint);
    }
    let context = context(&config, options)?;
    let profile = SharedConfig::new().load(&context).await?;
    if let Some(endpoint) = profile.endpoint_url() {
        config.entry(Key::Endpoint).or_insert_with(|| endpoint.into());
    }
    if bucket.ends_with("--x-s3") {
        config.entry(Key::S3Express).or_insert_with(|| "true".into());
    }
    let mut client = options.client()?;
    for (key, value) in &config {
        if let Key::Client(key) = key {
            client = client.with_config(*key, value);
        }
    }
    if !config.contains_key(&Key::Region) {
        let is_amazon = !config.contains_key(&Key::Endpoint) && !config.contains_key(&Key::S3Endpoint);
        let found = if is_amazon { resolve_bucket_region(bucket, &client).await.ok() } else { None };
        config.extend(found.or(profile.region().map(Into::into)).map(|region| (Key::Region, region)));
    }
    let has_keys = config.contains_key(&Key::AccessKeyId) || config.contains_key(&Key::SecretAccessKey);
    let builder = AmazonS3Builder::new().with_client_options(client).with_bucket_name(bucket);
    let builder = config.into_iter().fold(builder, |builder, (key, value)| match key {
        Key::Bucket => builder,
        _ => builder.with_config(key, value),
    });
    Ok(match sources(has_keys, options, &context, &profile)? {
        Some(sources) => builder.with_credentials(Arc::new(Chain { sources, context, held: Mutex::default() })),
        None => builder,
    })
}

/// The sources of credentials read only variables, so the options are handed to them as such.
fn context(config: &HashMap<Key, String>, options: &StorageOptions) -> Result<Context> {
    let name = |key: &Key| match key {
        Key::MetadataEndpoint => "AWS_EC2_METADATA_SERVICE_ENDPOINT".into(),
        _ => key.as_ref().to_ascii_uppercase(),
    };
    let envs = variables()
        .chain(config.iter().map(|(key, value)| (name(key), value.clone())))
        .chain(options.own(AWS_PROFILE).map(|profile| ("AWS_PROFILE".into(), profile)));
    let client = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(REQUEST_TIMEOUT).build()?;
    Ok(Context::new()
        .with_env(StaticEnv { home_dir: std::env::home_dir(), envs: envs.collect() })
        .with_file_read(reqsign_file_read_tokio::TokioFileRead)
        .with_command_execute(reqsign_command_execute_tokio::TokioCommandExecute)
        .with_http_send(reqsign_http_send_reqwest::ReqwestHttpSend::new(client)))
}

/// Where to look for credentials, unless keys are given. A source that is set up and fails is the
/// last one tried, or the node would go on under the machine's identity.
fn sources(
    has_keys: bool,
    options: &StorageOptions,
    context: &Context,
    profile: &Profile,
) -> Result<Option<DefaultCredentialProvider>> {
    let all = DefaultCredentialProvider::builder().no_env();
    let in_profile = ["aws_access_key_id", "role_arn", "credential_process", "sso_session", "sso_start_url"];
    let in_profile = in_profile.iter().any(|key| profile.get(key).is_some());
    let is_set = |name: &str| context.env_var(name).is_some();
    let sources = match options.own(AWS_PROVIDER).as_deref() {
        None | Some("token") if has_keys => return Ok(None),
        Some("ecs") => all.no_profile().no_sso().no_process().no_web_identity().no_imds(),
        Some("irsa") => all.no_profile().no_sso().no_process().no_ecs().no_imds(),
        Some(_) => bail!("'{AWS_PROVIDER}' is 'ecs', 'irsa', or 'token' with an access key"),
        None if in_profile => all.no_web_identity().no_ecs().no_imds(),
        None if profile.name() != "default" && profile.get("region").is_none() => {
            bail!("there is no AWS profile '{}' with credentials or a region", profile.name())
        }
        None if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") => all.no_ecs().no_imds(),
        None if is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") || is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI") => {
            all.no_imds()
        }
        None => all,
    };
    Ok(Some(sources.build()))
}

#[derive(Debug)]
struct Chain {
    sources: DefaultCredentialProvider,
    context: Context,
    held: Mutex<Option<Held>>,
}

#[derive(Debug)]
struct Held {
    found: Credential,
    asked: Instant,
    _hidden: Hidden,
}

impl Held {
    fn works(&self) -> bool {
        self.found.is_valid_at(Timestamp::now())
    }

    fn is_due(&self) -> bool {
        let age = self.asked.elapsed();
        let is_ending = if self.found.expires_in.is_some() { !self.found.is_valid() } else { age > REREAD_AFTER };
        !self.works() || is_ending && age > RETRY_AFTER
    }
}

#[async_trait]
impl CredentialProvider for Chain {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let mut held = self.held.lock().await;
        if held.as_ref().is_none_or(Held::is_due) {
            match (self.sources.provide_credential(&self.context).await, held.as_mut()) {
                (Ok(Some(found)), _) => {
                    let keys = [found.access_key_id.clone(), found.secret_access_key.clone()];
                    let _hidden = secrets::hide(keys.into_iter().chain(found.session_token.clone()));
                    *held = Some(Held { found, asked: Instant::now(), _hidden });
                }
                (_, Some(old)) if old.works() => old.asked = Instant::now(),
                (failed, _) => {
                    let source = failed.err().map_or(NONE_FOUND.into(), |error| format!("{NONE_FOUND}: {error}"));
                    return Err(object_store::Error::Generic { store: "S3", source: source.into() });
                }
            }
        }
        let found = held.as_ref().expect("it was found above, or earlier").found.clone();
        let (key_id, secret_key, token) = (found.access_key_id, found.secret_access_key, found.session_token);
        Ok(Arc::new(AwsCredential { key_id, secret_key, token }))
    }
}
