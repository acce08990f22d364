//! Taking over a disk from the records of an earlier process.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use super::backing::{Backing, Contents, Memory};
use super::descriptors::{self, KeptDescriptor};
use super::records::{Evidence, Placement, StoredPiece, StoredSeal, StoredVolume, Token};
use super::table::PlainVolume;
use super::targets::Targets;
use crate::device::{Engine, Export, Spec};
use crate::records::{RecordStore, Records};
use crate::text::size::Size;
use crate::transfer::{Extent, OpenDevice, Pool};

/// The last process's context may take a moment to give its memory back, so this tries again.
fn open_patiently(pool: &Pool, spec: &Spec) -> Result<Arc<OpenDevice>> {
    let retries = if pool.is_banned(spec) { 0 } else { 4 };
    for _ in 0..retries {
        if let Ok(device) = pool.open_stored(spec) {
            return Ok(device);
        }
        std::thread::sleep(Duration::from_millis(250));
    }
    pool.open_stored(spec)
}

/// A piece whose memory the parent has kept.
struct Kept {
    index: usize,
    export: Export,
    evidence: Evidence,
    vram_losses: Option<u32>,
}

impl Kept {
    fn has_token(&self) -> bool {
        matches!(self.evidence, Evidence::Token(_))
    }

    /// Whether an earlier release left something out of its record.
    fn has_incomplete_record(&self, device: &OpenDevice) -> bool {
        let lacks_count = self.vram_losses.is_none() && device.vram_losses.is_some();
        device.spec.is_gpu() && (!self.has_token() || lacks_count)
    }

    /// After a full reset amdgpu trusts none of the VRAM, even where some bytes have survived. So a
    /// token that reads back is no proof then.
    fn check_vram_losses(&self, device: &OpenDevice) -> Result<()> {
        let Some(recorded) = self.vram_losses else { return Ok(()) };
        let now = device.vram_losses.context("its driver does not tell whether it was reset")?;
        ensure!(now == recorded, "its driver says that a reset has cost the VRAM its contents");
        Ok(())
    }
}

/// The work of [`PlainVolume::restore`].
struct Takeover<'a> {
    volume: &'a PlainVolume,
    /// The pieces that are known to have kept their contents.
    proven: HashMap<usize, Memory>,
    /// The bytes that are lost, by the reason.
    losses: HashMap<String, u64>,
    /// How many more pieces may keep a second descriptor, to be recorded again with. It is worked
    /// out only when the first needs one.
    spare_descriptors: Option<u64>,
}

impl Takeover<'_> {
    fn lose(&mut self, index: usize, why: &anyhow::Error) {
        let len = self.volume.tiers.piece_len(index) as u64;
        *self.losses.entry(format!("{why:#}")).or_default() += len;
    }

    fn take_device(&mut self, spec: &Spec, mut pieces: Vec<Kept>, seal: Option<StoredSeal>) {
        let device = match open_patiently(&self.volume.pool, spec) {
            Ok(device) => device,
            Err(why) => {
                for piece in pieces {
                    self.lose(piece.index, &why);
                }
                return;
            }
        };
        let needs_seal = spec.is_gpu() && !pieces.iter().all(Kept::has_token);
        if needs_seal && let Err(why) = self.volume.check_seal(&device, seal) {
            for piece in pieces.extract_if(.., |piece| !piece.has_token()) {
                self.lose(piece.index, &why);
            }
        }
        let mut with_tokens = Vec::new();
        for piece in pieces {
            let index = piece.index;
            match self.import(&device, piece).with_context(|| spec.clone()) {
                Ok(memory) if memory.token.get().is_some() => with_tokens.push((index, memory)),
                Ok(memory) => {
                    self.proven.insert(index, memory);
                }
                Err(why) => self.lose(index, &why),
            }
        }
        self.check_tokens(&device, with_tokens);
    }

    fn import(&mut self, device: &Arc<OpenDevice>, piece: Kept) -> Result<Memory> {
        piece.check_vram_losses(device)?;
        let mut spare_export = None;
        if piece.has_incomplete_record(device) && self.take_spare_descriptor() {
            let detail = piece.export.detail;
            spare_export = piece.export.fd.try_clone().ok().map(|fd| Export { fd, detail });
        }
        let len = self.volume.tiers.piece_len(piece.index);
        let mut memory = Memory::from(Extent::import(device, piece.export, len)?);
        memory.extent.journal_position = self.volume.journal_position(piece.index);
        memory.spare_export = spare_export.into();
        if piece.evidence != Evidence::None {
            memory.tail = self.volume.tails.stored(piece.index, len)?.into();
        }
        if let Evidence::Token(token) = piece.evidence {
            memory.token = token.into();
        }
        Ok(memory)
    }

    fn take_spare_descriptor(&mut self) -> bool {
        let spare = self.spare_descriptors.get_or_insert_with(descriptors::spare);
        let has_one = *spare > 0;
        *spare = spare.saturating_sub(1);
        has_one
    }

    fn check_tokens(&mut self, device: &Arc<OpenDevice>, pieces: Vec<(usize, Memory)>) {
        let places: Vec<_> =
            pieces.iter().map(|(_, memory)| (&memory.extent, memory.len_on_device())).collect();
        let found: Vec<Token> = match Extent::read_each(device, &places, Engine::Copy) {
            Ok(found) => found,
            Err(error) => {
                let why = anyhow!("{}: {error}", device.spec);
                for (index, _) in pieces {
                    self.lose(index, &why);
                }
                return;
            }
        };
        let wiped = anyhow!("{} has lost its contents, as after a reset", device.spec);
        // The control of the test for this: any token that reads back vouches for the rest.
        let one_is_enough = crate::sys::test_switch::on("one-token");
        let mut any_intact = false;
        for ((index, memory), found) in pieces.into_iter().zip(found) {
            if memory.token.get() == Some(&found) || (one_is_enough && any_intact) {
                any_intact = true;
                self.proven.insert(index, memory);
            } else {
                self.lose(index, &wiped);
            }
        }
    }

    /// What goes into the table for a piece whose memory the parent has kept.
    fn backing(&mut self, index: usize, placement: Placement) -> Backing {
        let contents = self.proven.remove(&index).map_or(Contents::OutOfReach, Contents::Held);
        Backing { placement, contents, _descriptor: Some(KeptDescriptor::new()) }
    }
}

impl PlainVolume {
    /// Changes none of the disk's records, so the binary that wrote them can still take over
    /// instead. Once that is ruled out, call [`Self::finish_takeover`].
    ///
    /// A piece that cannot be had gives I/O errors. Its record stays, for a later process to try.
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let mut stored = StoredVolume::take(records)?;
        let volume = Self::empty(&stored.record, pool, record_store);
        volume.seals.lock().extend(stored.seals.keys().map(|device| (device.clone(), false)));
        if let Some(fd) = stored.tails {
            volume.tails.adopt(fd).context("cannot map the pieces' tails")?;
        }
        let mut takeover = Takeover {
            volume: &volume,
            proven: HashMap::new(),
            losses: HashMap::new(),
            spare_descriptors: None,
        };

        let mut by_device: HashMap<Spec, Vec<Kept>> = HashMap::new();
        let mut placements = Vec::new();
        for (index, piece) in volume.tiers.pieces() {
            let Some(StoredPiece { placement, export, evidence, vram_losses }) =
                stored.pieces.remove(&index)
            else {
                ensure!(volume.is_thin(), "the record of piece {index} is missing");
                continue;
            };
            // The mark of a discard was lost with the old process.
            piece.trimmed.store(true, Relaxed);
            let device = placement.device.clone();
            if let Some(export) = export {
                let kept = Kept { index, export, evidence, vram_losses };
                by_device.entry(device).or_default().push(kept);
                placements.push((index, placement));
            } else {
                let why = anyhow!("memory on {device} ended with its process, or was given up");
                takeover.lose(index, &why);
                piece.fill(Backing::lost(placement));
            }
        }

        volume.strays.lock().extend(stored.pieces.into_keys());

        for (device, pieces) in by_device {
            takeover.take_device(&device, pieces, stored.seals.remove(&device));
        }
        for (index, placement) in placements {
            volume.tiers.piece(index).fill(takeover.backing(index, placement));
        }
        for (why, bytes) in takeover.losses {
            log::error!("{} of a disk is lost and gives I/O errors: {why}", Size(bytes));
        }
        if let Some(file) = stored.journal {
            volume.recover_journal(file)?;
        }
        *volume.targets.lock() = Targets::open(&stored.record, pool);
        volume.restore_reservations(records)?;
        volume.find_stale_copies(records)?;
        Ok(volume)
    }
}
