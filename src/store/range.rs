//! What a queue asks of a volume, and how far it gets.

use crate::transfer::Step;

/// Bytes of the disk, in whole sectors, or addresses of a heap.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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

impl Range {
    /// Uses up what `step` has dealt with, and counts its job. `Some` if it has dealt with nothing.
    #[inline]
    pub(super) fn advance(&mut self, step: Step, jobs: &mut u32) -> Option<Progress> {
        let len = match step {
            Step::Done(len) => len,
            Step::Queued(len) => {
                *jobs += 1;
                len
            }
            Step::Busy => return Some(Progress::Blocked),
            Step::Failed => return Some(Progress::Failed),
        };
        self.offset += len as u64;
        self.len -= len as u64;
        None
    }
}
