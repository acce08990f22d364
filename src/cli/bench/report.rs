//! What the benchmark found.

use serde::Serialize;

use super::figure::Figure;
use crate::device::Op;

/// How many times each row is run.
pub const RUNS: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Report {
    pub subject: String,
    pub size: u64,
    /// The memory in which the buffers lie.
    pub guest_memory: u64,
    pub ready_seconds: Option<f64>,
    pub rows: Vec<Measure>,
    /// What `--compress` has found, in place of `rows`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub compression: Vec<Figure>,
    /// The rows that this machine cannot run, each with the reason.
    pub left_out: Vec<String>,
}

/// The median rate of a row's runs, and the latencies of all.
#[derive(Clone, Serialize)]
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
    /// The least share that any of those seconds, or the runs, had of the same with `--pin never`.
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
    /// Adds what another thread did at the same time.
    pub fn merge(&mut self, other: Sample) {
        self.requests += other.requests;
        self.per_second += other.per_second;
        self.latencies_ns.extend(other.latencies_ns);
        self.seconds.resize(self.seconds.len().max(other.seconds.len()), 0);
        for (sum, requests) in self.seconds.iter_mut().zip(other.seconds) {
            *sum += requests;
        }
    }
}

impl Measure {
    /// Sums up at least one run of requests that were `bytes` long.
    pub fn of(name: &str, op: Op, bytes: usize, mut samples: Vec<Sample>) -> Self {
        let requests: u64 = samples.iter().map(|sample| sample.requests).sum();
        let cpu_ns: Option<u64> = samples.iter().map(|sample| sample.daemon_cpu_ns).sum();
        samples.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        let per_second = samples[samples.len() / 2].per_second;
        let mut latencies_ns: Vec<_> = samples.into_iter().flat_map(|it| it.latencies_ns).collect();
        latencies_ns.sort_unstable();
        let percentile = |percent: usize| {
            latencies_ns.get(latencies_ns.len() * percent / 100).copied().unwrap_or(0)
        };
        Self {
            name: name.into(),
            op: if op == Op::Read { "read" } else { "write" },
            requests_per_second: per_second,
            bytes_per_second: per_second * bytes as f64,
            p50_ns: percentile(50),
            p99_ns: percentile(99),
            daemon_cpu_ns: cpu_ns.map(|ns| ns as f64 / requests as f64),
            first_seconds: Vec::new(),
            worst_against_staged: None,
            neighbour_keeps: None,
        }
    }

    /// Holds each second against the same second of `other`, and the runs against its runs.
    pub fn worst_against(&self, other: &Measure) -> f64 {
        let seconds = self.first_seconds.iter().zip(&other.first_seconds);
        seconds
            .map(|(&ours, &theirs)| ours as f64 / theirs.max(1) as f64)
            .fold(self.requests_per_second / other.requests_per_second, f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(first_seconds: &[u64], per_second: f64) -> Measure {
        let runs = vec![Sample { per_second, ..Sample::default() }];
        Measure { first_seconds: first_seconds.into(), ..Measure::of("", Op::Read, 1, runs) }
    }

    #[test]
    fn the_worst_second_is_held_against_the_same_second() {
        let staged = measure(&[100, 400, 400], 400.0);
        assert_eq!(measure(&[150, 200, 900], 900.0).worst_against(&staged), 0.5);
        assert_eq!(measure(&[150, 800, 900], 100.0).worst_against(&staged), 0.25);
    }
}
