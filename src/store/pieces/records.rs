//! What the pieces write down for the next serving process. Every later release must read these.
//!
//! | Key | Record | Descriptor |
//! |---|---|---|
//! | `volume` | [`StoreRecord`] | |
//! | `tier/N` | [`SectionRecord`], for each section after the first [`LISTED_SECTIONS`] | |
//! | `piece/N` | [`PieceRecord`] | The piece's memory, if it can outlive the process |
//! | `tails` | | The memory file with the displaced pages |
//! | `reservation/N` | [`PreallocationRecord`] | The file that is preallocated for the piece |
//! | `copy/N/old`, `copy/N/new` | [`CopyRecord`] | Both memories of a piece that is moving |

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::device::{ExportedMemory, Spec};
use crate::records::{RecordStore, Records, is_default};

pub const STORE: &str = "volume";
pub const SECTIONS: &str = "tier";
pub const PIECES: &str = "piece";
pub const DISPLACED_PAGES: &str = "tails";
pub const PREALLOCATIONS: &str = "reservation";
pub const COPIES: &str = "copy";

/// The [`StoreRecord`] lists at most this many sections, since a record's size is limited.
pub const LISTED_SECTIONS: usize = 100;

/// A reset marker: random bytes in device memory. If they read back, the memory has kept its data.
pub type Marker = [u8; 16];

/// Which device something is on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub device: Spec,
    /// Where it came from, if it is parked.
    pub parked_from: Option<Spec>,
}

impl Placement {
    /// The device that it is on when it is not parked.
    pub fn own_device(&self) -> &Spec {
        self.parked_from.as_ref().unwrap_or(&self.device)
    }
}

impl From<Spec> for Placement {
    fn from(device: Spec) -> Self {
        Self { device, parked_from: None }
    }
}

/// What a piece's own memory shows of whether it has kept its contents.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    /// Nothing: the memory holds the whole piece. Memory that is on no GPU needs no evidence.
    #[default]
    None,
    /// Nothing yet: an upgrade has displaced the last page, and has still to write the marker.
    #[serde(rename = "tail-moved")]
    PageDisplaced,
    #[serde(rename = "token")]
    Marker(Marker),
}

/// Where a section's pieces get their memory. A linear store has only `Columns`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SectionRole {
    /// On the disk's own devices.
    #[default]
    Columns,
    Spill,
    /// In a folder. These pieces keep their files for the disk's life.
    #[serde(rename = "reserved-spill")]
    PreallocatedSpill,
    /// Host RAM, for the end of an image or a mirror that has compressed less well than before.
    Overflow,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SectionRecord {
    /// The length of each column. Every section lists them all.
    pub columns: Vec<u64>,
    pub piece_size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: SectionRole,
}

#[derive(Serialize, Deserialize)]
pub struct StoreRecord {
    /// "2", which says that new pieces on a GPU get reset markers. Format 1 has no such field.
    pub format: Option<String>,
    #[serde(flatten)]
    pub first_section: SectionRecord,
    #[serde(rename = "later_tiers", default, skip_serializing_if = "Vec::is_empty")]
    pub later_sections: Vec<SectionRecord>,
    pub stripe_size: u64,
    /// Where each column's new pieces go, and then where they spill. It is empty if all pieces got
    /// their memory at the start.
    pub targets: Vec<Placement>,
    /// The most memory that the pieces take outside the spill.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_limit: Option<u64>,
}

impl StoreRecord {
    /// For one section, with neither targets nor a limit.
    pub fn new(first_section: SectionRecord, stripe_size: u64) -> Self {
        let (later_sections, targets, memory_limit) = Default::default();
        let format = Some("2".into());
        Self { format, first_section, later_sections, stripe_size, targets, memory_limit }
    }

    /// Takes the record out of `records`, and adds the sections that it does not list itself.
    pub fn take(records: &mut Records) -> Result<Self> {
        let mut record: Self =
            records.take_value(STORE)?.context("the store's record is missing")?;
        let later = &mut record.later_sections;
        while let Some(section) = records.take_value(&format!("{SECTIONS}/{}", later.len() + 1))? {
            later.push(section);
        }
        let is_valid = |section: &SectionRecord| section.piece_size.is_power_of_two();
        let are_valid = later.iter().chain([&record.first_section]).all(is_valid);
        ensure!(
            record.stripe_size.is_power_of_two() && are_valid,
            "the store's record has a stripe or piece size that is no power of two"
        );
        let is_known = matches!(record.format.as_deref(), None | Some("1" | "2"));
        ensure!(is_known, "the store's record has an unknown format");
        Ok(record)
    }
}

/// It has no descriptor if the memory ends with its process, or was given up.
#[derive(Serialize, Deserialize)]
pub struct PieceRecord {
    pub placement: Placement,
    #[serde(default, skip_serializing_if = "is_default")]
    pub evidence: Evidence,
    /// The card's count of resets that wiped its VRAM, as it stood when the piece was recorded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub vram_losses: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct PreallocationRecord {
    pub folder: Spec,
}

#[derive(Serialize, Deserialize)]
pub struct CopyRecord {
    pub placement: Placement,
    #[serde(rename = "token")]
    pub marker: Marker,
}

/// The stored form of a record whose descriptor is exported memory.
#[derive(Serialize, Deserialize)]
struct WithExport<T> {
    #[serde(flatten)]
    record: T,
    /// See [`ExportedMemory::detail`].
    detail: u64,
}

pub fn put_export(
    record_store: &RecordStore,
    key: &str,
    record: impl Serialize,
    export: Option<&ExportedMemory>,
) -> Result<()> {
    let stored = WithExport { record, detail: export.map_or(0, |export| export.detail) };
    record_store.put(key, &stored, export.map(|export| export.fd.as_fd()))
}

/// Takes out what [`put_export`] has written under `folder/N`, with each N.
pub fn take_exports<T: DeserializeOwned>(
    records: &mut Records,
    folder: &str,
) -> Result<Vec<(usize, T, Option<ExportedMemory>)>> {
    let mut all = Vec::new();
    for (key, (value, fd)) in records.take_folder(folder).0 {
        let index = key.split('/').next().and_then(|number| number.parse().ok());
        let index = index.with_context(|| format!("'{key}' names no piece"))?;
        let WithExport { record, detail } = serde_json::from_value(value)
            .with_context(|| format!("cannot read the record '{key}'"))?;
        all.push((index, record, fd.map(|fd| ExportedMemory { fd, detail })));
    }
    Ok(all)
}
