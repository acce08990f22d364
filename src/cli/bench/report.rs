//! What the benchmark found, as JSON and as text.

use std::time::Instant;

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

use crate::cli::output::{count, duration, size, table};
use crate::device::Op;

/// How many times each row is run.
pub const RUNS: usize = 3;

#[derive(Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct BenchReport {
    pub subject: String,
    pub size: u64,
    /// The memory in which the buffers lie.
    pub guest_memory: u64,
    pub ready_seconds: Option<f64>,
    pub rows: Vec<Measure>,
    /// What `--compress` has found, in place of `rows`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub compression: Vec<Figure>,
    /// Likewise for `--sharing`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sharing: Vec<Figure>,
    /// Likewise for `--cached`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cached: Vec<Figure>,
    /// The rows that this machine cannot run, each with the reason.
    pub left_out: Vec<String>,
}

impl BenchReport {
    pub fn text(&self) -> String {
        let figures =
            itertools::chain!(&self.compression, &self.sharing, &self.cached).collect_vec();
        let rows = if figures.is_empty() {
            let head = "WORK|OP|A SECOND|GB/S|P50|P99|CPU EACH|BASELINE|LINK";
            table(head, self.rows.iter().map(|row| self.cells(row)))
        } else {
            let head = "ROW|WHAT|FOUND|REFERENCE|WHICH IS|TIMES";
            table(head, figures.into_iter().map(Figure::cells))
        };
        let mut text = format!("{}: {}", self.subject, size(self.size));
        text.extend(self.ready_seconds.map(|seconds| format!(", ready in {seconds:.2} s")));
        text += ". The client is libblkio, with buffers anywhere in ";
        text += &format!("{}.\n\n{rows}\n", size(self.guest_memory));
        text.extend(self.rows.iter().filter_map(Measure::remarks));
        text.extend(self.left_out.iter().map(|reason| format!("Left out: {reason}.\n")));
        text
    }

    fn cells(&self, row: &Measure) -> [String; 9] {
        let against = |name: &str| {
            let reference = self.rows.iter().find(|it| it.name == name && it.op == row.op)?;
            Some(row.bytes_per_second / reference.bytes_per_second)
        };
        // The link limit is a flood of copies, with no requests to count or to time.
        let [rate, p50, p99] = match row.name.as_str() {
            "link" => ["-"; 3].map(Into::into),
            _ => [count(row.requests_per_second), duration(row.p50_ns), duration(row.p99_ns)],
        };
        let bandwidth = format!("{:.1}", row.bytes_per_second / 1e9);
        let cpu = row.daemon_cpu_ns.map_or("-".into(), |ns| format!("{:.2} µs", ns / 1e3));
        let baseline = against("baseline").map_or("-".into(), |ratio| format!("{ratio:.1}x"));
        let link = against("link").map_or("-".into(), percent);
        [row.name.clone(), row.op.into(), rate, bandwidth, p50, p99, cpu, baseline, link]
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

/// The median rate of a row's runs, and the latencies of all.
#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Measure {
    pub name: String,
    pub op: &'static str,
    pub requests_per_second: f64,
    pub bytes_per_second: f64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    /// The CPU time of all the back end's threads and processes, for each request.
    pub daemon_cpu_ns: Option<f64>,
    /// The requests in each second from the start of the connection, before the runs.
    pub first_seconds: Vec<u64>,
    /// The lowest ratio to the same row with `--pin never`, over `first_seconds` and the runs.
    pub worst_against_staged: Option<f64>,
    /// The share of its throughput that a compute job on the same GPU kept.
    pub neighbour_keeps: Option<f64>,
}

/// One run.
#[derive(Default)]
pub struct Sample {
    pub requests: u64,
    pub per_second: f64,
    pub latencies_ns: Vec<u64>,
    /// The requests in each second, the last of which is incomplete.
    pub seconds: Vec<u64>,
    pub daemon_cpu_ns: Option<u64>,
}

impl Sample {
    /// Runs `run` for each item on a thread of its own, and adds up the results.
    pub fn in_parallel<T: Send>(
        items: impl IntoIterator<Item = T>,
        run: impl Fn(T) -> Result<Self> + Sync,
    ) -> Result<Self> {
        std::thread::scope(|scope| {
            let threads: Vec<_> = items.into_iter().map(|it| scope.spawn(|| run(it))).collect();
            let mut sum = Self::default();
            for thread in threads {
                let part = thread.join().ok().context("a thread failed")??;
                sum.requests += part.requests;
                sum.per_second += part.per_second;
                sum.latencies_ns.extend(part.latencies_ns);
                sum.seconds.resize(sum.seconds.len().max(part.seconds.len()), 0);
                sum.seconds.iter_mut().zip(part.seconds).for_each(|(sum, part)| *sum += part);
            }
            Ok(sum)
        })
    }

    /// Sets the rate to that of all the time since `began`.
    pub fn since(self, began: Instant) -> Self {
        Self { per_second: self.requests as f64 / began.elapsed().as_secs_f64(), ..self }
    }
}

impl Measure {
    /// Sums up at least one run of requests that were `bytes` long.
    pub fn of(name: &str, op: Op, bytes: usize, mut samples: Vec<Sample>) -> Self {
        let requests: u64 = samples.iter().map(|sample| sample.requests).sum();
        let cpu_ns: Option<u64> = samples.iter().map(|sample| sample.daemon_cpu_ns).sum();
        samples.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        let per_second = samples[samples.len() / 2].per_second;
        let mut latencies: Vec<_> = samples.into_iter().flat_map(|it| it.latencies_ns).collect();
        latencies.sort_unstable();
        let percentile = |rank: usize| *latencies.get(latencies.len() * rank / 100).unwrap_or(&0);
        Self {
            name: name.into(),
            op: if op == Op::Read { "read" } else { "write" },
            requests_per_second: per_second,
            bytes_per_second: per_second * bytes as f64,
            p50_ns: percentile(50),
            p99_ns: percentile(99),
            daemon_cpu_ns: cpu_ns.map(|ns| ns as f64 / requests as f64),
            ..Self::default()
        }
    }

    /// Compares each second with the same second of `other`, and the runs with its runs.
    pub fn worst_against(&self, other: &Measure) -> f64 {
        let seconds = self.first_seconds.iter().zip(&other.first_seconds);
        let shares = seconds.map(|(&ours, &theirs)| ours as f64 / theirs.max(1) as f64);
        shares.fold(self.requests_per_second / other.requests_per_second, f64::min)
    }

    /// A line about what the table has no column for.
    fn remarks(&self) -> Option<String> {
        let seconds = self.first_seconds.iter().map(|&it| count(it as f64)).join(", ");
        let remarks = [
            (!seconds.is_empty()).then(|| format!("its first seconds did {seconds}")),
            self.worst_against_staged.map(|it| format!("at worst {} of --pin never", percent(it))),
            self.neighbour_keeps.map(|it| format!("the compute job kept {}", percent(it))),
        ];
        let remarks = remarks.iter().flatten().join("; ");
        (!remarks.is_empty()).then(|| format!("In {} ({}), {remarks}.\n", self.name, self.op))
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    /// One quantity divided by another of the same kind.
    Ratio,
    /// A ratio that is shown as a percentage.
    Share,
    PerSecond,
    Nanoseconds,
    Bytes,
    BytesPerSecond,
    Watts,
}

/// One finding of `--compress`, `--sharing` or `--cached`.
#[derive(Serialize)]
pub struct Figure {
    row: &'static str,
    what: String,
    unit: Unit,
    value: f64,
    /// What the figure is compared with. It is from the same run, and in the same unit.
    reference: Option<Reference>,
}

#[derive(Serialize)]
struct Reference {
    what: &'static str,
    value: f64,
}

impl Figure {
    /// It belongs to no row until [`Self::in_row`].
    pub fn new(what: impl Into<String>, unit: Unit, value: f64) -> Self {
        Self { row: "", what: what.into(), unit, value, reference: None }
    }

    pub fn in_row(self, row: &'static str) -> Self {
        Self { row, ..self }
    }

    pub fn against(self, what: &'static str, value: f64) -> Self {
        Self { reference: Some(Reference { what, value }), ..self }
    }

    fn cells(&self) -> [String; 6] {
        let quantity = |value: f64| match self.unit {
            Unit::Ratio => format!("{value:.2}"),
            Unit::Share => format!("{:.2}%", value * 100.0),
            Unit::PerSecond => count(value),
            Unit::Nanoseconds if value < 1e4 => format!("{:.2} µs", value / 1e3),
            Unit::Nanoseconds => duration(value as u64),
            Unit::Bytes => size(value as u64),
            Unit::BytesPerSecond => format!("{:.1} GB/s", value / 1e9),
            Unit::Watts => format!("{value:.1} W"),
        };
        let times = |reference: f64| {
            if reference > 0.0 { format!("{:.2}x", self.value / reference) } else { "-".into() }
        };
        let [reference, of, times] = match &self.reference {
            Some(it) => [quantity(it.value), it.what.into(), times(it.value)],
            None => ["-"; 3].map(Into::into),
        };
        [self.row.into(), self.what.clone(), quantity(self.value), reference, of, times]
    }
}

/// Names `row` in each of its figures, or in its error.
pub fn label_with_row(row: &'static str, figures: Result<Vec<Figure>>) -> Result<Vec<Figure>> {
    let figures = figures.context(format!("the row '{row}'"))?;
    Ok(figures.into_iter().map(|figure| figure.in_row(row)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(first_seconds: &[u64], per_second: f64) -> Measure {
        let runs = vec![Sample { per_second, ..Sample::default() }];
        Measure { first_seconds: first_seconds.into(), ..Measure::of("", Op::Read, 1, runs) }
    }

    #[test]
    fn the_worst_second_is_compared_with_the_same_second() {
        let staged = measure(&[100, 400, 400], 400.0);
        assert_eq!(measure(&[150, 200, 900], 900.0).worst_against(&staged), 0.5);
        assert_eq!(measure(&[150, 800, 900], 100.0).worst_against(&staged), 0.25);
    }
}
