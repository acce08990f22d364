//! The jobs of one submission.

use std::ops::Range;

use ash::vk::Pipeline;

use super::memory::JobTarget;
use crate::device::block::PAGE;
use crate::device::{ALIGNMENT, Job, Op};

/// A *run* is the part of a job that one work-group of the copying shader moves.
const RUN: usize = 16 << 10;
/// A very long job gets longer runs instead of more, so that every job fits in an empty batch.
const MAX_RUNS_PER_JOB: usize = 256;
pub const MAX_RUNS: usize = 4096;
const MAX_COMMANDS: usize = 512;
const MAX_DISPATCHES: usize = 128;

/// An entry of the shader's table, as in `mover.comp`. One of all zeros moves nothing.
#[derive(Default)]
#[repr(C)]
pub struct ShaderRun {
    from: u64,
    to: u64,
    /// The length, in units of 16 bytes.
    units: u64,
}

/// Pages for one of the codec's shaders, one work-group each.
pub struct Dispatch {
    pub pipeline: Pipeline,
    /// The device addresses of the pages' entries in their owner's table.
    pub entries: Range<u64>,
    pub pages: usize,
}

/// How much of a batch a device queue may fill. The value divides the batch's limits.
#[derive(Clone, Copy)]
pub enum Portion {
    Whole = 1,
    /// For a device queue that has unfinished jobs, so that it cannot crowd out one that has none.
    Half = 2,
}

pub struct JobBatch {
    /// For the copying shader. There are at most [`MAX_RUNS`].
    pub runs: Vec<ShaderRun>,
    pub dispatches: Vec<Dispatch>,
    /// The bytes in the runs and the dispatches.
    pub shader_bytes: usize,
    /// Jobs that get a command each.
    pub commands: Vec<Job>,
}

impl JobBatch {
    pub fn new() -> Self {
        Self {
            runs: Vec::with_capacity(MAX_RUNS),
            dispatches: Vec::with_capacity(MAX_DISPATCHES),
            shader_bytes: 0,
            commands: Vec::with_capacity(MAX_COMMANDS),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty() && self.dispatches.is_empty() && self.commands.is_empty()
    }

    pub fn clear(&mut self) {
        self.runs.clear();
        self.dispatches.clear();
        self.shader_bytes = 0;
        self.commands.clear();
    }

    /// Adds the first pages of `wanted`, and returns how many. The batch takes no more than `limit`
    /// pages for that pipeline, from all its users together.
    pub fn add_dispatch(&mut self, wanted: &Dispatch, limit: usize) -> usize {
        let is_alike = |other: &Dispatch| other.pipeline == wanted.pipeline;
        let taken = self.dispatches.iter().filter(|it| is_alike(it)).map(|it| it.pages).sum();
        let pages = wanted.pages.min(limit.saturating_sub(taken));
        if pages == 0 || self.dispatches.len() == MAX_DISPATCHES {
            return 0;
        }
        let start = wanted.entries.start;
        let entry_len = (wanted.entries.end - start) / wanted.pages as u64;
        let end = start + pages as u64 * entry_len;
        // A queue adds a few pages at a time, and each dispatch costs CPU and GPU time.
        match self.dispatches.iter_mut().find(|it| is_alike(it) && it.entries.end == start) {
            Some(earlier) => {
                earlier.entries.end = end;
                earlier.pages += pages;
            }
            None => self.dispatches.push(Dispatch { entries: start..end, pages, ..*wanted }),
        }
        self.shader_bytes += pages * PAGE;
        pages
    }

    /// False if the job has to wait for the next batch.
    pub fn add_command(&mut self, job: &Job, portion: Portion) -> bool {
        // A move reads what a guest may be writing, and Vulkan forbids two commands to race.
        let races = |it: &Job| (it.op != Op::Read || job.op != Op::Read) && it.overlaps(job);
        if self.commands.len() >= MAX_COMMANDS / portion as usize || self.commands.iter().any(races)
        {
            return false;
        }
        self.commands.push(*job);
        true
    }

    /// Like `add_command`, for the copying shader, which cannot do [`Op::Zero`].
    ///
    /// # Safety
    /// The job's ranges are in live buffers.
    pub unsafe fn add_runs(&mut self, job: &Job, portion: Portion) -> bool {
        let run_len = job.len.div_ceil(MAX_RUNS_PER_JOB).next_multiple_of(RUN).max(RUN);
        if self.runs.len() + MAX_RUNS_PER_JOB > MAX_RUNS / portion as usize {
            return false;
        }
        let (from, to) = job.ends();
        // SAFETY: the caller vouches for both ends.
        let (from, to) = unsafe { (JobTarget::address_of(from), JobTarget::address_of(to)) };
        for offset in (0..job.len).step_by(run_len) {
            let units = ((job.len - offset).min(run_len) / ALIGNMENT) as u64;
            self.runs.push(ShaderRun { from: from + offset as u64, to: to + offset as u64, units });
        }
        self.shader_bytes += job.len;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Place;

    #[test]
    fn dispatches_join_where_their_entries_meet_and_share_one_limit() {
        let of = |first: u64, pages: u64| Dispatch {
            pipeline: Pipeline::default(),
            entries: first * 40..(first + pages) * 40,
            pages: pages as usize,
        };
        let mut batch = JobBatch::new();
        let added =
            [of(0, 3), of(100, 2), of(3, 9), of(102, 1)].map(|it| batch.add_dispatch(&it, 10));
        assert_eq!(added, [3, 2, 5, 0]);
        let joined = Vec::from_iter(batch.dispatches.into_iter().map(|it| (it.entries, it.pages)));
        assert_eq!(joined, [(0..320, 8), (4000..4080, 2)]);
    }

    #[test]
    fn runs_cover_a_job_of_any_length_exactly_and_never_overflow_the_table() {
        let target = JobTarget { address: 1 << 40, ..JobTarget::default() };
        let start = Place { handle: &raw const target as u64, address: 0 };
        for len in [16, RUN, RUN + 16, 4 << 20, (4 << 20) + 16, (32 << 20) + 4096, 128 << 20] {
            let job = Job { op: Op::Read, disk: start, host: start.at(1 << 30), len };
            let mut batch = JobBatch::new();
            // SAFETY: the target outlives the batch.
            assert!(unsafe { batch.add_runs(&job, Portion::Half) });
            let mut next = target.address;
            for run in &batch.runs {
                assert_eq!((run.from, run.to), (next, next + (1 << 30)));
                next += run.units * 16;
            }
            assert_eq!(next, target.address + len as u64);
            // SAFETY: as above.
            while unsafe { batch.add_runs(&job, Portion::Whole) } {}
            assert!(batch.runs.len() <= MAX_RUNS);
        }
    }
}
