//! One Vulkan queue, shared by device queues.
//!
//! A submission costs the GPU as much as copying a few hundred pages. So while the queue is busy,
//! the jobs of all its device queues gather in one batch, and whichever of them finds room submits
//! it. None waits for a lock: one that finds it taken tries again in its next round.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use ash::vk;
use parking_lot::Mutex;

use super::batch::{JobBatch, ShaderRun};
use super::context::{Context, Family};
use super::submission::Submission;
use crate::device::{Error, Result};
use crate::sys::now_ns;

/// The second batch hides the time that a submission takes to reach the GPU.
const IN_FLIGHT: u64 = 2;
/// The bandwidth of the fastest link, PCIe 5 x16. No batch finishes sooner than that allows.
const MOST_BYTES_PER_NS: u64 = 64;

pub struct SharedQueue {
    context: Arc<Context>,
    gathering: Mutex<Gathering>,
    submitter: Mutex<Submitter>,
    /// The number of batches that have finished. It and the flags are written under `submitter`.
    finished: AtomicU64,
    idle: AtomicBool,
    gives_way: AtomicBool,
}

/// The next batch.
struct Gathering {
    batch: JobBatch,
    number: u64,
}

struct Submitter {
    raw: vk::Queue,
    /// Batches use these in turn.
    submissions: Vec<Submission>,
    /// Empty between submissions. It is swapped with the gathered batch, so that device queues can
    /// go on adding while the driver is called.
    batch: JobBatch,
    submitted: u64,
    /// A batch that failed held other device queues' jobs too, so all must hear of it.
    failure: Option<Error>,
    /// `None` unless this queue runs the shader and there is a transfer queue to yield to.
    neighbours: Option<Neighbours>,
    /// When the oldest unfinished batch became the oldest, and when it was last seen unfinished.
    oldest_since: u64,
    oldest_seen: u64,
}

impl Submitter {
    fn submission(&mut self, batch: u64) -> &mut Submission {
        &mut self.submissions[(batch % IN_FLIGHT) as usize]
    }

    /// Whether to submit a batch, if `finished` batches have finished. While the GPU is sure to be
    /// busy with the batch before it, the next one should go on gathering.
    fn wants_batch(&mut self, finished: u64) -> bool {
        match self.submitted - finished {
            0 => true,
            IN_FLIGHT => false,
            _ => {
                let busy_ns = self.submission(finished).shader_bytes as u64 / MOST_BYTES_PER_NS;
                now_ns() >= self.oldest_since + busy_ns
            }
        }
    }
}

impl SharedQueue {
    /// # Safety
    /// The device has this queue, and nothing else uses it.
    pub unsafe fn new(context: &Arc<Context>, family: Family, index: u32) -> Result<Self> {
        let submissions = (0..IN_FLIGHT).map(|_| Submission::new(context, family));
        let can_give_way = family.computes && context.transfer.is_some();
        let submitter = Submitter {
            // SAFETY: as the caller promises.
            raw: unsafe { context.device.get_device_queue(family.index, index) },
            submissions: submissions.collect::<Result<_>>()?,
            batch: JobBatch::new(),
            submitted: 0,
            failure: None,
            neighbours: can_give_way.then_some(Neighbours::NONE),
            oldest_since: 0,
            oldest_seen: 0,
        };
        Ok(Self {
            context: context.clone(),
            gathering: Mutex::new(Gathering { batch: JobBatch::new(), number: 0 }),
            submitter: Mutex::new(submitter),
            finished: AtomicU64::new(0),
            idle: AtomicBool::new(true),
            gives_way: AtomicBool::new(false),
        })
    }

    /// Lets `add` put work into the next batch and count it. Returns that batch's number and the
    /// count, or `None` if nothing was added or another thread is adding.
    ///
    /// # Safety
    /// All that the work uses stays alive until that batch has finished or is settled. It uses a
    /// shader only if there is one, and this queue's family can compute.
    pub unsafe fn add(&self, add: impl FnOnce(&mut JobBatch) -> usize) -> Option<(u64, usize)> {
        let mut gathering = self.gathering.try_lock()?;
        let added = add(&mut gathering.batch);
        (added > 0).then_some((gathering.number, added))
    }

    pub fn has_finished(&self, batch: u64) -> bool {
        batch < self.finished.load(Acquire)
    }

    /// Whether no batch was in flight a moment ago.
    pub fn is_idle(&self) -> bool {
        self.idle.load(Relaxed)
    }

    /// Whether another program makes this queue wait, so that jobs should go to the transfer queue.
    pub fn gives_way(&self) -> bool {
        self.gives_way.load(Relaxed)
    }

    /// Notes finished batches and submits the next, unless another device queue is doing so.
    pub fn advance(&self) -> Result<()> {
        self.submitter.try_lock().map_or(Ok(()), |mut submitter| self.drive(&mut submitter))
    }

    /// Like `advance`, for a device queue that avoids this queue because of another program. It
    /// also submits the empty batches that probe whether that program has gone.
    pub fn probe(&self) -> Result<()> {
        let Some(mut submitter) = self.submitter.try_lock() else { return Ok(()) };
        let due = submitter.neighbours.as_ref().is_some_and(|it| it.probe_is_due(now_ns()));
        if due
            && self.is_idle()
            && let Some(mut gathering) = self.gathering.try_lock()
            && gathering.batch.is_empty()
        {
            // This run starts the shader, and moves nothing.
            gathering.batch.runs.push(ShaderRun::default());
        }
        self.drive(&mut submitter)
    }

    /// Blocks until the batches up to `last` have finished or will never run.
    pub fn settle(&self, last: u64) {
        let mut submitter = self.submitter.lock();
        while !self.has_finished(last) {
            submitter.submissions.iter().for_each(Submission::wait);
            // Nothing is in flight now, and `drive` fails only before it has submitted anything.
            if self.drive(&mut submitter).is_err() {
                return;
            }
        }
    }

    fn drive(&self, submitter: &mut Submitter) -> Result<()> {
        if let Some(failure) = &submitter.failure {
            return Err(failure.clone());
        }
        let outcome = self.note_finished(submitter).and_then(|()| self.submit_next(submitter));
        outcome.inspect_err(|error| submitter.failure = Some(error.clone()))
    }

    fn note_finished(&self, submitter: &mut Submitter) -> Result<()> {
        for number in self.finished.load(Relaxed)..submitter.submitted {
            // Read the clock first, so that a later delay of this thread is not blamed on the GPU.
            let asked = now_ns();
            if !submitter.submission(number).has_finished()? {
                submitter.oldest_seen = asked;
                break;
            }
            self.finished.store(number + 1, Release);
            self.idle.store(number + 1 == submitter.submitted, Relaxed);
            let now = now_ns();
            let bytes = submitter.submission(number).shader_bytes;
            if let Some(neighbours) = &mut submitter.neighbours {
                let timing = Timing {
                    bytes,
                    at_least_ns: submitter.oldest_seen.saturating_sub(submitter.oldest_since),
                    at_most_ns: now - submitter.oldest_since,
                };
                neighbours.note(timing, now);
                self.gives_way.store(neighbours.are_present(), Relaxed);
            }
            submitter.oldest_since = now;
        }
        Ok(())
    }

    fn submit_next(&self, submitter: &mut Submitter) -> Result<()> {
        let number = submitter.submitted;
        let finished = self.finished.load(Relaxed);
        if !submitter.wants_batch(finished) {
            return Ok(());
        }
        let Some(_no_import) = self.context.import_lock.try_read() else { return Ok(()) };
        match self.gathering.try_lock() {
            Some(mut gathering) if !gathering.batch.is_empty() => {
                std::mem::swap(&mut gathering.batch, &mut submitter.batch);
                gathering.number += 1;
            }
            _ => return Ok(()),
        }
        let submission = &mut submitter.submissions[(number % IN_FLIGHT) as usize];
        // SAFETY: its last batch has finished, the queue is locked, and the jobs' owners vouch for
        // them.
        unsafe { submission.start(submitter.raw, &submitter.batch) }?;
        submitter.batch.clear();
        submitter.submitted += 1;
        if number == finished {
            submitter.oldest_since = now_ns();
            self.idle.store(false, Relaxed);
        }
        Ok(())
    }
}

/// A batch's allowed time beyond its transfer. A time slice is longer, and a free GPU far quicker.
const ALLOWANCE_NS: u64 = 500_000;
/// The bandwidth assumed for a batch: below that of any link where the shader gains much.
const BYTES_PER_NS: u64 = 4;
/// The shader yields once its waits exceed a quarter of its time by this much.
const TOLERANCE_NS: u64 = 10_000_000;
/// One wait counts for no more than this, so that a single hiccup is no neighbour.
const LONGEST_COUNTED_NS: u64 = 4_000_000;
/// The pause after a probe that met a neighbour, since each such probe takes a turn from it.
const PROBE_PAUSE_NS: u64 = 100_000_000;
/// One probe may hit the end of a time slice or the gap between two frames. So it takes this many
/// prompt ones in a row, this far apart, to bring the shader back.
const PROBES_TO_RETURN: u32 = 8;
const PROBE_SPACING_NS: u64 = 1_000_000;

/// How long a batch took. Only bounds are known, since the thread that polls may be held up.
struct Timing {
    bytes: usize,
    /// Until it was last seen running.
    at_least_ns: u64,
    /// Until it was first seen finished.
    at_most_ns: u64,
}

/// Tells from the shader's waits whether a *neighbour*, another program, is using the GPU.
///
/// Vulkan shows no other process. But a GPU that is shared by time slices makes each batch wait a
/// millisecond or more for its turn, and takes that turn from the other program. The copy engine
/// does neither. So once batches spend much of their time waiting, the shader yields to the copy
/// engine. Empty batches, which no request waits for, then probe whether the GPU is free again.
///
/// A GPU that runs both programs side by side shows no waits, and keeps the shader.
enum Neighbours {
    Absent { waited_ns: u64 },
    Present { prompt_probes: u32, next_probe: u64 },
}

impl Neighbours {
    const NONE: Self = Self::Absent { waited_ns: 0 };

    fn are_present(&self) -> bool {
        matches!(self, Self::Present { .. })
    }

    fn probe_is_due(&self, now: u64) -> bool {
        matches!(*self, Self::Present { next_probe, .. } if now >= next_probe)
    }

    /// Learns from a batch or probe that has just finished.
    fn note(&mut self, timing: Timing, now: u64) {
        let allowed_ns = ALLOWANCE_NS + timing.bytes as u64 / BYTES_PER_NS;
        let still_there = Self::Present { prompt_probes: 0, next_probe: now + PROBE_PAUSE_NS };
        *self = match *self {
            Self::Absent { mut waited_ns } => {
                let took_ns = timing.at_least_ns.min(LONGEST_COUNTED_NS);
                if timing.at_least_ns > allowed_ns {
                    waited_ns += took_ns;
                }
                waited_ns = waited_ns.saturating_sub(took_ns / 4);
                if waited_ns > TOLERANCE_NS { still_there } else { Self::Absent { waited_ns } }
            }
            Self::Present { .. } if timing.at_most_ns > allowed_ns => still_there,
            Self::Present { prompt_probes, .. } if prompt_probes + 1 < PROBES_TO_RETURN => {
                let next_probe = now + PROBE_SPACING_NS;
                Self::Present { prompt_probes: prompt_probes + 1, next_probe }
            }
            Self::Present { .. } => Self::NONE,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: u64 = 1000;
    const MS: u64 = 1000 * US;

    fn took(ns: u64, bytes: usize) -> Timing {
        Timing { bytes, at_least_ns: ns, at_most_ns: ns }
    }

    /// Whether a pattern of batches, repeated, ever makes the shader yield.
    fn gives_way_to(pattern: impl Fn(u32) -> Timing) -> bool {
        let mut neighbours = Neighbours::NONE;
        (0..10_000).any(|batch| {
            neighbours.note(pattern(batch), 0);
            neighbours.are_present()
        })
    }

    #[test]
    fn time_slices_are_noticed_whether_or_not_the_shader_keeps_its_own() {
        assert!(gives_way_to(|_| took(2 * MS, 1 << 20)));
        assert!(gives_way_to(|batch| took(if batch % 80 == 0 { 2 * MS } else { 25 * US }, 4096)));
    }

    #[test]
    fn hiccups_large_batches_and_a_descheduled_thread_are_no_neighbour() {
        assert!(!gives_way_to(|batch| took(if batch % 1000 == 0 { 90 * MS } else { 25 * US }, 0)));
        assert!(!gives_way_to(|_| took(5 * MS, 32 << 20)));
        assert!(!gives_way_to(|_| Timing { bytes: 0, at_least_ns: 5 * US, at_most_ns: 9 * MS }));
    }

    #[test]
    fn the_shader_returns_only_after_an_unbroken_series_of_prompt_probes() {
        let mut neighbours = Neighbours::Present { prompt_probes: 0, next_probe: 0 };
        for _ in 1..PROBES_TO_RETURN {
            neighbours.note(took(20 * US, 0), 0);
        }
        neighbours.note(took(2 * MS, 0), 0);
        assert!(!neighbours.probe_is_due(99 * MS) && neighbours.probe_is_due(100 * MS));
        for _ in 0..PROBES_TO_RETURN {
            assert!(neighbours.are_present());
            neighbours.note(took(20 * US, 0), 100 * MS);
        }
        assert!(!neighbours.are_present() && !neighbours.probe_is_due(u64::MAX));
    }
}
