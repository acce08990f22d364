//! Moving blocks between a disk and a frame's body.

use anyhow::{Result, ensure};

use super::protocol::BlockRun;
use super::tracker::BLOCK;
use crate::device::Op;
use crate::disk::Disk;
use crate::store::{Range, is_zero};

const IO_ERRORS: &str =
    "gives I/O errors: its device has failed or is full, as `status` and the log tell";

/// A callback during a long wait, which ends the wait by returning an error.
pub type CheckAbort<'a> = &'a dyn Fn() -> Result<()>;

/// Does `steps` in order, whose data lies end to end in `buffer`. False if one has failed.
fn transfer(
    disk: &Disk,
    steps: impl Iterator<Item = (Op, Range)>,
    mut buffer: &mut [u8],
    check: CheckAbort,
) -> Result<bool> {
    let requests = steps.map(|(op, range)| {
        let len = if op == Op::Zero { 0 } else { range.len as usize };
        (op, range, buffer.split_off_mut(..len).unwrap_or_default())
    });
    disk.store.transfer(requests, &|_| check())
}

/// Appends a run, or lengthens the last if they are alike and touch.
pub fn push_run(runs: &mut Vec<BlockRun>, run: BlockRun) {
    let Range { offset, len } = run.range;
    match runs.last_mut().filter(|last| last.has_data == run.has_data) {
        _ if len == 0 => {}
        Some(last) if last.range.offset + last.range.len == offset => last.range.len += len,
        _ => runs.push(run),
    }
}

/// Reads those of `runs` that may have data into the start of `buffer`. Returns the runs that it
/// then holds, in which every block that turned out to be zeros has become a run without data.
pub fn read(
    disk: &Disk,
    runs: &[BlockRun],
    buffer: &mut [u8],
    check: CheckAbort,
) -> Result<Vec<BlockRun>> {
    let steps = runs.iter().filter(|run| run.has_data).map(|run| (Op::Read, run.range));
    ensure!(transfer(disk, steps, buffer, check)?, "'{}' {IO_ERRORS}", disk.name());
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
            push_run(&mut result, BlockRun::new(offset, block.len() as u64, has_data));
        }
    }
    Ok(result)
}

pub fn write(disk: &Disk, runs: &[BlockRun], data: &mut [u8], check: CheckAbort) -> Result<()> {
    let steps = runs.iter().map(|run| (if run.has_data { Op::Write } else { Op::Zero }, run.range));
    let mut write_all = || disk.store.refill(|| transfer(disk, steps.clone(), data, check));
    if write_all()? {
        return Ok(());
    }
    // The source may have had room only because its guest's discards had freed some.
    let discards = steps.clone().filter(|(op, _)| *op == Op::Zero);
    let has_room = transfer(disk, discards, &mut [], check)? && disk.store.make_room()?;
    ensure!(has_room && write_all()?, "'{}' {IO_ERRORS}", disk.name());
    Ok(())
}
