//! Scrubbing the copy of a piece that a kill in the middle of a move has left on a GPU.
//!
//! While a piece moves, two allocations hold its data, and its record names only one. So both are
//! also recorded as `copy/N/old` and `copy/N/new`, until the move has scrubbed the one that is left
//! over. After a kill, the next process tells by their tokens which one that is.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::backing::Memory;
use super::records::{Placement, Token};
use super::table::PlainVolume;
use crate::device::Export;
use crate::records::Records;
use crate::transfer::Extent;

const COPIES: &str = "copy";

#[derive(Serialize, Deserialize)]
struct CopyRecord {
    placement: Placement,
    /// See [`Export::detail`].
    detail: u64,
    token: Token,
}

/// Memory that an earlier process was moving a piece to or from. It may be the piece's own.
pub struct StaleCopy {
    index: usize,
    record: CopyRecord,
    export: Export,
}

impl PlainVolume {
    /// Records those of a moving piece's `new` and present memory that are on GPUs.
    pub(super) fn record_copies(
        &self,
        index: usize,
        new: &mut Memory,
        to: &Placement,
    ) -> Result<()> {
        if self.record_store.is_persistent() && !new.device().traits.scrubbed {
            new.extent.export()?;
        }
        let backing = self.tiers.piece(index).backing.snapshot().context("the piece has gone")?;
        for (side, memory, placement) in
            [("old", backing.live()?, &backing.placement), ("new", new, to)]
        {
            if let Some(&token) = memory.token.get()
                && let Some(export) = memory.extent.kept_export()
            {
                let record =
                    CopyRecord { placement: placement.clone(), detail: export.detail, token };
                let key = format!("{COPIES}/{index}/{side}");
                self.record_store.0.put(&key, &record, Some(export.fd.as_fd()))?;
            }
        }
        Ok(())
    }

    pub(super) fn forget_copies(&self, index: usize) -> Result<()> {
        self.record_store.0.delete(&format!("{COPIES}/{index}"))
    }

    /// Takes the copies out of an earlier process's records.
    pub(super) fn find_stale_copies(&self, records: &mut Records) -> Result<()> {
        let mut pieces = records.take_folder(COPIES);
        for name in pieces.names() {
            let index = name.parse().with_context(|| format!("'{name}' names no piece"))?;
            let mut sides = pieces.take_folder(&name);
            for side in sides.names() {
                if let Some((record, Some(fd))) = sides.take::<CopyRecord>(&side)? {
                    let export = Export { fd, detail: record.detail };
                    self.stale_copies.lock().push(StaleCopy { index, record, export });
                }
            }
        }
        Ok(())
    }

    /// Scrubs and frees the copies that were found. No piece may have moved since.
    pub fn scrub_stale_copies(&self) {
        let copies = std::mem::take(&mut *self.stale_copies.lock());
        let mut settled = Vec::new();
        for StaleCopy { index, record, export } in copies {
            let backing = self.tiers.piece(index).backing.snapshot();
            if backing.as_ref().is_some_and(|it| it.is_out_of_reach()) {
                // This process does not know the piece's token, so a later one has to decide.
                continue;
            }
            settled.push(index);
            let own_token = backing.as_ref().and_then(|it| it.memory()?.token.get());
            if own_token == Some(&record.token) {
                continue;
            }
            let scrub = || {
                let device = self.pool.open_stored(&record.placement.device)?;
                let extent = Extent::import(&device, export, self.tiers.piece_len(index))?;
                anyhow::Ok(extent.zero_front(extent.len)?)
            };
            if let Err(error) = scrub() {
                log::warn!("cannot wipe what an interrupted move has left on a GPU: {error:#}");
            }
        }
        for index in settled {
            // A record that stays makes the next process scrub that memory again, and no more.
            let _ = self.forget_copies(index);
        }
    }
}
