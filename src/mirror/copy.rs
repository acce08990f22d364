//! Moving blocks between a disk and a frame's body, the way a queue does.
//!
//! Each copy has an `Io` of its own. So the thread holds no device queue, and holds up no grace
//! period, while it waits for the pipe.

use anyhow::{Result, ensure};

use super::protocol::Run;
use super::tracker::BLOCK;
use crate::device::Op;
use crate::disk::Disk;
use crate::image::is_zero;
use crate::store::{Io, Progress, Range};
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, back_off};

const IO_ERRORS: &str =
    "gives I/O errors: its device has failed or is full, as `status` and the log tell";

/// Is called during a long wait, and ends it by returning an error.
pub type CheckAbort<'a> = &'a dyn Fn() -> Result<()>;

/// Appends a run, or lengthens the last if they are alike and touch.
pub fn push_run(runs: &mut Vec<Run>, run: Run) {
    let Range { offset, len } = run.range;
    match runs.last_mut().filter(|last| last.has_data == run.has_data) {
        _ if len == 0 => {}
        Some(last) if last.range.offset + last.range.len == offset => last.range.len += len,
        _ => runs.push(run),
    }
}

/// Reads those of `runs` that may have data into the start of `buffer`. Returns the runs that it
/// then holds, in which every block that turned out to be zeros has become a run without data.
pub fn read(disk: &Disk, runs: &[Run], buffer: &mut [u8], check: CheckAbort) -> Result<Vec<Run>> {
    let steps = runs.iter().filter(|run| run.has_data).map(|run| (Op::Read, run.range));
    ensure!(BlockingIo::run(disk, steps, buffer, check)?, "'{}' {IO_ERRORS}", disk.name());
    let mut result = Vec::new();
    let (mut looked_at, mut kept) = (0, 0);
    for run in runs {
        if !run.has_data {
            push_run(&mut result, *run);
            continue;
        }
        let end = run.range.offset + run.range.len;
        for offset in (run.range.offset..end).step_by(BLOCK as usize) {
            let block = looked_at..looked_at + BLOCK.min(end - offset) as usize;
            looked_at = block.end;
            let has_data = !is_zero(&buffer[block.clone()]);
            if has_data {
                if kept != block.start {
                    buffer.copy_within(block.clone(), kept);
                }
                kept += block.len();
            }
            push_run(&mut result, Run::new(offset, block.len() as u64, has_data));
        }
    }
    Ok(result)
}

pub fn write(disk: &Disk, runs: &[Run], data: &mut [u8], check: CheckAbort) -> Result<()> {
    let steps = runs.iter().map(|run| (if run.has_data { Op::Write } else { Op::Zero }, run.range));
    let mut write_all = || disk.store.refill(|| BlockingIo::run(disk, steps.clone(), data, check));
    if write_all()? {
        return Ok(());
    }
    // The source may have had room only because its guest's discards had freed some.
    let discards = steps.clone().filter(|(op, _)| *op == Op::Zero);
    let has_room = BlockingIo::run(disk, discards, &mut [], check)? && disk.store.make_room()?;
    ensure!(has_room && write_all()?, "'{}' {IO_ERRORS}", disk.name());
    Ok(())
}

// SHIM: from here on, until the store has a blocking I/O.

/// A batch of this many requests tells the devices to favour throughput over latency.
const UNDER_LOAD: usize = 32;
/// A wait that is longer than this may be for a `save` or a device queue, and may never end.
const LONG_WAIT_NS: u64 = 10_000_000;

struct BlockingIo<'m> {
    io: Io<'m>,
    running: u32,
    has_failed: bool,
    last_progress: u64,
}

impl BlockingIo<'_> {
    /// Does `steps` in order, whose data lies end to end in `buffer`. False if one has failed.
    fn run(
        disk: &Disk,
        steps: impl Iterator<Item = (Op, Range)>,
        buffer: &mut [u8],
        check: CheckAbort,
    ) -> Result<bool> {
        let mut data = Data::from(buffer);
        let mut batch = Batch::default();
        batch.renew(UNDER_LOAD);
        let io = Io::new(&disk.store, disk.settings.engine, None);
        let mut jobs = BlockingIo { io, running: 0, has_failed: false, last_progress: now_ns() };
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
                        jobs.drive(check)?;
                    }
                }
            }
        }
        while jobs.running > 0 {
            jobs.drive(check)?;
        }
        Ok(!jobs.has_failed)
    }

    fn drive(&mut self, check: CheckAbort) -> Result<()> {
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
            check()?;
        }
        back_off(waited);
        Ok(())
    }
}
