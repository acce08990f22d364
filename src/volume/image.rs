//! Raw image files: saving a live disk to one, and loading one into a new disk.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use super::thin::is_zero;
use super::{Frozen, Report, Volume};
use crate::size::Size;
use crate::sys::new_file::NewFile;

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

    /// Writes the disk as it is at this moment. Reads go on. A write waits until its piece has
    /// been saved, and that piece is taken next.
    pub fn save(&self, path: &Path, report: Report<'_>) -> Result<()> {
        let save = || {
            let image = NewFile::create(path)?;
            image.file.set_len(self.size())?;
            let alone = self.maintenance.lock();
            let mut frozen: BTreeMap<_, _> =
                self.pieces.iter().map(Frozen::new).enumerate().collect();
            self.grace.synchronize();
            let (mut done, mut buffer) = (0, vec![0; CHUNK]);
            while let Some(&first) = frozen.keys().next() {
                self.go_on(report, done, self.size())?;
                let wanted = frozen.iter().find(|(_, piece)| piece.0.wanted.load(Relaxed));
                let index = wanted.map_or(first, |(index, _)| *index);
                self.save_piece(index, &image.file, &mut buffer)?;
                frozen.remove(&index);
                done += self.layout.piece_len(index) as u64;
            }
            drop(alone);
            report(done, done);
            anyhow::Ok(image.commit()?)
        };
        save().with_context(|| format!("cannot save to {}", path.display()))
    }

    fn save_piece(&self, index: usize, file: &File, buffer: &mut [u8]) -> Result<()> {
        let Some(backing) = self.pieces[index].backing.snapshot() else { return Ok(()) };
        let (extent, mut offset) = (backing.live()?, 0);
        while offset < extent.len {
            let (mut at, run) =
                self.layout.disk_offset(index, offset).context("the layout is broken")?;
            let part = &mut buffer[..(extent.len - offset).min(CHUNK).min(run as usize)];
            extent.read(offset, part)?;
            offset += part.len();
            let (blank, mut rest): (Vec<_>, &[u8]) =
                (part.chunks(BLOCK).map(is_zero).collect(), part);
            for blocks in blank.chunk_by(|a, b| a == b) {
                let (these, after) = rest.split_at(rest.len().min(blocks.len() * BLOCK));
                if !blocks[0] {
                    file.write_all_at(these, at)?;
                }
                (at, rest) = (at + these.len() as u64, after);
            }
        }
        Ok(())
    }
}
