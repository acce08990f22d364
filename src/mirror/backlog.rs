//! Turning the marked blocks into frames, in sweeps from the disk's start to its end.

use anyhow::Result;

use super::blocks::{self, COUNT_LEN, MAX_COVERED, RUN_LEN, Run, push_run};
use super::copy::{self, Patience};
use super::frames::MAX_BODY;
use super::written::{GROUP, Written};
use crate::disk::Disk;
use crate::store::Range;

/// A frame is full once it has this much to read. The next is then made while the pipe carries it,
/// and it stays in the processor's cache from the disk to the pipe.
const FULL_FRAME: u64 = 256 << 10;
/// On a thin disk, many groups can come to nothing that has to be read.
const MOST_GROUPS: u64 = MAX_COVERED / GROUP;
// The last group may overfill a frame, and at worst each block is a run of its own.
const _: () = assert!(
    (FULL_FRAME + GROUP) as usize + MOST_GROUPS as usize * 65 * RUN_LEN + COUNT_LEN <= MAX_BODY
);

/// Groups that have been taken into the log, and are yet to be read.
#[derive(Default)]
pub struct Taken {
    /// Those with `has_data` may still turn out to be zeros.
    runs: Vec<Run>,
    pub groups: u64,
    pub bytes: u64,
    /// The destination has nothing but zeros there.
    is_over_zeros: bool,
}

pub struct Backlog<'a> {
    disk: &'a Disk,
    written: &'a Written,
    size: u64,
    next_group: u64,
    is_first_sweep: bool,
    destination_began_blank: bool,
}

impl<'a> Backlog<'a> {
    pub fn new(disk: &'a Disk, written: &'a Written, size: u64, began_blank: bool) -> Self {
        Self {
            disk,
            written,
            size,
            next_group: 0,
            is_first_sweep: true,
            destination_began_blank: began_blank,
        }
    }

    pub fn is_first_sweep(&self) -> bool {
        self.is_first_sweep
    }

    /// Whether the log has room for another frame's groups.
    pub fn may_take(&self) -> bool {
        self.written.room() >= MOST_GROUPS
    }

    /// The next frame's groups. `None` only if a look at the whole disk has found no mark.
    pub fn take(&mut self) -> Option<Taken> {
        let began_at = self.next_group;
        self.take_ahead().or_else(|| {
            self.next_group = 0;
            self.is_first_sweep = false;
            if began_at == 0 { None } else { self.take_ahead() }
        })
    }

    fn take_ahead(&mut self) -> Option<Taken> {
        let is_over_zeros = self.is_first_sweep && self.destination_began_blank;
        let mut taken = Taken { is_over_zeros, ..Taken::default() };
        let mut to_read = 0;
        while to_read < FULL_FRAME
            && taken.groups < MOST_GROUPS
            && let Some(group) = self.written.take(self.next_group..self.size.div_ceil(GROUP))
        {
            self.next_group = group.number + 1;
            taken.groups += 1;
            taken.bytes += group.bytes();
            for range in group.ranges(self.size) {
                let blank = Range { len: self.disk.store.blank_len(range), ..range };
                let rest = Range { offset: range.offset + blank.len, len: range.len - blank.len };
                push_run(&mut taken.runs, Run { range: blank, has_data: false });
                push_run(&mut taken.runs, Run { range: rest, has_data: true });
                to_read += rest.len;
            }
        }
        (taken.groups > 0).then_some(taken)
    }

    /// Writes the body of a frame, and returns its length.
    pub fn read(&self, taken: &Taken, body: &mut [u8], patience: Patience<'_>) -> Result<usize> {
        let mut runs = copy::read(self.disk, &taken.runs, body, patience)?;
        if taken.is_over_zeros {
            runs.retain(|run| run.has_data);
        }
        Ok(blocks::append_table(body, &runs))
    }
}
