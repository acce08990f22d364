//! The daemon's settings for sharing its cards.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::text::size::{GIB, MIB, Size};

/// They hold for each card, over all disks. `None` is a setting that was not given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct SharingSettings {
    pub keep_free: Option<Size>,
    pub vram_limit: Option<Size>,
    pub yield_to_compute: Option<bool>,
}

impl SharingSettings {
    /// These settings, with those that were not given taken from `others`.
    pub fn or(self, others: Self) -> Self {
        Self {
            keep_free: self.keep_free.or(others.keep_free),
            vram_limit: self.vram_limit.or(others.vram_limit),
            yield_to_compute: self.yield_to_compute.or(others.yield_to_compute),
        }
    }

    /// A number without a unit is bytes, and a tiny one is far more likely a slip than a wish.
    pub fn validate(self) -> Result<()> {
        for (key, size) in [("keep-free", self.keep_free), ("vram-limit", self.vram_limit)] {
            let bytes = size.map_or(0, |size| size.0);
            ensure!(
                bytes == 0 || bytes >= MIB,
                "{key} is only {bytes} bytes: sizes take units, like 2G"
            );
        }
        Ok(())
    }

    /// What stays free on a card of `total` bytes. It has to cover another program's next step, and
    /// the programs that people run on larger cards take larger steps.
    pub fn headroom(self, total: u64) -> u64 {
        self.keep_free.map_or((total / 8).clamp(512 * MIB, 4 * GIB), |size| size.0)
    }

    /// As with the other limits, 0 is none.
    pub fn limit(self) -> Option<u64> {
        self.vram_limit.map(|size| size.0).filter(|&bytes| bytes > 0)
    }

    pub fn yields_to_compute(self) -> bool {
        self.yield_to_compute == Some(true)
    }

    /// Whether anything depends on what other programs do.
    pub fn needs_gauge(self) -> bool {
        self.keep_free != Some(Size(0)) || self.yields_to_compute()
    }
}
