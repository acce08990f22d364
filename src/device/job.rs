//! The unit of work that a device is given: a *job* is one copy, or one range to zero.

/// Every job's addresses and length are multiples of this. `transfer` stages what is not.
pub const ALIGNMENT: usize = 16;

/// A position in memory, in a device's own terms. Adding to `address` moves within the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub handle: u64,
    pub address: u64,
}

impl Place {
    /// For APIs with one flat address space.
    pub fn flat(address: u64) -> Self {
        Self { handle: 0, address }
    }

    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self { handle: self.handle, address: self.address + offset as u64 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    /// From the device to the host.
    Read,
    Write,
    Zero,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub op: Op,
    pub disk: Place,
    /// In a pin or in the device queue's staging buffer. Unused by [`Op::Zero`].
    pub host: Place,
    pub len: usize,
}

impl Job {
    /// Where the bytes come from, and where they go.
    #[inline]
    pub fn ends(&self) -> (Place, Place) {
        if self.op == Op::Read { (self.disk, self.host) } else { (self.host, self.disk) }
    }

    /// Whether both jobs touch the same byte of the disk.
    pub fn overlaps(&self, other: &Job) -> bool {
        let starts_before_end = |a: &Job, b: &Job| a.disk.address < b.disk.at(b.len).address;
        self.disk.handle == other.disk.handle
            && starts_before_end(self, other)
            && starts_before_end(other, self)
    }
}
