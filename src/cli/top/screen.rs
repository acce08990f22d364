//! What `top` shows: the newest status, with rates and latencies from the ones before it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use ratatui::style::Stylize;
use ratatui::text::Line;

use crate::api::status::{DeviceStatus, DiskStatus, Io, Status};
use crate::cli::render;
use crate::text::size::Size;
use crate::transfer::Latencies;

/// Latencies are those of the requests since this many looks ago. A look comes every second.
const RECENT_LOOKS: usize = 5;

/// The last few statuses of one serving process, oldest first.
#[derive(Default)]
pub struct Looks(VecDeque<(Status, Instant)>);

fn table_lines<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<Line<'static>> {
    let mut lines: Vec<_> =
        render::table(head, rows).lines().map(|text| Line::from(text.to_owned())).collect();
    lines[0] = lines[0].clone().reversed();
    lines
}

fn device_lines(devices: &[DeviceStatus]) -> Vec<Line<'static>> {
    let known = |bytes: Option<u64>| bytes.map_or("unknown".into(), |it| Size(it).to_string());
    let row = |device: &DeviceStatus| {
        let used_by_all = device.free_bytes.map(|free| device.total_bytes.saturating_sub(free));
        [
            device.device.to_string(),
            Size(device.used_bytes).to_string(),
            known(used_by_all),
            known(device.free_bytes),
            Size(device.total_bytes).to_string(),
        ]
    };
    let mut lines =
        table_lines(["DEVICE", "DISKS", "USED", "FREE", "TOTAL"], devices.iter().map(row));
    for device in devices {
        if let Some(why) = &device.failure {
            lines.push(Line::from(format!("{} has FAILED: {why}", device.device)).red());
        }
    }
    lines
}

fn heading_lines(disk: &DiskStatus) -> Vec<Line<'static>> {
    let title = format!("{}: {}, client: {}", disk.name, Size(disk.size), render::client(disk));
    let mut lines = vec![Line::from(title).bold()];
    if disk.life.parked_bytes > 0 || !disk.life.holds.is_empty() {
        let mut text = format!("{} PARKED", Size(disk.life.parked_bytes));
        if !disk.life.holds.is_empty() {
            text += &format!(", held by {}", disk.life.holds.join(", "));
        }
        lines.push(Line::from(text).yellow());
    }
    if let Some(compression) = &disk.compression {
        lines.push(Line::from(render::compression(compression)));
    }
    for home in &disk.homes {
        let line = Line::from(render::home(home));
        lines.push(if home.lost_bytes > 0 { line.red() } else { line });
    }
    lines
}

/// Reads and writes a second, in requests and in bytes, between two counts.
fn rates(old: &Io, new: &Io, seconds: f64) -> [String; 4] {
    let rate = |count: fn(&Io) -> u64| count(new).saturating_sub(count(old)) as f64 / seconds;
    [
        render::count(rate(|io| io.reads)),
        Size(rate(|io| io.read_bytes) as u64).to_string(),
        render::count(rate(|io| io.writes)),
        Size(rate(|io| io.written_bytes) as u64).to_string(),
    ]
}

/// The median and the 99th percentile of the requests that `new` has and `old` lacks.
fn latencies_between(old: &[(u64, u64)], new: &[(u64, u64)]) -> [String; 2] {
    let old: BTreeMap<_, _> = old.iter().copied().collect();
    let added = new.iter().map(|&(limit, count)| {
        (limit, count.saturating_sub(old.get(&limit).copied().unwrap_or(0)))
    });
    let recent = Latencies::from_buckets(added);
    [0.5, 0.99].map(|fraction| render::duration(recent.percentile(fraction)))
}

impl Looks {
    /// Takes a new look, and returns what is to be shown.
    pub fn lines(&mut self, status: Status, now: Instant) -> Vec<Line<'static>> {
        // A new serving process counts from zero.
        self.0.retain(|(earlier, _)| earlier.pid == status.pid);
        let mut lines = device_lines(&status.devices);
        for disk in &status.disks {
            lines.push(Line::default());
            lines.extend(heading_lines(disk));
            lines.extend(self.queue_lines(disk, now));
        }
        if self.0.len() == RECENT_LOOKS {
            self.0.pop_front();
        }
        self.0.push_back((status, now));
        lines
    }

    fn queue_lines(&self, disk: &DiskStatus, now: Instant) -> Vec<Line<'static>> {
        let mut earlier = self.0.iter().filter_map(|(status, when)| {
            Some((status.disks.iter().find(|other| other.name == disk.name)?, *when))
        });
        let (oldest, _) = earlier.clone().next().unwrap_or((disk, now));
        let (previous, then) = earlier.next_back().unwrap_or((disk, now));
        let seconds = (now - then).as_secs_f64().max(1e-3);
        let row = |name: String, old: &Io, new: &Io, [p50, p99]: [String; 2]| {
            let [reads, read, writes, written] = rates(old, new, seconds);
            [name, reads, read, writes, written, new.errors.to_string(), p50, p99]
        };
        let latencies = latencies_between(&oldest.latency_buckets, &disk.latency_buckets);
        let mut rows = vec![row("all".into(), &previous.io, &disk.io, latencies)];
        // With one queue, its row would only repeat the sum.
        for queue in disk.queues.iter().filter(|_| disk.queues.len() > 1) {
            let old = previous.queues.iter().find(|other| other.index == queue.index);
            let old = old.map(|old| old.io.clone()).unwrap_or_default();
            rows.push(row(queue.index.to_string(), &old, &queue.io, Default::default()));
        }
        let head = ["QUEUE", "READS/S", "READ/S", "WRITES/S", "WRITTEN/S", "ERRORS", "P50", "P99"];
        table_lines(head, rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_come_from_two_counts_and_are_never_negative() {
        let io = |reads| Io { reads, read_bytes: reads * 4096, ..Io::default() };
        assert_eq!(rates(&io(500), &io(2548), 2.0)[..2], ["1024", "4 MiB"]);
        assert_eq!(rates(&io(2548), &io(7), 1.0)[..2], ["0", "0 B"]);
    }

    #[test]
    fn latencies_leave_the_old_requests_out() {
        let (fast, slow) = (8192, 8 << 20);
        let old = [(fast, 1_000_000)];
        let new = [(fast, 1_000_000), (slow, 3)];
        assert_eq!(latencies_between(&old, &new), [slow, slow].map(render::duration));
        assert_eq!(latencies_between(&[], &new), [fast, fast].map(render::duration));
        assert_eq!(latencies_between(&new, &new), ["-", "-"]);
    }
}
