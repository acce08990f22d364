//! One region of a front end's memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Context;

use super::open_device::OpenDevice;
use super::pin::{GuestPin, Stamp, WINDOW, Windows};
use crate::device::{Error, Result};
use crate::sys::mapping::Mapping;
use crate::sys::sigbus::Untrusted;

/// A file's device and inode.
pub type FileId = (u64, u64);

/// A region as the front end describes it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RegionSpec {
    pub guest_address: u64,
    pub size: u64,
    /// Where the front end has it. Ring addresses come in these terms.
    pub user_address: u64,
    pub file_offset: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum FileSystem {
    /// Its change time moves with every punched hole.
    Tmpfs,
    Hugetlb,
    /// It is never pinned: a file's pages may be under writeback, and a device's are not memory
    /// that the guard can watch.
    Other,
}

pub struct Region {
    pub spec: RegionSpec,
    pub file: File,
    pub id: FileId,
    file_system: FileSystem,
    page_size: usize,
    /// It starts at `mapping_offset` in the file, which is a multiple of the pin window.
    pub mapping: Untrusted,
    mapping_offset: u64,
    /// Where the region starts in the mapping.
    pub start: usize,
    pub windows: Windows,
    pub removed: AtomicBool,
    truncated: Arc<AtomicBool>,
}

impl Region {
    /// `truncated` is set if the file ever shrinks under the mapping.
    pub fn new(spec: RegionSpec, file: File, truncated: &Arc<AtomicBool>) -> anyhow::Result<Self> {
        let metadata = file.metadata()?;
        let system = rustix::fs::fstatfs(&file)?;
        // A character device, such as /dev/zero or a DAX device, has no length to check against.
        let is_device = metadata.file_type().is_char_device();
        let end = spec.file_offset.checked_add(spec.size);
        let end = end.filter(|&end| is_device || end <= metadata.len());
        let end = end.with_context(|| {
            let (size, offset, len) = (spec.size, spec.file_offset, metadata.len());
            format!("a region of {size} bytes at offset {offset} exceeds its {len}-byte file")
        })?;
        let (file_system, page_size) = match system.f_type {
            // Its node lies on a tmpfs, but its pages do not.
            _ if is_device => (FileSystem::Other, rustix::param::page_size()),
            libc::TMPFS_MAGIC => (FileSystem::Tmpfs, rustix::param::page_size()),
            libc::HUGETLBFS_MAGIC => (FileSystem::Hugetlb, system.f_bsize as usize),
            _ => (FileSystem::Other, rustix::param::page_size()),
        };
        let start = spec.file_offset % page_size.max(WINDOW) as u64;
        let mapping_offset = spec.file_offset - start;
        let len = ((end - mapping_offset) as usize).next_multiple_of(page_size);
        let mapping =
            Mapping::foreign(&file, mapping_offset, len).context("cannot map a region")?;
        Ok(Self {
            spec,
            id: (metadata.dev(), metadata.ino()),
            file,
            file_system,
            page_size,
            mapping: Untrusted::new(mapping, truncated)?,
            mapping_offset,
            start: start as usize,
            windows: Windows::new(len),
            removed: AtomicBool::new(false),
            truncated: truncated.clone(),
        })
    }

    /// `None` where the stamp does not move with every punch.
    pub fn stamp(&self) -> Option<Stamp> {
        if self.file_system == FileSystem::Tmpfs { Stamp::of(&self.file) } else { None }
    }

    /// The longest run of a window that the guest has pages for. Pinning more would commit pages
    /// that it has never used, or has given to its balloon.
    pub fn pinnable(&self, window: usize) -> Result<Range<usize>> {
        let first_page = self.start - self.start % self.page_size;
        let start = (window * WINDOW).max(first_page);
        let end = ((window + 1) * WINDOW).min(self.mapping.len());
        match self.file_system {
            FileSystem::Tmpfs => {}
            FileSystem::Hugetlb if self.page_size == WINDOW => return Ok(start..end),
            _ => {
                return Err(Error::unsupported(
                    "guest memory is not on tmpfs or in 2 MiB huge pages",
                ));
            }
        }
        let offset = self.mapping_offset + start as u64;
        let pages = crate::sys::mapping::pages_in_file(&self.file, offset, end - start)?;
        let mut best = start..start;
        let mut run_start = start;
        for run in pages.chunk_by(|a, b| a == b) {
            let range = run_start..run_start + run.len() * self.page_size;
            run_start = range.end;
            if run[0] && range.len() > best.len() {
                best = range;
            }
        }
        Ok(best)
    }

    /// Pins a range that [`Self::pinnable`] gave, and says how long the driver took.
    pub fn pin(
        &self,
        range: Range<usize>,
        device: &Arc<OpenDevice>,
    ) -> Result<(GuestPin, Duration)> {
        let in_file = (&self.file, self.mapping_offset + range.start as u64);
        GuestPin::new(device, in_file, range, self.page_size, &self.truncated)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::ErrorKind;

    #[test]
    fn a_character_device_is_never_pinned() {
        let file = File::options().read(true).write(true).open("/dev/zero").unwrap();
        let spec =
            RegionSpec { guest_address: 0, size: WINDOW as u64, user_address: 0, file_offset: 0 };
        let region = Region::new(spec, file, &Arc::default()).unwrap();
        assert_eq!(region.pinnable(0).unwrap_err().kind, ErrorKind::Unsupported);
    }
}
