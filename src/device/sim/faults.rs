//! The faults that a test asks of a device.

use std::path::PathBuf;

use crate::device::{Info, Spec};

/// Waits a moment before the faults are read again.
pub fn nap() {
    std::thread::sleep(std::time::Duration::from_millis(5));
}

/// | Word | Effect |
/// |---|---|
/// | `error`, `lost`, `ecc` | Jobs fail with that error |
/// | `lost-once` | Likewise, and the word removes itself |
/// | `hang` | Jobs wait, and run late if the fault is lifted |
/// | `hang-once` | One batch waits for good, and the word removes itself |
/// | `full-once` | One batch runs out of memory, which kills the context |
/// | `hang-for-good` | Destroying the context hangs too |
/// | `stuck-call` | Submitting never returns |
/// | `stuck-close` | Closing the device waits |
/// | `slow` | Each batch takes 5 ms |
/// | `absent` | The device does not open |
/// | `amnesia` | Imported memory is blank |
/// | `executes-nothing` | Jobs are reported as finished, and do nothing |
/// | `executes-nothing-after=N` | Likewise, once this process has run N jobs on the device |
/// | `reset-wipes-from=N` | Importing blanks, for good, each allocation of N bytes or more |
/// | `reset-wipes-every=N` | Importing blanks, for good, every Nth allocation |
/// | `sloppy=PART` | The `kernel`, the `copy-engine`, `zeroing`, the `compressor`, the `decompressor` or `pinned` jobs get their last bytes wrong |
/// | `crashing=PART` | One of the first five kills the context |
/// | `stuck=PART` | One of the first five hangs |
/// | `neighbour` | The codec sees another program on the GPU |
/// | `refaults` | A pin follows the page tables, and faults punched pages back in |
/// | `leftover-jobs` | Jobs of an earlier process have not finished |
/// | `evicted` | None of its memory is resident |
/// | `no-pin`, `no-lane`, `no-export`, `no-codec`, `no-packer`, `no-unpacker` | Those are refused |
/// | `capacity=N` | It has N bytes |
/// | `fail-step=N` | The Nth allocation of any kind fails |
#[derive(Default)]
pub struct Faults(Option<PathBuf>);

impl Faults {
    pub fn of(info: &Info) -> Self {
        Self::named(&info.spec())
    }

    pub fn named(device: &Spec) -> Self {
        let folder = std::env::var_os("VRAM_TEST_FAULTS").map(PathBuf::from);
        Self(folder.map(|folder| folder.join(device.to_string())))
    }

    /// Takes one word out of the file, and leaves the others.
    pub fn remove(&self, word: &str) {
        if let Some(path) = &self.0 {
            let _ = std::fs::write(path, self.read().replace(word, ""));
        }
    }

    /// Whether this call was the one to clear them.
    pub fn clear(&self) -> bool {
        self.0.as_ref().is_some_and(|path| std::fs::remove_file(path).is_ok())
    }

    pub fn read(&self) -> String {
        self.0.as_ref().and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default()
    }

    pub fn has(&self, word: &str) -> bool {
        self.read().split_whitespace().any(|found| found == word)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.read().split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok())
    }
}
