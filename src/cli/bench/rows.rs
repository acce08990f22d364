//! The rows that the benchmark can measure.

use std::time::Duration;

use super::load::{Churn, ONE_PAGE, Work};
use super::subject::Variant;
use crate::sys::cpus;

/// The `large` rows have this many times the guest memory of the others.
pub const LARGE: usize = 4;

/// How a row's connection begins.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// Full load has run on it for a while, so the back end has pinned what it wants to.
    Settled,
    /// It is new for reads and again for writes, and each second of its settling is recorded.
    Recorded,
    /// It is new, and the runs begin at once.
    Cold,
}

/// What runs beside a row.
#[derive(Clone, Copy, PartialEq)]
pub enum Beside {
    Nothing,
    /// Another process's arithmetic on the same GPU.
    ComputeJob,
    /// The same row on a `ram` disk, run by run, as `NAME-ram`.
    RamDisk,
}

pub struct Row {
    pub name: String,
    pub work: Work,
    pub variant: Variant,
    pub start: Start,
    pub beside: Beside,
    pub churn: Churn,
    pub large: bool,
    /// The row that has the same load with `--pin never`.
    pub staged_twin: Option<&'static str>,
}

impl Row {
    fn new(name: &str, work: Work) -> Self {
        Self {
            name: name.into(),
            work,
            variant: Variant::Plain,
            start: Start::Settled,
            beside: Beside::Nothing,
            churn: Churn::None,
            large: false,
            staged_twin: None,
        }
    }

    /// Whether this row can use the connection that `last` has left.
    pub fn can_follow(&self, last: &Row) -> bool {
        let setting = |row: &Row| (row.variant, row.large, row.work.interrupts);
        self.start == Start::Settled
            && (last.start == Start::Settled || last.work.queues >= self.work.queues)
            && setting(self) == setting(last)
    }
}

/// The most queues that a row uses. Each takes a core of the client's and one of the daemon's.
pub fn most_queues() -> usize {
    (cpus::count() / 2).clamp(1, 6)
}

pub fn full_load() -> Work {
    Work { depth: 128, queues: most_queues(), ..ONE_PAGE }
}

/// In an order that lets neighbouring rows share a daemon and a connection.
pub fn named() -> Vec<Row> {
    let deep = Work { depth: 256, ..ONE_PAGE };
    let long = Work { depth: 8, queues: most_queues().min(2), ..ONE_PAGE };
    let one_irq = Work { interrupts: true, ..ONE_PAGE };
    let every = |milliseconds| Work { pause: Duration::from_millis(milliseconds), ..one_irq };
    let recorded = |name| Row { start: Start::Recorded, ..Row::new(name, full_load()) };
    let pinned = |name, twin| Row { staged_twin: Some(twin), ..recorded(name) };
    let staged = |name| Row { variant: Variant::Staged, ..recorded(name) };
    let beside_ram = |name, work| Row { beside: Beside::RamDisk, ..Row::new(name, work) };
    vec![
        pinned("4k-multi", "staged"),
        Row::new("4k-depth1", ONE_PAGE),
        Row::new("4k-1q", deep),
        Row::new("4k-1q80", Work { depth: 80, ..ONE_PAGE }),
        Row::new("scattered", Work { segments: 126, ..long }),
        Row { beside: Beside::ComputeJob, ..Row::new("neighbour", full_load()) },
        Row { beside: Beside::ComputeJob, ..Row::new("neighbour-depth1", ONE_PAGE) },
        // It settles under its own load, since some devices pin only for long transfers.
        Row { work: Work { segment_len: 1 << 20, ..long }, ..recorded("1m") },
        Row::new("4k-depth1-irq", one_irq),
        Row::new("4k-1q-irq", Work { interrupts: true, ..deep }),
        Row::new("4k-multi-irq", Work { interrupts: true, ..full_load() }),
        Row::new("1ms", every(1)),
        beside_ram("trickle", every(10)),
        Row { beside: Beside::ComputeJob, ..Row::new("neighbour-trickle", every(10)) },
        Row { start: Start::Cold, ..Row::new("4k-depth1-cold", one_irq) },
        Row { churn: Churn::Holes, ..pinned("holes", "holes-staged") },
        Row { churn: Churn::FreshPages, ..pinned("fresh", "fresh-staged") },
        Row { large: true, ..pinned("large", "large-staged") },
        Row { large: true, variant: Variant::AllPinned, ..pinned("large-pinned", "large-staged") },
        staged("staged"),
        Row { churn: Churn::Holes, ..staged("holes-staged") },
        Row { churn: Churn::FreshPages, ..staged("fresh-staged") },
        Row { large: true, ..staged("large-staged") },
        Row { variant: Variant::Polling, ..beside_ram("1ms-poll", every(1)) },
    ]
}

/// Rising depths, for a plot of throughput against latency.
pub fn sweep() -> Vec<Row> {
    let most = most_queues();
    let mut points = vec![(1, 1), (1, 4), (1, 16), (1, 64)];
    points.extend([(most.min(2), 64), (most.min(4), 64), (most, 64), (most, 256)]);
    points.dedup();
    let loads = points.into_iter().map(|(queues, depth)| Work { queues, depth, ..ONE_PAGE });
    loads.map(|work| Row::new(&format!("sweep-{}x{}", work.queues, work.depth), work)).collect()
}
