//! Filling a new disk from a raw image.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::size::Size;
use crate::volume::table::Volume;
use crate::volume::thin::is_zero;

const CHUNK: usize = 1 << 20;
const BLOCK: usize = 4096;

/// The length of a raw image that is to be loaded into a disk of `size`, if that is known.
pub fn image_size(path: &Path, size: Option<u64>) -> Result<u64> {
    let name = path.display();
    ensure!(!path.is_dir(), "cannot load {name}: it is a folder");
    let mut file = File::open(path).with_context(|| format!("cannot load {name}"))?;
    let len = file.seek(SeekFrom::End(0)).with_context(|| format!("cannot load {name}"))?;
    let mut magic = [0; 4];
    // A guest may write anything to its first sector, but a qcow2 file is not as long as its disk.
    ensure!(
        size == Some(len) || file.read_exact_at(&mut magic, 0).is_err() || magic != *b"QFI\xfb",
        "{name} is a qcow2 image: convert it with `qemu-img convert -O raw {name} disk.raw`"
    );
    ensure!(len > 0, "cannot load {name}: it is empty");
    Ok(len)
}

impl Volume {
    /// Fills a new disk from a raw image.
    pub fn load(&self, path: &Path) -> Result<()> {
        let mut file = File::open(path)?;
        let len = file.seek(SeekFrom::End(0))?;
        ensure!(
            len <= self.size(),
            "it has {len} bytes, and the disk only {} ({})",
            self.size(),
            Size(self.size())
        );
        let (mut buffer, mut offset) = (vec![0; CHUNK], 0);
        while offset < len {
            match rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(offset)) {
                Ok(data) => offset = offset.max(data - data % BLOCK as u64),
                Err(rustix::io::Errno::NXIO) => break,
                Err(_) => {}
            }
            let run = self.layout.locate(offset, CHUNK as u64).context("the image has grown")?;
            let (part, present) =
                (&mut buffer[..run.len], run.len.min(len.saturating_sub(offset) as usize));
            file.read_exact_at(&mut part[..present], offset)?;
            part[present..].fill(0);
            if !is_zero(part) {
                self.grow(run.piece)?;
                let backing =
                    self.pieces[run.piece].backing.snapshot().context("the piece has gone")?;
                backing.live()?.write(run.offset, part)?;
            }
            offset += run.len as u64;
        }
        Ok(())
    }
}
