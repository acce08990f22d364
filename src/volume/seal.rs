//! Proof that exported memory still has its contents.
//!
//! After a GPU reset a driver may import memory that has been cleared. So each disk keeps a random
//! token on each GPU, and trusts that GPU's pieces only if the token reads back.

use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Backing, Frozen, PieceRecord, Volume, piece_key};
use crate::device::{Export, Spec};
use crate::ledger::Records;
use crate::transfer::{Extent, OpenDevice};

const LEN: usize = 4096;

#[derive(Serialize, Deserialize)]
struct SealRecord {
    token: [u8; 16],
    detail: u64,
}

pub(super) fn key(device: &impl std::fmt::Display) -> String {
    format!("seal/{device}")
}

impl Volume {
    /// Puts a token on `slot` unless one is there.
    pub(super) fn seal(&self, slot: &Arc<OpenDevice>) -> Result<()> {
        let mut seals = self.seals.lock();
        if slot.spec == Spec::RAM || seals.iter().any(|seal| Arc::ptr_eq(&seal.device, slot)) {
            return Ok(());
        }
        // A new token must not vouch for pieces that could not be had under the old one.
        let mut backings = self.pieces.iter().filter_map(|piece| piece.backing.snapshot());
        ensure!(
            !backings.any(|it| it.recoverable && it.placement.device == slot.spec),
            "{} has lost pieces of this disk: `restart` tries them again, and `wipe` gives them up",
            slot.spec
        );
        let mut seal =
            Extent::allocate(slot, &[LEN])?.pop().context("the device returned no memory")?;
        let mut token = fastrand::u128(1..).to_le_bytes();
        seal.write(0, &mut token)?;
        let export = seal.export()?.context("the device cannot export memory")?;
        self.ledger.put(
            &key(&slot.spec),
            &SealRecord { token, detail: export.detail },
            Some(export.fd.as_fd()),
        )?;
        seals.push(seal);
        Ok(())
    }

    /// Lets go of the memory behind lost pieces, so that no later process tries it.
    pub(super) fn forsake_lost_pieces(&self) -> Result<()> {
        for (index, piece) in self.pieces.iter().enumerate() {
            let Some(lost) = piece.backing.snapshot().filter(|it| it.recoverable) else { continue };
            let record = PieceRecord { placement: lost.placement.clone(), detail: 0 };
            self.ledger.put(&piece_key(index), &record, None)?;
            let backing = Backing { placement: record.placement, extent: None, recoverable: false };
            self.switch(Frozen::new(piece), Some(Arc::new(backing)));
        }
        Ok(())
    }

    /// Opens `device`, if its token is intact.
    pub(super) fn unseal(&self, device: &Spec, records: &mut Records) -> Result<Arc<OpenDevice>> {
        // The last process's context may take a moment to give its memory back.
        let again = |_| {
            std::thread::sleep(std::time::Duration::from_millis(250));
            self.pool.open(device)
        };
        let retries = if self.pool.is_banned(device) { 0 } else { 4 };
        let slot = (0..retries).fold(self.pool.open(device), |slot, _| slot.or_else(again))?;
        if *device == Spec::RAM {
            return Ok(slot);
        }
        let (record, fd): (SealRecord, _) =
            records.take(&key(device))?.context("its token is missing")?;
        let export = Export { fd: fd.context("its token is missing")?, detail: record.detail };
        let (seal, mut token) = (Extent::import(&slot, export, LEN)?, [0; 16]);
        seal.read(0, &mut token)?;
        ensure!(token == record.token, "{device} has lost its contents, as after a reset");
        self.seals.lock().push(seal);
        Ok(slot)
    }

    /// Frees the tokens on devices that hold nothing else of this disk.
    pub(super) fn prune_seals(&self) -> Result<()> {
        // No thin piece can appear meanwhile.
        let _targets = self.targets.lock();
        let mut seals = self.seals.lock();
        let in_use = |device: &Spec| {
            let mut backings = self.pieces.iter().filter_map(|piece| piece.backing.snapshot());
            backings.any(|backing| backing.placement.device == *device)
        };
        let mut unused = seals.extract_if(.., |seal| !in_use(&seal.device.spec));
        unused.try_for_each(|seal| self.ledger.delete(&key(&seal.device.spec)))
    }
}
