//! The benchmark's report as text.

use super::{count, duration, table};
use crate::bench::{Measure, Report};
use crate::size::Size;

pub fn benchmark(report: &Report) -> String {
    let reference =
        |name: &str, op: &str| report.rows.iter().find(|row| row.name == name && row.op == op);
    let row = |it: &Measure| {
        let ratio =
            |name, of: fn(&Measure) -> f64| reference(name, it.op).map(|other| of(it) / of(other));
        [
            it.name.clone(),
            it.op.into(),
            count(it.requests_per_second),
            format!("{:.1}", it.bytes_per_second / 1e9),
            duration(it.p50_ns),
            duration(it.p99_ns),
            it.daemon_cpu_ns.map_or("-".into(), |ns| format!("{:.2} µs", ns / 1e3)),
            ratio("baseline", |it| it.bytes_per_second)
                .map_or("-".into(), |ratio| format!("{ratio:.1}x")),
            ratio("link", |it| it.bytes_per_second)
                .map_or("-".into(), |ratio| format!("{:.0}%", ratio * 100.0)),
        ]
    };
    let head = ["WORK", "OP", "A SECOND", "GB/S", "P50", "P99", "CPU EACH", "BASELINE", "LINK"];
    let ready =
        report.ready_seconds.map_or(String::new(), |seconds| format!(", ready in {seconds:.2} s"));
    format!(
        "{}: {}{ready}. The client is libblkio.\n\n{}",
        report.subject,
        Size(report.size),
        table(head, report.rows.iter().map(row))
    )
}
