//! Writing an image that has holes for its zeros.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use rustix::fs::OFlags;

/// The smallest hole that is left in an image.
const BLOCK: usize = 4096;

pub fn is_zero(bytes: &[u8]) -> bool {
    // Folding a block at a time lets the compiler use vector instructions.
    bytes.chunks(512).all(|block| block.iter().fold(0, |any, byte| any | byte) == 0)
}

/// Writes `bytes` at `offset`, except for the blocks that are all zeros.
pub fn write_sparsely(file: &File, bytes: &[u8], offset: u64) -> Result<()> {
    let blank: Vec<bool> = bytes.chunks(BLOCK).map(is_zero).collect();
    let mut start = 0;
    for alike in blank.chunk_by(|one, next| one == next) {
        let end = bytes.len().min(start + alike.len() * BLOCK);
        if !alike[0] {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

/// What is all zeros is left out, and the rest is written in any order, so the file must be new.
pub fn check_new(file: &File) -> Result<()> {
    let metadata = file.metadata()?;
    let appends = rustix::fs::fcntl_getfl(file)?.contains(OFlags::APPEND);
    ensure!(metadata.is_file() && metadata.len() == 0 && !appends, "it is not a new ordinary file");
    Ok(())
}
