//! The benchmark's flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::config::PinMode;
use crate::device::{Engine, Op, Spec};
use crate::store::Share;
use crate::text::size::{GIB, MIB, Size};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Direction {
    Read,
    Write,
}

#[derive(clap::Args)]
pub struct Options {
    /// What to measure, as for serving [default: auto]
    #[arg(long, value_name = "SPEC")]
    pub device: Vec<Share>,
    /// The size of the disk to measure
    #[arg(long)]
    pub size: Option<Size>,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    pub engine: Engine,
    /// As for serving
    #[arg(long, value_enum, default_value_t)]
    pub pin: PinMode,
    /// Measure the vhost-user-blk back end at this socket instead; it is only read
    #[arg(long, value_name = "PATH", conflicts_with_all = ["device", "size", "engine", "pin"])]
    pub socket_path: Option<PathBuf>,
    /// Also write to --socket-path, which DESTROYS ITS CONTENTS
    #[arg(long, requires = "socket_path")]
    pub allow_writes: bool,
    /// Measure a compressed disk instead, with rows of its own
    #[arg(long, requires = "pages", conflicts_with_all = ["socket_path", "sweep", "op"])]
    compress: bool,
    /// The pages of 4 KiB that --compress writes, as the example `sample-pages` makes them
    #[arg(long, value_name = "FILE", requires = "compress")]
    pub pages: Option<PathBuf>,
    /// Run only these rows, such as 4k-1q,link
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Measure only reads, or only writes
    #[arg(long, value_enum)]
    op: Option<Direction>,
    /// Add rows at rising depths, for a plot of throughput against latency
    #[arg(long)]
    pub sweep: bool,
    /// The memory in which the buffers lie; the `large` rows take four times as much
    /// [default: 4G, or less if memory is scarce or the runs are too short to touch it]
    #[arg(long, value_name = "SIZE")]
    guest_memory: Option<Size>,
    /// The length of each of a row's three runs
    #[arg(long, value_name = "MS", default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..=600_000))]
    milliseconds: u64,
    /// How long a new connection is loaded before its runs
    /// [default: 17 runs' time, and 34 for the `large` rows]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(0..=600_000))]
    settle: Option<u64>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Options {
    pub fn wants(&self, row: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == row)
    }

    /// Fails unless `--only` names nothing but `rows`.
    pub fn check_rows(&self, rows: &[&str]) -> Result<()> {
        for name in &self.only {
            let known = rows.contains(&name.as_str());
            ensure!(known, "there is no row '{name}'; there are {}", rows.join(", "));
        }
        Ok(())
    }

    /// The note for a row that cannot be run. It is an error if the row was asked for by name.
    pub fn leave_out(&self, row: &str, why: &str) -> Result<String> {
        ensure!(self.only.is_empty(), "cannot run the row '{row}': {why}");
        Ok(format!("{row}: {why}"))
    }

    /// The device that the references are measured on.
    pub fn first_device(&self) -> &Spec {
        self.device.first().map_or(&Spec::Auto, |share| &share.device)
    }

    pub fn ops(&self) -> Vec<Op> {
        match self.op {
            Some(Direction::Read) => vec![Op::Read],
            Some(Direction::Write) => vec![Op::Write],
            None => vec![Op::Read, Op::Write],
        }
    }

    pub fn run_time(&self) -> Duration {
        Duration::from_millis(self.milliseconds)
    }

    pub fn settle_time(&self, large: bool) -> Duration {
        let runs = if large { 34 } else { 17 };
        Duration::from_millis(self.settle.unwrap_or(runs * self.milliseconds))
    }

    /// In whole MiB. `available` is the host's free memory.
    pub fn guest_memory(&self, available: u64) -> Result<usize> {
        // A fast link moves about this much in a millisecond.
        let within_reach = self.milliseconds * 48 * MIB;
        let by_default = (4 * GIB).min(within_reach).min(available / 4);
        let bytes = (self.guest_memory.map_or(by_default, |size| size.0) / MIB).max(1) * MIB;
        let (need, free) = (Size(bytes), Size(available));
        ensure!(
            need <= free,
            "the buffers need {need}, and only {free} of memory is free: lower --guest-memory"
        );
        Ok(bytes as usize)
    }
}
