//! The memory behind one piece, or what is known of it once it has gone.
//!
//! A GPU's reset can blank some allocations and spare others, and the driver need not say which.
//! So each allocation on a GPU holds a random *token* of its own, in the place of the piece's tail
//! (see `tails`). Its contents are trusted only while that token reads back.

use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail};
use parking_lot::Mutex;

use super::descriptors::KeptDescriptor;
use super::records::{Evidence, Placement, Token};
use super::tails::Tail;
use crate::device::Export;
use crate::transfer::{Extent, OpenDevice};

pub struct Backing {
    pub placement: Placement,
    pub contents: Contents,
    /// Counts the descriptor that the parent holds for this piece, if it holds one.
    pub _descriptor: Option<KeptDescriptor>,
}

pub enum Contents {
    Held(Memory),
    /// This process could not take the memory over. The parent keeps it for the next to try.
    OutOfReach,
    Lost,
}

impl Backing {
    pub fn lost(placement: Placement) -> Self {
        Self { placement, contents: Contents::Lost, _descriptor: None }
    }

    /// The memory, even if its device has failed.
    #[inline]
    pub fn memory(&self) -> Option<&Memory> {
        match &self.contents {
            Contents::Held(memory) => Some(memory),
            Contents::OutOfReach | Contents::Lost => None,
        }
    }

    /// The memory, unless it has gone or its device has failed.
    pub fn live(&self) -> Result<&Memory> {
        match self.memory() {
            Some(memory) if memory.device().failure().is_none() => Ok(memory),
            _ => bail!("the data on {} is lost", self.placement.device),
        }
    }

    pub fn has_tail(&self) -> bool {
        self.memory().is_some_and(|memory| memory.tail.get().is_some())
    }

    pub fn is_out_of_reach(&self) -> bool {
        matches!(self.contents, Contents::OutOfReach)
    }
}

/// A piece's bytes. Those that are on no GPU have neither a tail nor a token, and those of
/// format 1 get both while they are in use.
pub struct Memory {
    pub extent: Extent,
    /// Once this is set, the piece's last bytes are here and not in `extent`.
    pub tail: OnceLock<Tail>,
    pub token: OnceLock<Token>,
    /// For memory whose record is incomplete: a copy of its descriptor, to record it again with.
    pub spare_export: Mutex<Option<Export>>,
}

impl From<Extent> for Memory {
    fn from(extent: Extent) -> Self {
        Self {
            extent,
            tail: OnceLock::new(),
            token: OnceLock::new(),
            spare_export: Mutex::new(None),
        }
    }
}

impl Memory {
    pub fn device(&self) -> &Arc<OpenDevice> {
        &self.extent.device
    }

    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// How many of the piece's bytes are in the extent. A token lies right after them.
    #[inline]
    pub fn len_on_device(&self) -> usize {
        self.tail.get().map_or(self.extent.len, |tail| tail.start)
    }

    /// Whether it is on a GPU, and still as format 1 left it.
    pub fn lacks_token(&self) -> bool {
        self.device().spec.is_gpu() && self.token.get().is_none()
    }

    pub fn evidence(&self) -> Evidence {
        match (self.tail.get(), self.token.get()) {
            (None, _) => Evidence::None,
            (Some(_), None) => Evidence::TailMoved,
            (Some(_), Some(token)) => Evidence::Token(*token),
        }
    }

    /// Divides `buffer`, which stands for the bytes at `offset`, where the tail starts.
    fn divide<'b>(&self, offset: usize, buffer: &'b mut [u8]) -> (&'b mut [u8], &'b mut [u8]) {
        buffer.split_at_mut(self.len_on_device().saturating_sub(offset).min(buffer.len()))
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (on_device, in_tail) = self.divide(offset, buffer);
        self.extent.read(offset, on_device)?;
        if let Some(tail) = self.tail.get().filter(|_| !in_tail.is_empty()) {
            tail.bytes(offset + on_device.len(), in_tail.len())?.copy_to(in_tail);
        }
        Ok(())
    }

    pub fn write(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (on_device, in_tail) = self.divide(offset, buffer);
        self.extent.write(offset, on_device)?;
        if let Some(tail) = self.tail.get().filter(|_| !in_tail.is_empty()) {
            tail.bytes(offset + on_device.len(), in_tail.len())?.copy_from(in_tail);
        }
        Ok(())
    }

    /// Blanks the piece, and leaves the token.
    pub fn zero(&self) -> Result<()> {
        self.extent.zero_front(self.len_on_device())?;
        self.tail.get().map_or(Ok(()), Tail::zero)
    }

    /// Overwrites what the extent holds in the tail's place with a new token, and returns that.
    /// Nothing may be using those bytes any more.
    pub fn write_token(&self) -> Result<Token> {
        let token = fastrand::u128(1..).to_le_bytes();
        let mut block = token.to_vec();
        block.resize(self.len() - self.len_on_device(), 0);
        self.extent.write(self.len_on_device(), &mut block)?;
        Ok(token)
    }

    /// Vouches for what was read before, and takes the device out of use if the token has gone.
    pub fn check_token(&self) -> Result<()> {
        match self.token.get() {
            Some(token) => Ok(self.extent.expect(self.len_on_device(), token)?),
            None => Ok(()),
        }
    }
}
