//! The bytes of one manifest.
//!
//! Lance finds each section by its offset, so it never reads what lies between them:
//!
//! ```text
//! SEAL, CRC32 of all that follows | indexes | transaction | SEAL | manifest | footer
//! ```
//!
//! The seal is there twice so that damage to one cannot make the file pass for another program's,
//! which has no checksum.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use lance_table::format::{IndexMetadata, MAGIC, MAJOR_VERSION, MINOR_VERSION, Manifest, WriterVersion, pb};
use object_store::path::Path;
use prost::Message;

use crate::error::{Error, Result};
use crate::runtime;

const SEAL: &[u8; 8] = b"PENNON\0\x01";
const HEADER_BYTES: usize = SEAL.len() + 4;
const FOOTER_BYTES: usize = 16;

#[derive(Debug, Clone)]
pub(super) struct ManifestFile {
    pub manifest: Arc<Manifest>,
    pub indexes: Vec<IndexMetadata>,
    pub bytes: Bytes,
}

impl ManifestFile {
    /// The transaction's random id makes the bytes differ from those of any other commit.
    pub fn encode(mut manifest: Manifest, indexes: Vec<IndexMetadata>, operation: pb::transaction::Operation) -> Self {
        let transaction = pb::Transaction {
            read_version: manifest.version - 1,
            uuid: runtime::new_id().to_string(),
            operation: Some(operation),
            ..Default::default()
        };
        let section = pb::IndexSection { indices: indexes.iter().map(Into::into).collect() };
        let mut bytes = [SEAL.as_slice(), &[0; 4]].concat();
        manifest.index_section = Some(append(&mut bytes, &section));
        manifest.transaction_section = Some(append(&mut bytes, &transaction));
        manifest.set_timestamp(runtime::now().timestamp_nanos_opt().unwrap_or_default() as u128);
        manifest.writer_version = Some(WriterVersion {
            library: "pennon".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            prerelease: None,
            build_metadata: None,
        });
        let mut message = pb::Manifest::from(&manifest);
        // Lance 11 and older look for the transaction here, and know every operation that Pennon uses.
        message.transaction_section_deprecated = message.transaction_section;
        bytes.extend(SEAL);
        let position = append(&mut bytes, &message) as u64;
        bytes.extend(
            [&position.to_le_bytes()[..], &MAJOR_VERSION.to_le_bytes(), &MINOR_VERSION.to_le_bytes(), MAGIC].concat(),
        );
        let checksum = crc32fast::hash(&bytes[HEADER_BYTES..]);
        bytes[SEAL.len()..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
        Self { manifest: Arc::new(manifest), indexes, bytes: bytes.into() }
    }

    pub fn decode(path: &Path, bytes: Bytes) -> Result<Self> {
        Self::parse(bytes).map_err(|reason| Error::damaged(path, format!("{reason:#}")))
    }

    fn parse(bytes: Bytes) -> anyhow::Result<Self> {
        let footer = bytes.last_chunk::<FOOTER_BYTES>().filter(|footer| footer.ends_with(MAGIC));
        let position = footer.and_then(|footer| footer.first_chunk()).context("it does not end as a manifest does")?;
        let position = u64::from_le_bytes(*position) as usize;
        if bytes.starts_with(SEAL) || bytes.get(..position).is_some_and(|before| before.ends_with(SEAL)) {
            let checksum = crc32fast::hash(&bytes[HEADER_BYTES..]).to_le_bytes();
            ensure!(bytes[..HEADER_BYTES] == [SEAL.as_slice(), &checksum].concat(), "its checksum does not match");
        }
        let manifest = Manifest::try_from(section::<pb::Manifest>(&bytes, position)?)?;
        let indexes = manifest.index_section.map(|at| section::<pb::IndexSection>(&bytes, at)).transpose()?;
        let indexes = indexes.unwrap_or_default().indices.into_iter().map(IndexMetadata::try_from);
        Ok(Self { indexes: indexes.collect::<Result<_, _>>()?, manifest: Arc::new(manifest), bytes })
    }

    /// What the commit says it did, if it says so here and in terms that this version of Lance knows.
    pub fn operation(&self) -> Option<pb::transaction::Operation> {
        section::<pb::Transaction>(&self.bytes, self.manifest.transaction_section?).ok()?.operation
    }
}

/// Appends a message after its length, and returns where that starts.
fn append(bytes: &mut Vec<u8>, message: &impl Message) -> usize {
    let (position, message) = (bytes.len(), message.encode_to_vec());
    bytes.extend((message.len() as u32).to_le_bytes());
    bytes.extend(message);
    position
}

fn section<M: Message + Default>(bytes: &[u8], position: usize) -> anyhow::Result<M> {
    let message = bytes.get(position..).and_then(<[u8]>::split_first_chunk);
    let message = message.and_then(|(length, rest)| rest.get(..u32::from_le_bytes(*length) as usize));
    Ok(M::decode(message.context("a section runs past its end")?)?)
}
