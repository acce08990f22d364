//! An image that is being read: a file, a block device, a pipe, or the disk in a qcow2 file.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};
use rustix::event::PollFlags;

use super::attribute::Attribute;
use super::formats::{Format, PartitionTable, SAMPLE, TABLES_LEN};
use super::qcow2::Qcow2;
use crate::store::{Source, is_zero};
use crate::sys::{direct_file, is_ready, test_switch};

const CHANGED: &str = "it changed while it was being read";

/// Is asked often while an image is read, and returns true to give up.
type Cancelled = fn() -> bool;

pub struct Image {
    file: File,
    /// Its first bytes. A pipe cannot be asked for them again.
    start: Vec<u8>,
    kind: Kind,
    cancelled: Cancelled,
}

enum Kind {
    Seekable {
        len: u64,
        modified: Option<SystemTime>,
    },
    /// Until a pipe has had a writer, it reads as if it had ended.
    Pipe {
        had_writer: bool,
    },
    Qcow2(Arc<Qcow2>),
}

/// How long a pipe may be silent. While `add` waits for it, no other disk can be added.
fn pipe_timeout() -> Duration {
    Duration::from_secs(if test_switch::on("short-timeouts") { 1 } else { 60 })
}

/// Waits until a pipe has data or has ended.
fn wait_for(pipe: &File, cancelled: Cancelled) -> Result<()> {
    let deadline = Instant::now() + pipe_timeout();
    while Instant::now() < deadline {
        ensure!(!cancelled(), "cancelled");
        if is_ready(pipe, PollFlags::IN, Some(Duration::from_millis(100))) {
            return Ok(());
        }
    }
    bail!("it is a pipe, and nothing came through it for {:?}", pipe_timeout())
}

/// Fills `buffer` unless the pipe ends first, and returns the bytes read.
fn read_pipe(
    mut pipe: &File,
    had_writer: &mut bool,
    buffer: &mut [u8],
    cancelled: Cancelled,
) -> Result<usize> {
    let mut done = 0;
    while done < buffer.len() {
        match pipe.read(&mut buffer[done..]) {
            Ok(0) if *had_writer => break,
            Ok(0) => wait_for(pipe, cancelled)?,
            Ok(len) => done += len,
            Err(error) if error.kind() == ErrorKind::WouldBlock => wait_for(pipe, cancelled)?,
            Err(error) => return Err(error.into()),
        }
        *had_writer = true;
    }
    Ok(done)
}

/// A file's length, and when it was written. A block device's time says nothing about that.
fn measure(mut file: &File) -> Result<(u64, Option<SystemTime>)> {
    let metadata = file.metadata()?;
    let modified = if metadata.is_file() { metadata.modified().ok() } else { None };
    Ok((file.seek(SeekFrom::End(0))?, modified))
}

impl Image {
    pub fn new(file: File, cancelled: Cancelled) -> Result<Self> {
        let file_type = file.metadata()?.file_type();
        ensure!(!file_type.is_dir(), "it is a folder");
        let kind = if file_type.is_file() || file_type.is_block_device() {
            let (len, modified) = measure(&file)?;
            Kind::Seekable { len, modified }
        } else {
            rustix::io::ioctl_fionbio(&file, true)?;
            Kind::Pipe { had_writer: false }
        };
        Self::with(file, kind, cancelled)
    }

    /// `top` is the first file of the image.
    pub fn of_qcow2(top: File, image: Arc<Qcow2>, cancelled: Cancelled) -> Result<Self> {
        Self::with(top, Kind::Qcow2(image), cancelled)
    }

    fn with(file: File, kind: Kind, cancelled: Cancelled) -> Result<Self> {
        let mut image = Self { file, start: Vec::new(), kind, cancelled };
        let mut start = vec![0; TABLES_LEN];
        let len = image.read(0, &mut start)?;
        ensure!(len > 0, "it is empty");
        start.truncate(len);
        image.start = start;
        Ok(image)
    }

    /// `None` for a pipe.
    pub fn len(&self) -> Option<u64> {
        match &self.kind {
            Kind::Seekable { len, .. } => Some(*len),
            Kind::Qcow2(image) => Some(image.size()),
            Kind::Pipe { .. } => None,
        }
    }

    /// Whether it has the attribute that `save` sets on an image.
    pub fn has_raw_attribute(&self) -> bool {
        Attribute::Raw.is_on(&self.file)
    }

    /// Whether `save` may have written it, on a file system without attributes: it is whole
    /// sectors, and for its owner alone.
    pub fn resembles_a_saved_one(&self) -> bool {
        let private = self.file.metadata().is_ok_and(|metadata| metadata.mode() & 0o077 == 0);
        private && self.len().is_some_and(|len| len.is_multiple_of(512))
    }

    /// Fails if it looks like a container or a compressed file. `name` is its path, as shown.
    pub fn check_raw(&self, name: &str) -> Result<()> {
        let mut end = [0; SAMPLE];
        if let Some(offset) = self.len().and_then(|len| len.checked_sub(SAMPLE as u64)) {
            self.file.read_exact_at(&mut end, offset)?;
        }
        let Some(format) = Format::of(&self.start, &end) else { return Ok(()) };
        bail!(
            "it is {}: convert it with `{}`, or add --assume-raw if these are the disk's own bytes",
            format.name,
            format.conversion(name)
        )
    }

    /// The kind of its partition table, and the block size with which a guest finds the partitions.
    /// Where several would do, it is the `preferred` one. `saved_with` is the block size of the
    /// disk that it was saved from, if that is known.
    pub fn partition_table(
        &mut self,
        preferred: u64,
        saved_with: Option<u64>,
        disk_size: Option<u64>,
    ) -> Option<(&'static str, u64)> {
        let len = self.len().or(disk_size).unwrap_or(u64::MAX);
        Some(match PartitionTable::find(&self.start, len)? {
            PartitionTable::Gpt { block_sizes } if block_sizes.contains(&preferred) => {
                ("GPT", preferred)
            }
            PartitionTable::Gpt { block_sizes } => ("GPT", block_sizes[0]),
            PartitionTable::Mbr { end, .. } if end * 4096 > len => ("MBR", 512),
            PartitionTable::Mbr { start, .. } => {
                // The table fits at either size, so the place of the first file system decides.
                let is_large = self.is_blank_at(start * 512) && !self.is_blank_at(start * 4096);
                ("MBR", saved_with.unwrap_or(if is_large { 4096 } else { 512 }))
            }
        })
    }

    /// Whether no file system starts at `offset`. A pipe cannot tell, and counts as blank.
    fn is_blank_at(&mut self, offset: u64) -> bool {
        // Btrfs has the last of the common superblocks, at 64 KiB.
        let mut bytes = vec![0; 68 << 10];
        let len = self.len().and_then(|_| self.read(offset, &mut bytes).ok()).unwrap_or(0);
        is_zero(&bytes[..len])
    }

    /// Skips a hole at `offset`. `None` if there is nothing else from there on.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        match &self.kind {
            Kind::Seekable { len, .. } => {
                direct_file::next_data(&self.file, offset).filter(|data| data < len)
            }
            Kind::Qcow2(image) => {
                image.next_data(offset).map(|data| offset.max(data - data % 4096))
            }
            Kind::Pipe { .. } => Some(offset),
        }
    }

    /// Fills `buffer` unless the image ends first, and returns the bytes read. Each read of a pipe
    /// must start where the last one ended.
    pub fn read(&mut self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        ensure!(!(self.cancelled)(), "cancelled");
        match &mut self.kind {
            Kind::Seekable { len, .. } => {
                let present = len.saturating_sub(offset).min(buffer.len() as u64) as usize;
                match self.file.read_exact_at(&mut buffer[..present], offset) {
                    Ok(()) => Ok(present),
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(CHANGED),
                    Err(error) => Err(error.into()),
                }
            }
            Kind::Qcow2(image) => {
                image.read(offset, buffer)?;
                Ok(image.size().saturating_sub(offset).min(buffer.len() as u64) as usize)
            }
            Kind::Pipe { had_writer } => {
                let mut sampled = self.start.get(offset as usize..).unwrap_or_default();
                let known = sampled.read(buffer)?;
                Ok(known + read_pipe(&self.file, had_writer, &mut buffer[known..], self.cancelled)?)
            }
        }
    }

    /// A file that has shrunk looks like one that ends in a hole, so call this after reading it.
    pub fn check_unchanged(&self) -> Result<()> {
        if let Kind::Seekable { len, modified } = self.kind {
            ensure!(measure(&self.file)? == (len, modified), CHANGED);
        }
        Ok(())
    }
}
