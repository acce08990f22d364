//! The jobs of one submission.

use super::buffer::Target;
use crate::device::{ALIGNMENT, Job, Mover, Op, Place};

/// One work-group's share of a job.
const RUN: usize = 16 << 10;
/// A very long job gets longer runs instead of more, so that every job fits in an empty batch.
const MAX_RUNS_PER_JOB: usize = 256;
pub const MAX_RUNS: usize = 4096;
const MAX_COMMANDS: usize = 512;

/// An entry of the shader's table, as in `mover.comp`. One of all zeros moves nothing.
#[derive(Default)]
#[repr(C)]
pub struct Run {
    from: u64,
    to: u64,
    /// Of 16 bytes.
    units: u64,
}

/// How much of a batch a lane may fill.
#[derive(Clone, Copy)]
pub enum Share {
    Whole,
    /// For a lane that has unfinished jobs, so that it cannot crowd out one that has none.
    Half,
}

impl Share {
    fn of(self, limit: usize) -> usize {
        match self {
            Self::Whole => limit,
            Self::Half => limit / 2,
        }
    }
}

pub struct Batch {
    /// For the shader.
    runs: Vec<Run>,
    run_bytes: usize,
    /// Jobs that get a command each.
    commands: Vec<Job>,
}

impl Batch {
    pub fn new() -> Self {
        Self {
            runs: Vec::with_capacity(MAX_RUNS),
            run_bytes: 0,
            commands: Vec::with_capacity(MAX_COMMANDS),
        }
    }

    /// At most [`MAX_RUNS`].
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn run_bytes(&self) -> usize {
        self.run_bytes
    }

    pub fn commands(&self) -> &[Job] {
        &self.commands
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.commands.is_empty()
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.run_bytes = 0;
        self.commands.clear();
    }

    /// False if the job has to wait for the next batch. The shader cannot do [`Op::Zero`].
    ///
    /// # Safety
    /// The job's ranges are in live buffers.
    pub unsafe fn add(&mut self, job: &Job, mover: Mover, share: Share) -> bool {
        match mover {
            // SAFETY: the caller's promise is the same.
            Mover::Kernel => unsafe { self.add_runs(job, share) },
            Mover::CopyEngine => self.add_command(job, share),
        }
    }

    /// Makes an empty batch start the shader without moving anything.
    pub fn add_probe(&mut self) {
        if self.is_empty() {
            self.runs.push(Run::default());
        }
    }

    fn add_command(&mut self, job: &Job, share: Share) -> bool {
        // A move reads what a guest may be writing, and Vulkan forbids two commands to race.
        let races = |other: &Job| {
            let both_read = other.op == Op::Read && job.op == Op::Read;
            !both_read && other.overlaps(job)
        };
        if self.commands.len() >= share.of(MAX_COMMANDS) || self.commands.iter().any(races) {
            return false;
        }
        self.commands.push(*job);
        true
    }

    unsafe fn add_runs(&mut self, job: &Job, share: Share) -> bool {
        let run_len = job.len.div_ceil(MAX_RUNS_PER_JOB).next_multiple_of(RUN).max(RUN);
        if self.runs.len() + MAX_RUNS_PER_JOB > share.of(MAX_RUNS) {
            return false;
        }
        // SAFETY: the caller vouches for both ends.
        let address = |place: Place| unsafe { Target::of(place) }.address + place.address;
        let (from, to) = job.ends();
        for offset in (0..job.len).step_by(run_len) {
            self.runs.push(Run {
                from: address(from.at(offset)),
                to: address(to.at(offset)),
                units: ((job.len - offset).min(run_len) / ALIGNMENT) as u64,
            });
        }
        self.run_bytes += job.len;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_cover_a_job_of_any_length_exactly_and_never_overflow_the_table() {
        let target = Target { address: 1 << 40, ..Target::default() };
        let start = Place { handle: &raw const target as u64, address: 0 };
        for len in [16, RUN, RUN + 16, 4 << 20, (4 << 20) + 16, (32 << 20) + 4096, 128 << 20] {
            let job = Job { op: Op::Read, disk: start, host: start.at(1 << 30), len };
            let mut batch = Batch::new();
            // SAFETY: the target outlives the batch.
            assert!(unsafe { batch.add(&job, Mover::Kernel, Share::Half) });
            let mut next = target.address;
            for run in batch.runs() {
                assert_eq!((run.from, run.to), (next, next + (1 << 30)));
                next += run.units * 16;
            }
            assert_eq!(next, target.address + len as u64);
            // SAFETY: as above.
            while unsafe { batch.add(&job, Mover::Kernel, Share::Whole) } {}
            assert!(batch.runs().len() <= MAX_RUNS);
        }
    }
}
