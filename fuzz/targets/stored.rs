//! One stored object is replaced and given a correct checksum, and a node then opens and reads the table.

use std::sync::{Arc, LazyLock};

use arrow::ipc::writer::StreamWriter;
use bytes::{Buf, Bytes};
use object_store::path::Path;
use pennon::error::Error;
use pennon::format::dataset::Dataset;
use pennon::format::file::{FileReader, FileWriter};
use pennon::format::ipc;
use pennon::format::shard_manifest::ShardManifest;
use pennon::format::shard_paths::ShardPaths;
use pennon::format::wal::WalCodec;

use super::node::{Node, TABLE};

/// The sample's objects, in the same order in every run.
struct Objects {
    codec: WalCodec,
    /// With its version.
    shard_manifest: (Path, u64),
    /// The base table's and the generation's.
    table_manifests: Vec<Path>,
    /// The last two are not flushed.
    entries: Vec<Path>,
    /// Those of the base table's indexes and key index.
    index_files: Vec<(Path, FileReader)>,
}

static OBJECTS: LazyLock<Objects> = LazyLock::new(|| {
    let node = Node::new();
    node.runtime.block_on(async {
        let store = node.store();
        let latest = async |root: Path| Dataset::latest(store, &root).await.unwrap().unwrap();
        let list = async |folder: Path| {
            Vec::from_iter(store.list(&folder).await.unwrap().into_iter().map(|file| file.location))
        };
        let base = latest(format!("{TABLE}.lance").into()).await;
        let paths = ShardPaths::new(&base.mem_wal_root(), base.shard_ids()[0]);
        let manifests = list(paths.manifests.folder.clone()).await;
        let version = manifests.iter().filter_map(|path| paths.manifests.number(path)).max().unwrap();
        let path = paths.manifests.path(version);
        let manifest = ShardManifest::decode(&store.get(&path).await.unwrap().unwrap(), &path, version).unwrap();
        let generation = latest(paths.root.clone().join(manifest.generations().next().unwrap().name)).await;
        let mut entries = list(paths.wal.folder.clone()).await;
        entries.sort_by_key(|path| paths.wal.number(path));
        let mut index_files = Vec::new();
        for folder in
            base.indexes().iter().map(|index| index.folder.clone()).chain([base.key_index(&base.fragments()[0])])
        {
            for path in list(folder).await {
                index_files.push((path.clone(), FileReader::open(store, &path).await.unwrap()));
            }
        }
        Objects {
            codec: WalCodec::new(Arc::new(base.table_schema().unwrap())),
            shard_manifest: (path, version),
            table_manifests: vec![base.manifest_path(), generation.manifest_path()],
            entries,
            index_files,
        }
    })
});

fn stored(path: &Path) -> Bytes {
    let node = Node::new();
    node.runtime.block_on(node.store().get(path)).unwrap().unwrap()
}

fn node_with(path: &Path, bytes: Vec<u8>) -> Node {
    let node = Node::new();
    node.runtime.block_on(node.store().put(path, bytes)).unwrap();
    node
}

/// Opening a node is slow, so what does not even decode is dropped before that.
fn decodes<T>(outcome: Result<T, Error>) -> bool {
    assert!(!matches!(outcome, Err(Error::Internal(_))), "{:?}", outcome.err());
    outcome.is_ok()
}

/// An input is an entry without its trailer.
pub fn wal_seeds() -> Vec<Vec<u8>> {
    OBJECTS.entries.iter().map(stored).map(|entry| entry[..entry.len() - 8].to_vec()).collect()
}

pub fn wal(input: &[u8]) -> bool {
    let (path, entry) =
        (OBJECTS.entries.last().unwrap(), [input, b"PNW1", &crc32fast::hash(input).to_le_bytes()].concat());
    decodes(OBJECTS.codec.decode(entry.clone().into(), path)) && node_with(path, entry).reads_all()
}

/// The bytes before a shard manifest's checksum.
const CHECKSUM_TAG: [u8; 2] = [0xC5, 0x3E];

/// The first byte of an input says which manifest the rest is.
pub fn manifest_seeds() -> Vec<Vec<u8>> {
    let paths = OBJECTS.table_manifests.iter().chain([&OBJECTS.shard_manifest.0]);
    (0..).zip(paths).map(|(which, path)| [&[which], &stored(path)[..]].concat()).collect()
}

pub fn manifest(input: &[u8]) -> bool {
    let Some((&which, bytes)) = input.split_first() else { return false };
    let sealed = |start: &[u8]| {
        let mut bytes = bytes.to_vec();
        if bytes.starts_with(start)
            && let Some((checksum, rest)) = bytes[start.len()..].split_first_chunk_mut()
        {
            *checksum = crc32fast::hash(rest).to_le_bytes();
        }
        bytes
    };
    if let Some(path) = OBJECTS.table_manifests.get(usize::from(which)) {
        return node_with(path, sealed(b"PENNON\0\x01")).reads_all();
    }
    let ((path, version), bytes) = (&OBJECTS.shard_manifest, sealed(&CHECKSUM_TAG));
    decodes(ShardManifest::decode(&bytes, path, *version)) && node_with(path, bytes).reads_all()
}

/// An input is the number of a file, its rows and metadata as an Arrow stream, and its global buffers after their lengths.
/// Mutations so reach what Pennon makes of the values, and do not end in Lance's decoder.
pub fn index_seeds() -> Vec<Vec<u8>> {
    let seed = async |which: u8, file: &FileReader| {
        let columns: Vec<_> = file.schema().fields.iter().map(|field| field.name.as_str()).collect();
        let mut stream = StreamWriter::try_new(vec![which], &file.schema().as_ref().into()).unwrap();
        if file.rows() > 0 {
            stream.write(&file.read(0..file.rows(), &columns).await.unwrap()).unwrap();
        }
        let mut seed = stream.into_inner().unwrap();
        // Buffer 0 is the schema.
        for number in 1.. {
            let Ok(buffer) = file.global_buffer(number).await else { break };
            seed.extend([&(buffer.len() as u16).to_be_bytes(), &buffer[..]].concat());
        }
        seed
    };
    let node = Node::new();
    (0..).zip(&OBJECTS.index_files).map(|(which, (_, file))| node.runtime.block_on(seed(which, file))).collect()
}

pub fn index(input: &[u8]) -> bool {
    let Some((path, model)) = input.first().and_then(|&which| OBJECTS.index_files.get(usize::from(which))) else {
        return false;
    };
    let limits = ipc::Limits { bytes: 1 << 20, rows: 1 << 16 };
    let fields = arrow::datatypes::Schema::from(model.schema().as_ref()).fields;
    let stream = ipc::read(Bytes::copy_from_slice(&input[1..]), limits).ok();
    let Some(stream) = stream.filter(|stream| stream.schema.fields == fields) else { return false };
    let node = Node::new();
    let written = node.runtime.block_on(async {
        let mut schema = model.schema().as_ref().clone();
        schema.metadata = stream.schema.metadata.clone();
        let mut file = FileWriter::create(node.store(), path, schema, model.version()).await?;
        for batch in &stream.batches {
            file.write(batch).await?;
        }
        let mut buffers = Bytes::copy_from_slice(&stream.trailer);
        while let Ok(len) = buffers.try_get_u16() {
            file.add_global_buffer(buffers.split_to(buffers.len().min(len.into()))).await?;
        }
        file.finish().await
    });
    written.is_ok() && node.reads_all()
}
