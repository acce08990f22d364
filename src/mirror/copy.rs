//! Moving runs between a disk and a frame's body, the way a queue does.
//!
//! Each call has an `Io` of its own. So the thread holds no device queue, and holds up no grace period,
//! while it waits for the pipe.

use anyhow::{Result, ensure};

use super::blocks::{Run, push_run};
use crate::device::Op;
use crate::disk::Disk;
use crate::image::is_zero;
use crate::store::{Io, Progress, Range};
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, back_off};

/// The smallest stretch of zeros that is left out of a frame.
const BLOCK: u64 = 4096;
/// A batch of this many requests tells the devices to favour throughput over latency.
const UNDER_LOAD: usize = 32;
/// A wait that is longer than this may be for a `save` or a device queue, and may never end.
const LONG_WAIT_NS: u64 = 10_000_000;

/// Is asked during a long wait for the disk, and ends it by returning an error.
pub type Patience<'a> = &'a dyn Fn() -> Result<()>;

struct Jobs<'m> {
    io: Io<'m>,
    running: u32,
    has_failed: bool,
    last_progress: u64,
}

impl Jobs<'_> {
    fn drive(&mut self, patience: Patience<'_>) -> Result<()> {
        let ended = |_, succeeded: bool| {
            self.running -= 1;
            self.has_failed |= !succeeded;
        };
        if self.io.reap(false, ended) {
            self.last_progress = now_ns();
            return Ok(());
        }
        let waited = now_ns() - self.last_progress;
        if waited > LONG_WAIT_NS {
            patience()?;
        }
        back_off(waited);
        Ok(())
    }
}

/// Does `steps` in order, whose data lies end to end in `buffer`. False if the disk has failed one.
fn transfer(
    disk: &Disk,
    steps: impl Iterator<Item = (Op, Range)>,
    buffer: &mut [u8],
    patience: Patience<'_>,
) -> Result<bool> {
    let mut data = Data::from(buffer);
    let mut batch = Batch::default();
    batch.renew(UNDER_LOAD);
    let io = Io::new(&disk.store, disk.settings.engine, None);
    let mut jobs = Jobs { io, running: 0, has_failed: false, last_progress: now_ns() };
    for (op, mut range) in steps {
        while range.len > 0 && !jobs.has_failed {
            let left = range.len;
            match jobs.io.start(&mut batch, op, &mut range, &mut data, 0, &mut jobs.running) {
                Progress::Started => break,
                Progress::Failed => jobs.has_failed = true,
                Progress::Blocked => {
                    if range.len < left {
                        jobs.last_progress = now_ns();
                    }
                    jobs.drive(patience)?;
                }
            }
        }
    }
    while jobs.running > 0 {
        jobs.drive(patience)?;
    }
    Ok(!jobs.has_failed)
}

fn check(disk: &Disk, succeeded: bool) -> Result<()> {
    ensure!(
        succeeded,
        "'{}' gives I/O errors: its device has failed or is full, as `status` and the log tell",
        disk.name()
    );
    Ok(())
}

pub fn write(disk: &Disk, runs: &[Run], data: &mut [u8], patience: Patience<'_>) -> Result<()> {
    let step = |run: &Run| (if run.has_data { Op::Write } else { Op::Zero }, run.range);
    let steps = runs.iter().map(step);
    let mut write_all = || disk.store.refill(|| transfer(disk, steps.clone(), data, patience));
    if write_all()? {
        return Ok(());
    }
    // The source may have had room only because its guest's discards had freed some.
    let discards = steps.clone().filter(|(op, _)| *op == Op::Zero);
    check(
        disk,
        transfer(disk, discards, &mut [], patience)? && disk.store.make_room()? && write_all()?,
    )
}

/// Reads those of `runs` that may have data into the start of `buffer`. Returns the runs that it
/// then holds, in which every block that turned out to be zeros has become a run without data.
pub fn read(
    disk: &Disk,
    runs: &[Run],
    buffer: &mut [u8],
    patience: Patience<'_>,
) -> Result<Vec<Run>> {
    let steps = runs.iter().filter(|run| run.has_data).map(|run| (Op::Read, run.range));
    check(disk, transfer(disk, steps, buffer, patience)?)?;
    Ok(squeeze_out_zeros(runs, buffer))
}

fn squeeze_out_zeros(runs: &[Run], buffer: &mut [u8]) -> Vec<Run> {
    let mut result = Vec::new();
    let mut looked_at = 0;
    let mut kept = 0;
    for run in runs {
        if !run.has_data {
            push_run(&mut result, *run);
            continue;
        }
        let end = run.range.offset + run.range.len;
        for offset in (run.range.offset..end).step_by(BLOCK as usize) {
            let range = Range { offset, len: BLOCK.min(end - offset) };
            let block = looked_at..looked_at + range.len as usize;
            looked_at = block.end;
            let has_data = !is_zero(&buffer[block.clone()]);
            if has_data {
                if kept != block.start {
                    buffer.copy_within(block.clone(), kept);
                }
                kept += block.len();
            }
            push_run(&mut result, Run { range, has_data });
        }
    }
    result
}
