//! Settings that are allowed, but seldom meant.

use super::disk::{DiskConfig, SWAP_SERIAL};
use crate::device::Spec;
use crate::size::{KIB, Size};

/// Up to here, a bare number is more likely to mean megabytes or gigabytes than bytes.
const TINY: Size = Size(128 * KIB);

impl DiskConfig {
    /// Each is a sentence that says what will happen, and what to write instead.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let sizes = self.size.into_iter().chain(self.device.iter().filter_map(|share| share.size));
        for size @ Size(bytes) in sizes.filter(|&size| size <= TINY) {
            warnings.push(format!(
                "a size of {bytes} is only {size}, since a number with no unit is in bytes: did \
                 you mean {bytes}M?"
            ));
        }
        let serial = self.serial();
        if serial.starts_with(SWAP_SERIAL) && self.serial.is_none() && !self.ublk {
            warnings.push(format!(
                "its name gives it the serial '{serial}', so a guest with the swap rule will \
                 OVERWRITE it and swap to it: choose another --serial, or give this one to \
                 confirm it"
            ));
        }
        let reserves_its_spill = !self.thin && matches!(self.spill, Some(Spec::File(_)));
        if serial.starts_with(SWAP_SERIAL) && self.compress && !reserves_its_spill {
            warnings.push(format!(
                "the serial '{serial}' marks it for swap, but a write can fail when the disk's \
                 memory runs out, and the guest may then kill a process: add --spill file:DIR, \
                 without --thin"
            ));
        } else if serial.starts_with(SWAP_SERIAL) && self.thin {
            warnings.push(format!(
                "the serial '{serial}' marks it for swap, but a write to a thin disk fails when \
                 its device is full, and the guest then kills a process: leave --thin off"
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_trap_gets_one_warning_and_sound_settings_get_none() {
        for (settings, expected) in [
            ("size = 4096", Some("did you mean 4096M?")),
            ("device = 'ram=8192'", Some("is only 8 KiB")),
            ("name = 'swapfiles'", Some("will OVERWRITE it")),
            ("socket-path = 'swap.sock'", Some("will OVERWRITE it")),
            ("serial = 'vram-swap1'\nthin = true", Some("leave --thin off")),
            ("serial = 'vram-swap'\ncompress = true\nspill = 'ram'", Some("add --spill file:")),
            ("serial = 'vram-swap'\ncompress = true\nspill = 'file:/var/tmp'", None),
            ("name = 'swap'\nserial = 'vram-swap'\nsize = '1M'", None),
            ("disk = 'swap'\nserial = 'data'\nthin = true", None),
        ] {
            let warnings = toml::from_str::<DiskConfig>(settings).unwrap().warnings();
            assert_eq!(warnings.len(), usize::from(expected.is_some()), "{settings}");
            assert!(warnings.concat().contains(expected.unwrap_or_default()), "{warnings:?}");
        }
    }
}
