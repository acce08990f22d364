//! Volumes that were recorded in format 1, and their conversion.
//!
//! Such a volume's pieces have no tokens. One token in an allocation of its own, a *seal*, vouches
//! for all that are on a device. A volume stays in that format until its takeover is finished, so
//! that the binary which wrote it can still take it back. Its pieces then get tokens in place.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::backing::{Backing, Memory};
use super::gate::WriteGate;
use super::records::{Evidence, Format, StoredPiece, StoredSeal, Token};
use super::table::{Maintenance, PlainVolume};
use crate::device::Spec;
use crate::text::size::Size;
use crate::transfer::{Extent, OpenDevice};

const SEAL_LEN: usize = 4096;
/// Pieces that are converted together. Writes to them wait for a few milliseconds.
const AT_ONCE: usize = 32;

impl PlainVolume {
    /// Puts a seal on `device` if its memory needs one, unless an intact one is there.
    pub(super) fn seal(&self, device: &Arc<OpenDevice>) -> Result<()> {
        let mut seals = self.seals.lock();
        let spec = &device.spec;
        if !self.outlives_process(device) || seals.get(spec) == Some(&true) {
            return Ok(());
        }
        // A new token must not vouch for pieces that could not be had under the old one.
        ensure!(
            !self.backings().any(|(_, it)| it.is_out_of_reach() && it.placement.device == *spec),
            "{spec} has lost pieces of this disk: `restart` tries them again, and `wipe` gives \
             them up"
        );
        let mut extents = Extent::allocate(device, &[SEAL_LEN])?;
        let mut extent = extents.pop().context("the device returned no memory")?;
        let mut token = fastrand::u128(1..).to_le_bytes();
        extent.write(0, &mut token)?;
        let export = extent.export()?.context("the device cannot export memory")?;
        self.record_store.put_seal(spec, &StoredSeal { token, export })?;
        seals.insert(spec.clone(), true);
        Ok(())
    }

    /// Fails unless the seal on `device` reads back.
    pub(super) fn check_seal(
        &self,
        device: &Arc<OpenDevice>,
        seal: Option<StoredSeal>,
    ) -> Result<()> {
        let seal = seal.with_context(|| format!("the token of {} is missing", device.spec))?;
        let mut found = Token::default();
        Extent::import(device, seal.export, SEAL_LEN)?.read(0, &mut found)?;
        ensure!(found == seal.token, "{} has lost its contents, as after a reset", device.spec);
        self.seals.lock().insert(device.spec.clone(), true);
        Ok(())
    }

    /// Frees the seals that no piece relies on any more.
    pub(super) fn prune_seals(&self, _: &Maintenance<'_>) -> Result<()> {
        // No thin piece can appear meanwhile.
        let _targets = self.targets.lock();
        let mut seals = self.seals.lock();
        let relies_on = |backing: &Backing, device: &Spec| {
            let unproven = backing.memory().is_some_and(Memory::lacks_token);
            backing.placement.device == *device && (unproven || backing.is_out_of_reach())
        };
        let unused = |device: &Spec| !self.backings().any(|(_, it)| relies_on(&it, device));
        for (device, _) in seals.extract_if(|device, _| unused(device)) {
            self.record_store.delete_seal(&device)?;
        }
        Ok(())
    }

    /// Does the writing that [`Self::restore`] left, once there is no way back to an older binary.
    /// It is safe to kill and to repeat, and the disk serves on whatever it returns.
    pub fn finish_takeover(&self) -> Result<()> {
        if self.format() == Format::One {
            self.record(&self.targets.lock(), Format::Two)?;
        }
        self.start_journal()?;
        let maintenance = self.maintain()?;
        let mut first_error = Ok(());
        self.delete_strays(&maintenance)?;
        let lacks_token = |backing: &Backing| backing.live().is_ok_and(Memory::lacks_token);
        let old: Vec<_> = self.backings().filter(|(_, backing)| lacks_token(backing)).collect();
        for pieces in old.chunks(AT_ONCE) {
            first_error = first_error.and(self.give_tokens(&maintenance, pieces));
        }
        self.prune_seals(&maintenance)?;
        self.record_vram_losses(&maintenance)?;
        first_error.with_context(|| {
            let left = old.iter().filter(|(_, backing)| lacks_token(backing));
            let bytes = left.map(|(index, _)| self.tiers.piece_len(*index) as u64).sum();
            format!(
                "until the next `restart` or `move`, a reset that blanks only some of {} could go \
                 unnoticed",
                Size(bytes)
            )
        })
    }

    /// Adds the card's count of VRAM losses to the records that an earlier release wrote without it.
    fn record_vram_losses(&self, _: &Maintenance<'_>) -> Result<()> {
        for (index, backing) in self.backings() {
            let Ok(memory) = backing.live() else { continue };
            if !memory.lacks_token() && memory.spare_export.lock().is_some() {
                self.record_again(index, &backing, memory.evidence())?;
                *memory.spare_export.lock() = None;
            }
        }
        Ok(())
    }

    /// Each step is on record before the next begins: a piece's tail is in host memory before the
    /// token overwrites it, and the token is there before a later process looks for it.
    fn give_tokens(&self, _: &Maintenance<'_>, pieces: &[(usize, Arc<Backing>)]) -> Result<()> {
        let mut first_error = Ok(());
        let gates = pieces.iter().map(|(index, _)| &self.tiers.piece(*index).gate);
        for ((index, backing), _frozen) in
            pieces.iter().zip(WriteGate::freeze_all(gates, &self.grace))
        {
            first_error = first_error.and(self.move_tail(*index, backing));
        }
        // A read that began before its piece's tail moved must not find the token.
        self.grace.synchronize();
        for (index, backing) in pieces {
            first_error = first_error.and(self.add_token(*index, backing));
        }
        first_error
    }

    pub(super) fn move_tail(&self, index: usize, backing: &Backing) -> Result<()> {
        let memory = backing.live()?;
        if memory.tail.get().is_some() {
            // An earlier process got this far.
            return Ok(());
        }
        let tail = self.tails.reserve(index, memory.len(), &self.record_store)?;
        let mut bytes = vec![0; tail.len];
        memory.extent.read(tail.start, &mut bytes)?;
        tail.bytes(tail.start, tail.len)?.copy_from(&bytes);
        self.record_again(index, backing, Evidence::TailMoved)?;
        memory.tail.get_or_init(|| tail);
        Ok(())
    }

    fn add_token(&self, index: usize, backing: &Backing) -> Result<()> {
        let memory = backing.live()?;
        ensure!(memory.tail.get().is_some(), "the piece has no room for a token");
        let token = memory.write_token()?;
        self.record_again(index, backing, Evidence::Token(token))?;
        memory.token.get_or_init(|| token);
        *memory.spare_export.lock() = None;
        Ok(())
    }

    /// Changes a piece's record, and leaves it the same memory.
    fn record_again(&self, index: usize, backing: &Backing, evidence: Evidence) -> Result<()> {
        let memory = backing.live()?;
        let mut spare = memory.spare_export.lock();
        ensure!(
            spare.is_some() || !self.outlives_process(memory.device()),
            "too many files are open: raise the limit (ulimit -Hn, or LimitNOFILE=)"
        );
        let stored = StoredPiece {
            placement: backing.placement.clone(),
            export: spare.take(),
            evidence,
            vram_losses: memory.device().vram_losses,
        };
        let outcome = self.record_store.put_piece(index, &stored);
        *spare = stored.export;
        outcome
    }
}
