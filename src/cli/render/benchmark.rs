//! The benchmark's report as text.

use std::fmt::Write;

use super::text::{count, duration, table};
use crate::cli::bench::{Figure, Measure, Report, Unit};
use crate::text::size::Size;

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn cells(report: &Report, row: &Measure) -> [String; 9] {
    let against = |name: &str| {
        let reference = report.rows.iter().find(|it| it.name == name && it.op == row.op)?;
        Some(row.bytes_per_second / reference.bytes_per_second)
    };
    // The link limit is a flood of copies, with no requests to count or to time.
    let of_requests = |text: String| if row.name == "link" { "-".into() } else { text };
    [
        row.name.clone(),
        row.op.into(),
        of_requests(count(row.requests_per_second)),
        format!("{:.1}", row.bytes_per_second / 1e9),
        of_requests(duration(row.p50_ns)),
        of_requests(duration(row.p99_ns)),
        row.daemon_cpu_ns.map_or("-".into(), |ns| format!("{:.2} µs", ns / 1e3)),
        against("baseline").map_or("-".into(), |ratio| format!("{ratio:.1}x")),
        against("link").map_or("-".into(), percent),
    ]
}

/// What a row has to say that the table has no column for.
fn remarks(row: &Measure) -> Vec<String> {
    let mut remarks = Vec::new();
    if !row.first_seconds.is_empty() {
        let seconds: Vec<_> = row.first_seconds.iter().map(|&it| count(it as f64)).collect();
        remarks.push(format!("its first seconds did {}", seconds.join(", ")));
    }
    if let Some(share) = row.worst_against_staged {
        remarks.push(format!("at worst {} of --pin never", percent(share)));
    }
    if let Some(share) = row.neighbour_keeps {
        remarks.push(format!("the compute job kept {}", percent(share)));
    }
    remarks
}

fn quantity(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Ratio => format!("{value:.2}"),
        Unit::Share => format!("{:.2}%", value * 100.0),
        Unit::PerSecond => count(value),
        Unit::Nanoseconds if value < 1e4 => format!("{:.2} µs", value / 1e3),
        Unit::Nanoseconds => duration(value as u64),
        Unit::Bytes => Size(value as u64).to_string(),
    }
}

fn figure_cells(figure: &Figure) -> [String; 6] {
    let [reference, of, times] = match &figure.reference {
        Some(reference) => [
            quantity(reference.value, figure.unit),
            reference.what.into(),
            format!("{:.2}x", figure.value / reference.value),
        ],
        None => ["-"; 3].map(String::from),
    };
    let found = quantity(figure.value, figure.unit);
    [figure.row.into(), figure.what.clone(), found, reference, of, times]
}

fn rows(report: &Report) -> String {
    if report.compression.is_empty() {
        let head = ["WORK", "OP", "A SECOND", "GB/S", "P50", "P99", "CPU EACH", "BASELINE", "LINK"];
        table(head, report.rows.iter().map(|row| cells(report, row)))
    } else {
        let head = ["ROW", "WHAT", "FOUND", "REFERENCE", "WHICH IS", "TIMES"];
        table(head, report.compression.iter().map(figure_cells))
    }
}

pub fn benchmark(report: &Report) -> String {
    let ready =
        report.ready_seconds.map_or(String::new(), |seconds| format!(", ready in {seconds:.2} s"));
    let mut text = format!(
        "{}: {}{ready}. The client is libblkio, with buffers anywhere in {}.\n\n{}",
        report.subject,
        Size(report.size),
        Size(report.guest_memory),
        rows(report)
    );
    let mut notes = String::new();
    for row in &report.rows {
        let remarks = remarks(row);
        if !remarks.is_empty() {
            let _ = writeln!(notes, "In {} ({}), {}.", row.name, row.op, remarks.join("; "));
        }
    }
    for reason in &report.left_out {
        let _ = writeln!(notes, "Left out: {reason}.");
    }
    if !notes.is_empty() {
        text = format!("{text}\n{notes}");
    }
    text
}
