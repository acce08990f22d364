//! The body of a frame of blocks: their data, a table of runs, and the number of runs in 4 bytes.
//!
//! The table comes last so that the data can be read from the disk straight into the frame. Each
//! run has an offset of 8 bytes, a length of 4, and 4 that hold 1 for data or 0 for zeros. Runs are
//! in the order of their offsets, and their data lies end to end.

use anyhow::{Context, Result, bail, ensure};

use super::frames::field;
use crate::store::Range;

pub const RUN_LEN: usize = 16;
pub const COUNT_LEN: usize = 4;
/// The most of a disk that one frame may change, which bounds the time that it takes.
pub const MAX_COVERED: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub range: Range,
    /// Otherwise it is all zeros.
    pub has_data: bool,
}

/// Appends a run, or lengthens the last if they are alike and touch.
pub fn push_run(runs: &mut Vec<Run>, run: Run) {
    match runs.last_mut() {
        _ if run.range.len == 0 => {}
        Some(last)
            if last.has_data == run.has_data
                && last.range.offset + last.range.len == run.range.offset =>
        {
            last.range.len += run.range.len;
        }
        _ => runs.push(run),
    }
}

pub fn data_len(runs: &[Run]) -> usize {
    runs.iter().filter(|run| run.has_data).map(|run| run.range.len as usize).sum()
}

/// Puts the table behind the runs' data, which is at the start of `body`. Returns the length of
/// all.
pub fn append_table(body: &mut [u8], runs: &[Run]) -> usize {
    let mut end = data_len(runs);
    let mut append = |bytes: &[u8]| {
        body[end..][..bytes.len()].copy_from_slice(bytes);
        end += bytes.len();
    };
    for run in runs {
        append(&run.range.offset.to_le_bytes());
        append(&(run.range.len as u32).to_le_bytes());
        append(&u32::from(run.has_data).to_le_bytes());
    }
    append(&(runs.len() as u32).to_le_bytes());
    end
}

/// Checks all of a body against a disk of this `size` and `block_size`. The data of the runs is at
/// the start of the body.
pub fn parse(body: &[u8], size: u64, block_size: u64) -> Result<Vec<Run>> {
    let (rest, count) = body.split_last_chunk::<COUNT_LEN>().context("it has no table")?;
    let table_len = (u32::from_le_bytes(*count) as usize).saturating_mul(RUN_LEN);
    let data_end = rest.len().checked_sub(table_len).context("its table is longer than itself")?;
    let mut runs = Vec::new();
    let mut last_end = 0;
    let mut covered = 0;
    for entry in rest[data_end..].chunks_exact(RUN_LEN) {
        let offset = u64::from_le_bytes(field(entry, 0));
        let len = u64::from(u32::from_le_bytes(field(entry, 8)));
        let has_data = match u32::from_le_bytes(field(entry, 12)) {
            0 => false,
            1 => true,
            other => bail!("a run is of the unknown kind {other}"),
        };
        ensure!(offset >= last_end, "its runs are out of order");
        ensure!(
            len > 0 && offset.is_multiple_of(block_size) && len.is_multiple_of(block_size),
            "{len} bytes at {offset} are not whole blocks of {block_size} bytes"
        );
        last_end = offset.saturating_add(len);
        ensure!(last_end <= size, "{len} bytes at {offset} lie beyond the disk's {size}");
        covered += len;
        ensure!(covered <= MAX_COVERED, "it covers more than {MAX_COVERED} bytes");
        runs.push(Run { range: Range { offset, len }, has_data });
    }
    let wanted = data_len(&runs);
    ensure!(wanted == data_end, "it has {data_end} bytes of data for runs of {wanted}");
    Ok(runs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(offset: u64, len: u64, has_data: bool) -> Run {
        Run { range: Range { offset, len }, has_data }
    }

    fn parsed(runs: &[Run], cut: usize) -> Result<Vec<Run>> {
        let mut body = vec![0; 1 << 16];
        let len = append_table(&mut body, runs);
        parse(&body[cut..len], 1 << 30, 4096)
    }

    #[test]
    fn a_table_comes_back_as_it_was_written() {
        let runs =
            [run(0, 4096, true), run(4096, 1 << 20, false), run((1 << 30) - 8192, 8192, true)];
        assert_eq!(parsed(&runs, 0).unwrap(), runs);
        assert_eq!(parsed(&[], 0).unwrap(), []);
    }

    #[test]
    fn each_kind_of_bad_table_is_refused_with_its_reason() {
        for (runs, cut, reason) in [
            (vec![], 1, "no table"),
            (vec![run(0, 4096, false)], 1, "longer than itself"),
            (vec![run(0, 4096, true)], 1, "4095 bytes of data"),
            (vec![run(0, 8192, false), run(4096, 4096, false)], 0, "out of order"),
            (vec![run(512, 4096, false)], 0, "not whole blocks"),
            (vec![run(0, 512, false)], 0, "not whole blocks"),
            (vec![run(0, 0, false)], 0, "not whole blocks"),
            (vec![run(1 << 30, 4096, false)], 0, "beyond the disk"),
            (vec![run(u64::MAX - 4095, 8192, false)], 0, "beyond the disk"),
            (vec![run(0, 1 << 29, false)], 0, "covers more"),
        ] {
            let error = parsed(&runs, cut).unwrap_err().to_string();
            assert!(error.contains(reason), "{runs:?}: {error}");
        }
    }
}
