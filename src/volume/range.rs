//! What a queue asks of a volume, and how far it gets.

/// Bytes of the disk, in whole sectors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    pub offset: u64,
    pub len: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// All of the range is done or queued.
    Started,
    /// The rest has to wait.
    Blocked,
    Failed,
}
