//! What a volume writes down for the next serving process. Every later release must read these.
//!
//! | Key | Record | Descriptor |
//! |---|---|---|
//! | `volume` | [`VolumeRecord`] | |
//! | `tier/N` | [`TierRecord`], for each tier after the first [`LISTED_TIERS`] | |
//! | `piece/N` | [`PieceRecord`] | The piece's memory, if it can outlive the process |
//! | `tails` | | The memory file with the pieces' tails. Not in format 1 |
//! | `journal` | | The memory file of `sys::journal`. Not in format 1 |
//! | `seal/DEVICE` | [`SealRecord`] | The seal's memory. Only for pieces of format 1 |

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::device::{Export, Spec};
use crate::records::{RecordStore, Records, is_default};

const VOLUME: &str = "volume";
const TIERS: &str = "tier";
const PIECES: &str = "piece";
const TAILS: &str = "tails";
const JOURNAL: &str = "journal";
const SEALS: &str = "seal";

/// The volume's own record lists at most this many tiers, since a record's size is limited.
pub const LISTED_TIERS: usize = 100;

/// Random bytes in device memory. If they read back, that memory has kept its contents.
pub type Token = [u8; 16];

/// Which device something is on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub device: Spec,
    /// Where it came from, if it is in RAM only for a while.
    pub parked_from: Option<Spec>,
}

impl Placement {
    /// Where it is when it is not parked.
    pub fn own_device(&self) -> &Spec {
        self.parked_from.as_ref().unwrap_or(&self.device)
    }
}

impl From<Spec> for Placement {
    fn from(device: Spec) -> Self {
        Self { device, parked_from: None }
    }
}

/// How a volume's new pieces are made. The fields that format 1 lacks are left out at their
/// defaults, so what is written in that format is exactly what an older binary would write.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Format {
    /// A seal vouches for all pieces on its device.
    #[default]
    #[serde(rename = "1")]
    One,
    /// Each piece on a GPU has a token of its own.
    #[serde(rename = "2")]
    Two,
}

/// What a piece's own memory shows of whether it has kept its contents.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    /// It holds the whole piece and nothing else. RAM needs no more, and a GPU needs its seal.
    #[default]
    None,
    /// The tail is in host memory, but no token has taken its place yet. It still needs the seal.
    TailMoved,
    Token(Token),
}

/// Where a tier's pieces get their memory. Only a heap has tiers that are not striped.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    #[default]
    Columns,
    Spill,
    /// Its pieces keep their memory for the disk's life.
    ReservedSpill,
    /// Host RAM, for the end of an image or a mirror that has compressed less tightly than before.
    Overflow,
}

#[derive(Serialize, Deserialize)]
pub struct TierRecord {
    /// The length of each column. Every tier lists them all.
    pub columns: Vec<u64>,
    pub piece_size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
}

#[derive(Serialize, Deserialize)]
pub struct VolumeRecord {
    #[serde(default, skip_serializing_if = "is_default")]
    pub format: Format,
    #[serde(flatten)]
    pub first_tier: TierRecord,
    /// One for each time that the disk was resized.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_tiers: Vec<TierRecord>,
    pub stripe_size: u64,
    /// On a thin disk, where each column's new pieces go, and then where they spill. Otherwise
    /// it is empty.
    pub targets: Vec<Placement>,
    /// The most that a thin disk takes outside its spill.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory_limit: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct PieceRecord {
    placement: Placement,
    /// See [`Export::detail`].
    detail: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    evidence: Evidence,
    /// See [`StoredPiece::vram_losses`]. Not in formats 1 and 2.
    #[serde(default, skip_serializing_if = "is_default")]
    vram_losses: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct SealRecord {
    token: Token,
    /// See [`Export::detail`].
    detail: u64,
}

/// A piece as it was recorded.
pub struct StoredPiece {
    pub placement: Placement,
    /// `None` if the memory ended with its process, or was given up.
    pub export: Option<Export>,
    pub evidence: Evidence,
    /// The card's count of resets that wiped its VRAM, as it stood when the piece was recorded.
    pub vram_losses: Option<u32>,
}

/// A seal as it was recorded.
pub struct StoredSeal {
    pub token: Token,
    pub export: Export,
}

/// All that an earlier process recorded of a volume.
pub struct StoredVolume {
    pub record: VolumeRecord,
    /// By their numbers. A thin disk has none for a piece that is all zeros.
    pub pieces: HashMap<usize, StoredPiece>,
    pub tails: Option<OwnedFd>,
    pub journal: Option<OwnedFd>,
    pub seals: HashMap<Spec, StoredSeal>,
}

fn export(fd: Option<OwnedFd>, detail: u64) -> Option<Export> {
    fd.map(|fd| Export { fd, detail })
}

impl StoredVolume {
    /// Takes the volume's records out of its disk's.
    pub fn take(records: &mut Records) -> Result<Self> {
        let mut record: VolumeRecord =
            records.take_value(VOLUME)?.context("the volume's record is missing")?;
        while let Some(tier) =
            records.take_value(&format!("{TIERS}/{}", record.later_tiers.len() + 1))?
        {
            record.later_tiers.push(tier);
        }
        let is_sound = |tier: &TierRecord| tier.piece_size.is_power_of_two();
        ensure!(
            record.stripe_size.is_power_of_two()
                && record.later_tiers.iter().chain([&record.first_tier]).all(is_sound),
            "the volume's record has a stripe or piece size that is no power of two"
        );

        let mut pieces = HashMap::new();
        let mut folder = records.take_folder(PIECES);
        for name in folder.names() {
            if let Some((piece, fd)) = folder.take(&name)? {
                let PieceRecord { placement, detail, evidence, vram_losses } = piece;
                let index = name.parse().with_context(|| format!("'{name}' names no piece"))?;
                let export = export(fd, detail);
                pieces.insert(index, StoredPiece { placement, export, evidence, vram_losses });
            }
        }

        let mut seals = HashMap::new();
        let mut folder = records.take_folder(SEALS);
        for name in folder.names() {
            if let Some((SealRecord { token, detail }, fd)) = folder.take(&name)?
                && let Some(export) = export(fd, detail)
            {
                let device = name.parse().map_err(anyhow::Error::msg)?;
                seals.insert(device, StoredSeal { token, export });
            }
        }
        let tails = records.take(TAILS)?.and_then(|((), fd)| fd);
        let journal = records.take(JOURNAL)?.and_then(|((), fd)| fd);
        Ok(Self { record, pieces, tails, journal, seals })
    }
}

/// Writes a volume's records. Once a call has returned, its effect survives a kill.
pub struct VolumeRecordStore(pub RecordStore);

impl VolumeRecordStore {
    /// False in a program that embeds a disk, where no process comes after this one.
    pub fn is_persistent(&self) -> bool {
        self.0.is_persistent()
    }

    pub fn put_volume(&self, record: &VolumeRecord) -> Result<()> {
        self.0.put(VOLUME, record, None)
    }

    pub fn put_tier(&self, position: usize, record: &TierRecord) -> Result<()> {
        self.0.put(&format!("{TIERS}/{position}"), record, None)
    }

    pub fn put_piece(&self, index: usize, piece: &StoredPiece) -> Result<()> {
        let export = piece.export.as_ref();
        let record = PieceRecord {
            placement: piece.placement.clone(),
            detail: export.map_or(0, |export| export.detail),
            evidence: piece.evidence,
            vram_losses: piece.vram_losses,
        };
        self.0.put(&format!("{PIECES}/{index}"), &record, export.map(|export| export.fd.as_fd()))
    }

    pub fn delete_piece(&self, index: usize) -> Result<()> {
        self.0.delete(&format!("{PIECES}/{index}"))
    }

    pub fn put_tails(&self, file: &OwnedFd) -> Result<()> {
        self.0.put(TAILS, &(), Some(file.as_fd()))
    }

    pub fn put_journal(&self, file: &OwnedFd) -> Result<()> {
        self.0.put(JOURNAL, &(), Some(file.as_fd()))
    }

    pub fn put_seal(&self, device: &Spec, seal: &StoredSeal) -> Result<()> {
        let record = SealRecord { token: seal.token, detail: seal.export.detail };
        self.0.put(&format!("{SEALS}/{device}"), &record, Some(seal.export.fd.as_fd()))
    }

    pub fn delete_seal(&self, device: &Spec) -> Result<()> {
        self.0.delete(&format!("{SEALS}/{device}"))
    }
}
