//! Settings that are allowed, but seldom meant.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::disk::DiskConfig;
use crate::sys::new_file::folder_of;
use crate::text::quote::shown;
use crate::text::size::{KIB, Size};

/// Up to here, a bare number is more likely to mean megabytes or gigabytes than bytes.
const TINY: Size = Size(128 * KIB);

/// Whether `path` lies directly in a folder like /tmp.
fn is_in_public_folder(path: &Path) -> bool {
    let sticky_and_open = libc::S_ISVTX | libc::S_IWOTH;
    folder_of(path).metadata().is_ok_and(|it| it.mode() & sticky_and_open == sticky_and_open)
}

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
        let is_accidental = self.serial.is_none() && !self.swap && self.name() != "swap";
        if is_accidental && self.is_swap() && !self.ublk {
            warnings.push(format!(
                "its name gives it the serial '{serial}', so it is a swap disk, and each VM that \
                 boots finds it blank: add --swap to confirm that, or choose another --serial"
            ));
        }
        if let Some(path) = self.socket_path.as_deref().filter(|path| is_in_public_folder(path)) {
            warnings.push(format!(
                "any user can make {} while this daemon is not running, and a VM would give that \
                 user its memory: put the socket in a private folder, such as $XDG_RUNTIME_DIR",
                shown(path)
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
            ("name = 'swapfiles'", Some("finds it blank")),
            ("name = 'swapfiles'\nsave-on-exit = 'image'", None),
            ("name = 'swap2'\nswap = true", None),
            ("socket-path = 'swap.sock'", None),
            ("socket-path = '/tmp/vram.sock'", Some("a private folder")),
            ("serial = 'vram-swap1'\nthin = true", None),
            ("name = 'swap'\nserial = 'vram-swap'\nsize = '1M'", None),
            ("disk = 'swap'\nserial = 'data'\nthin = true", None),
        ] {
            let warnings = toml::from_str::<DiskConfig>(settings).unwrap().warnings();
            assert_eq!(warnings.len(), usize::from(expected.is_some()), "{settings}");
            assert!(warnings.concat().contains(expected.unwrap_or_default()), "{warnings:?}");
        }
    }
}
