//! Where a shard's objects lie, in Lance's MemWAL layout.

use object_store::path::Path;
use uuid::Uuid;

#[derive(Debug, Clone)]
pub struct ShardPaths {
    pub id: Uuid,
    pub root: Path,
    pub manifests: Numbered,
    pub wal: Numbered,
    pub notes: Path,
}

impl ShardPaths {
    pub fn new(mem_wal_root: &Path, id: Uuid) -> Self {
        let root = mem_wal_root.clone().join(id.to_string());
        Self {
            id,
            manifests: Numbered { folder: root.clone().join("manifest"), extension: ".binpb" },
            wal: Numbered { folder: root.clone().join("wal"), extension: ".arrow" },
            notes: root.clone().join("notes"),
            root,
        }
    }

    /// The folder of the shard's table.
    pub fn table(&self) -> Path {
        self.root.parent().and_then(|mem_wal| mem_wal.parent()).unwrap_or_default()
    }

    pub fn version_hint(&self) -> Path {
        self.manifests.folder.clone().join("version_hint.json")
    }

    /// A name that no other try at writing this generation has.
    pub fn generation_name(number: u64, random: Uuid) -> String {
        format!("{:08x}_gen_{number}", random.as_fields().0)
    }

    pub fn notes_name(epoch: u64, random: Uuid) -> String {
        format!("{epoch}_{}.lance", random.simple())
    }

    /// The epoch of the owner that wrote a file of notes.
    pub fn notes_epoch(name: &str) -> Option<u64> {
        name.split_once('_')?.0.parse().ok()
    }

    pub fn generation_number(name: &str) -> Option<u64> {
        name.split_once("_gen_")?.1.parse().ok()
    }
}

/// A folder of objects named by a number's 64 binary digits, lowest first.
#[derive(Debug, Clone)]
pub struct Numbered {
    pub folder: Path,
    extension: &'static str,
}

impl Numbered {
    pub fn path(&self, number: u64) -> Path {
        self.folder.clone().join(format!("{:064b}{}", number.reverse_bits(), self.extension))
    }

    pub fn number(&self, path: &Path) -> Option<u64> {
        let digits = path.filename()?.strip_suffix(self.extension).filter(|digits| digits.len() == 64)?;
        u64::from_str_radix(digits, 2).ok().map(u64::reverse_bits)
    }
}
