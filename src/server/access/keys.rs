//! API keys, as an operator writes them and as a request carries them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use http::HeaderMap;
use http::header::AUTHORIZATION;
use ring::digest::{SHA256, digest};
use tonic::Status;
use uuid::Uuid;

use super::{EVERY_TABLE, Right, Rights};
use crate::cluster::pass;

const SHORTEST_KEY: usize = 16;
const API_KEY: &str = "x-api-key";

/// Keys are found by their hashes, so the time that a look-up takes says nothing about a key.
#[derive(Clone)]
pub struct Keys {
    by_hash: HashMap<Vec<u8>, Arc<Rights>>,
    /// The hash of the first with every right, which the node calls the others with.
    pub(in crate::server) admin: Option<Vec<u8>>,
}

impl Keys {
    /// Entries are `KEY RIGHT[:TABLE]...`, on a line each or between semicolons. A lone key has every right.
    ///
    /// An error never quotes the text, any word of which may be a misplaced key.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim_start().starts_with('#'));
        let entries = lines.flat_map(|(number, line)| line.split(';').map(move |entry| (number, entry.trim())));
        let entries: Vec<(usize, &str)> = entries.filter(|(_, entry)| !entry.is_empty()).collect();
        ensure!(!entries.is_empty(), "there is no key");
        let mut keys = Self { by_hash: HashMap::new(), admin: None };
        for (number, entry) in &entries {
            keys.add(entry, entries.len() == 1).with_context(|| format!("line {number}"))?;
        }
        Ok(keys)
    }

    fn add(&mut self, entry: &str, is_alone: bool) -> anyhow::Result<()> {
        let (key, rights) = entry.split_once(char::is_whitespace).unwrap_or((entry, ""));
        ensure!(key.bytes().all(|byte| byte.is_ascii_graphic()), "a key may have only visible ASCII characters");
        ensure!(key.len() >= SHORTEST_KEY, "an entry starts with its key, of at least {SHORTEST_KEY} characters");
        let rights = match rights {
            "" if is_alone => Rights::all(),
            "" => bail!("a key needs a right after it, such as read, write:docs or admin"),
            _ => Rights(rights.split_whitespace().map(right).collect::<anyhow::Result<_>>()?),
        };
        if rights.patterns(Right::Admin).any(|pattern| pattern == EVERY_TABLE) {
            self.admin.get_or_insert_with(|| hash(key.as_bytes()));
        }
        ensure!(self.by_hash.insert(hash(key.as_bytes()), rights.into()).is_none(), "the key is listed twice");
        Ok(())
    }

    /// Also takes each key's pass for this node.
    pub(in crate::server) fn add_passes(&mut self, node: Uuid) {
        let passes = self.by_hash.iter().map(|(key, rights)| (hash(pass(key, node).as_bytes()), rights.clone()));
        let passes = Vec::from_iter(passes);
        self.by_hash.extend(passes);
    }

    /// For a request that goes on to another node.
    pub(in crate::server) fn exchange_for_passes(headers: &mut HeaderMap, node: Uuid) {
        let passes = sent(headers).map(|key| key.map(|key| pass(&hash(key.trim_ascii()), node)));
        for ((name, scheme), pass) in [("authorization", "Bearer "), (API_KEY, "")].into_iter().zip(passes) {
            headers.remove(name);
            if let Some(pass) = pass {
                headers.insert(name, format!("{scheme}{pass}").parse().expect("it is plain text"));
            }
        }
    }

    pub(in crate::server) fn rights(&self, headers: &HeaderMap) -> Result<Arc<Rights>, Status> {
        let sent = sent(headers);
        let rights = sent.iter().flatten().find_map(|key| self.by_hash.get(&hash(key.trim_ascii())));
        rights.cloned().ok_or_else(|| {
            Status::unauthenticated(match sent {
                [None, None] => "this node needs an API key, and none was sent",
                _ => "this node does not know the API key that was sent",
            })
        })
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Keys({})", self.by_hash.len())
    }
}

fn sent(headers: &HeaderMap) -> [Option<&[u8]>; 2] {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked("bearer ".len()));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
    [bearer, headers.get(API_KEY).map(|value| value.as_bytes())]
}

fn hash(key: &[u8]) -> Vec<u8> {
    digest(&SHA256, key).as_ref().to_vec()
}

fn right(word: &str) -> anyhow::Result<(Right, String)> {
    let (name, pattern) = word.split_once(':').unwrap_or((word, EVERY_TABLE));
    let right = [Right::Read, Right::Write, Right::Admin].into_iter().find(|right| right.to_string() == name);
    let right = right.context("a right is read, write or admin, optionally followed by :TABLE")?;
    ensure!(
        !pattern.is_empty() && !pattern.strip_suffix('*').unwrap_or(pattern).contains(['*', ',', ':']),
        "a right names one table, or a prefix followed by *"
    );
    Ok((right, pattern.to_owned()))
}
