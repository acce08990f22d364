//! The memory behind one piece, or what is known of it once it has gone.

use anyhow::{Result, bail};

use super::records::Placement;
use crate::transfer::Extent;

pub struct Backing {
    pub placement: Placement,
    pub contents: Contents,
}

pub enum Contents {
    Held(Extent),
    /// This process could not take the memory over. The parent keeps it for the next to try.
    OutOfReach,
    Lost,
}

impl Backing {
    /// The memory, unless it has gone or its device has failed.
    pub fn live(&self) -> Result<&Extent> {
        match &self.contents {
            Contents::Held(extent) if extent.device.failure().is_none() => Ok(extent),
            _ => bail!("the data on {} is lost", self.placement.device),
        }
    }

    pub fn is_out_of_reach(&self) -> bool {
        matches!(self.contents, Contents::OutOfReach)
    }
}
