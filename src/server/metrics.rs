//! The status as Prometheus's metrics, over just enough HTTP.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{self, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::{Metric, Registry};

use crate::api::link::ExitReason;
use crate::api::status::{DeviceStatus, DiskStatus, Percentiles, QueueStatus, Status};
use crate::sharing::{self, CardStatus};

const TIMEOUT: Duration = Duration::from_secs(2);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// Each client has a thread. Beyond this many, the oldest is hung up on to make room, so idle
/// connections cannot keep a scrape waiting.
const MOST_CLIENTS: usize = 32;

pub fn serve(listener: &TcpListener, status: &(dyn Fn() -> Status + Sync)) {
    let mut clients: VecDeque<Weak<TcpStream>> = VecDeque::new();
    std::thread::scope(|scope| {
        for client in listener.incoming() {
            let Ok(client) = client.map(Arc::new) else {
                std::thread::sleep(TIMEOUT);
                continue;
            };
            clients.retain(|other| other.strong_count() > 0);
            if clients.len() == MOST_CLIENTS
                && let Some(oldest) = clients.pop_front().and_then(|oldest| oldest.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            clients.push_back(Arc::downgrade(&client));
            let thread = std::thread::Builder::new().name("metrics".into());
            let _ = thread.spawn_scoped(scope, move || answer(&client, status));
        }
    });
}

fn answer(mut client: &TcpStream, status: impl Fn() -> Status) -> io::Result<()> {
    client.set_read_timeout(Some(TIMEOUT))?;
    client.set_write_timeout(Some(TIMEOUT))?;
    let began = Instant::now();
    let mut request = [0; 8192];
    let mut len = 0;
    while !request[..len].ends_with(b"\r\n\r\n") && !request[..len].ends_with(b"\n\n") {
        match client.read(&mut request[len..])? {
            count if count > 0 && began.elapsed() < TIMEOUT => len += count,
            _ => return Ok(()),
        }
    }
    let (code, kind, body) = match request.strip_prefix(b"GET /metrics") {
        Some([b' ' | b'?', ..]) => ("200 OK", OPEN_METRICS, render(&status())),
        _ => ("404 Not Found", "text/plain", "Try GET /metrics\n".into()),
    };
    let head = format!("Content-Type: {kind}\r\nContent-Length: {}", body.len());
    let reply = format!("HTTP/1.1 {code}\r\n{head}\r\nConnection: close\r\n\r\n{body}");
    client.write_all(reply.as_bytes())
}

fn render(status: &Status) -> String {
    let mut page = Page::default();
    let mut all = Samples { page: &mut page, labels: Vec::new() };
    all.counter("restarts", "Serving processes that have ended.", status.history.restarts);
    let last = status.history.last_reason;
    for reason in [ExitReason::Requested, ExitReason::Killed, ExitReason::Failed] {
        let mut it = all.with("reason", format!("{reason:?}").to_lowercase());
        let help = "1 for the reason why the last serving process ended.";
        it.flag("last_restart", help, last == Some(reason));
    }
    status.disks.iter().for_each(|it| add_disk(all.with("disk", &it.name), it));
    status.devices.iter().for_each(|it| add_device(all.with("device", &it.device), it));
    status.cards.iter().for_each(|it| add_card(all.with("card", &it.card), it));
    let (mut registry, mut body) = (Registry::with_prefix("vram"), String::new());
    registry.register_collector(Box::new(page));
    encoding::text::encode(&mut body, &registry).expect("writing to a string cannot fail");
    body
}

fn add_disk(mut it: Samples, disk: &DiskStatus) {
    it.gauge("disk_size_bytes", "The disk's size.", disk.size);
    it.flag("disk_connected", "1 while a front end is connected.", disk.client.is_some());
    it.gauge("disk_pinned_bytes", "Guest memory that is pinned.", disk.pinned_bytes);
    it.gauge("disk_parked_bytes", "Data that is parked away from its GPU.", disk.life.parked_bytes);
    let help = "Guests refused because their data is not on the disk.";
    it.counter("disk_refused_guests", help, disk.life.refused_guests);
    let is_refusing = disk.client.as_ref().is_some_and(|client| client.orphaned);
    it.flag("disk_refusing", "1 while the connected guest is refused.", is_refusing);
    let help = "Request latency since the process started.";
    it.percentiles("disk_latency_seconds", help, disk.io.latency);
    it.add("disk_request_duration_seconds", help, Histogram(disk.latency_buckets.clone()));
    it.gauge("disk_memory_limit_bytes", "The limit on memory, the spill aside.", disk.memory_limit);
    if let Some(figures) = disk.compression {
        let help = "Pages that are not zeros, at their full size.";
        it.gauge("compression_stored_bytes", help, figures.stored_bytes);
        it.gauge("compression_memory_bytes", "The memory that they take.", figures.memory_bytes);
        it.gauge("compression_spilled_bytes", "The spill's part of that.", figures.spilled_bytes);
        if let Some(ratio) = figures.ratio.map(ConstGauge::new) {
            it.add("compression_ratio", "Bytes stored for each byte of memory.", ratio);
        }
    }
    if let Some(cache) = disk.cache {
        it.counter("cache_hits", "Pages of 4 KiB that were read from the cache.", cache.hits);
        it.counter("cache_misses", "Pages that were read from the file.", cache.misses);
        let help = "Cached pages that are not zeros, at their full size.";
        it.gauge("cache_cached_bytes", help, cache.cached_bytes);
        it.gauge("cache_memory_bytes", "The memory that they take.", cache.memory_bytes);
        let help = "1 once a flush of the backing file has failed.";
        it.flag("cache_failed_flush", help, cache.has_failed_flush);
    }
    for part in &disk.homes {
        let mut it = it.with("device", &part.device);
        it.gauge("disk_memory_bytes", "Memory that the disk holds.", part.bytes);
        it.gauge("disk_lost_bytes", "Parts of the disk that give I/O errors.", part.lost_bytes);
    }
    for QueueStatus { index, io } in &disk.queues {
        let mut it = it.with("queue", index);
        it.counter("request_errors", "Requests that failed.", io.errors);
        for (op, requests, bytes) in [
            ("read", io.reads, io.read_bytes),
            ("write", io.writes, io.written_bytes),
            ("discard", io.discards, io.discarded_bytes),
            ("other", io.others, 0),
        ] {
            it.with("op", op).counter("requests", "Requests that succeeded.", requests);
            it.with("op", op).counter("request_bytes", "Their bytes.", bytes);
        }
    }
}

fn add_card(mut it: Samples, card: &CardStatus) {
    it.gauge("card_held_bytes", "What all disks hold on the card.", card.held_bytes);
    for reason in sharing::Reason::ALL {
        let bytes = if card.reason == Some(reason) { card.parked_bytes } else { 0 };
        let help = "Data that is off the card with no hold, by the reason.";
        it.with("reason", reason.name()).gauge("card_parked_bytes", help, bytes);
    }
    it.gauge("card_keep_free_bytes", "The headroom, while the card is watched.", card.keep_free);
    it.gauge("card_limit_bytes", "The most that the disks may hold.", card.vram_limit);
    it.flag("card_stuck", "1 while data cannot move as it should.", card.why_stuck.is_some());
}

fn add_device(mut it: Samples, device: &DeviceStatus) {
    it.flag("device_failed", "1 once the device is out of use.", device.failure.is_some());
    it.gauge("device_size_bytes", "All of the device's memory.", device.total_bytes);
    it.gauge("device_used_bytes", "Memory that disks hold on the device.", device.used_bytes);
    it.gauge("device_free_bytes", "Memory that no program uses, where known.", device.free_bytes);
    it.gauge("device_resident_bytes", "Our memory in VRAM, where known.", device.resident_bytes);
    for method in &device.methods {
        let help = "1 if the method is used.";
        let mut it = it.with("way", method.method);
        it.with("state", method.state).flag("device_way_used", help, method.used);
    }
    it.counter("device_errors", "Transfers that failed.", device.errors);
    let help = "Latency of a sample of the transfers.";
    it.percentiles("device_latency_seconds", help, device.latency);
    it.add("device_transfer_duration_seconds", help, Histogram(device.latency_buckets.clone()));
    let bytes = [device.pinned_bytes, device.staged_bytes, device.cpu_bytes];
    for (path, bytes) in ["pinned", "staged", "cpu"].into_iter().zip(bytes) {
        it.with("path", path).counter("device_bytes", "Bytes moved, by path.", bytes);
    }
}

type Text = &'static str;
type Labels = Vec<(Text, String)>;
type Sample = (Labels, Box<dyn Metric>);

/// The samples of each family, by its name and its help. The format wants them together.
#[derive(Debug, Default)]
struct Page(BTreeMap<(Text, Text), Vec<Sample>>);

impl Collector for Page {
    fn encode(&self, mut out: encoding::DescriptorEncoder) -> fmt::Result {
        for ((name, help), samples) in &self.0 {
            let mut family = out.encode_descriptor(name, help, None, samples[0].1.metric_type())?;
            samples.iter().try_for_each(|(labels, it)| it.encode(family.encode_family(labels)?))?;
        }
        Ok(())
    }
}

/// Adds samples that have the same labels to a page.
struct Samples<'a> {
    page: &'a mut Page,
    labels: Labels,
}

impl Samples<'_> {
    fn with(&mut self, label: Text, value: impl ToString) -> Samples<'_> {
        let labels = [&self.labels[..], &[(label, value.to_string())]].concat();
        Samples { page: self.page, labels }
    }

    fn add(&mut self, name: Text, help: Text, sample: impl Metric) {
        self.page.0.entry((name, help)).or_default().push((self.labels.clone(), Box::new(sample)));
    }

    /// The library appends `_total` to the name.
    fn counter(&mut self, name: Text, help: Text, count: u64) {
        self.add(name, help, ConstCounter::new(count));
    }

    fn gauge(&mut self, name: Text, help: Text, value: impl Into<Option<u64>>) {
        if let Some(value) = value.into() {
            self.add(name, help, ConstGauge::new(value));
        }
    }

    fn flag(&mut self, name: Text, help: Text, is_set: bool) {
        self.gauge(name, help, u64::from(is_set));
    }

    fn percentiles(&mut self, name: Text, help: Text, latency: Percentiles) {
        for (percentile, ns) in ["50", "99", "99.9"].into_iter().zip(latency.all()) {
            self.with("percentile", percentile).add(name, help, ConstGauge::new(ns as f64 / 1e9));
        }
    }
}

/// Latencies as in [`DiskStatus::latency_buckets`], shown with a bucket for each doubling from 1 µs
/// to 17 s. Only the buckets' limits are known, so the sum is up to an eighth too high.
#[derive(Debug)]
struct Histogram(Vec<(u64, u64)>);

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let limits = (10..=34).map(|power| (1u64 << power) as f64 / 1e9).chain([f64::INFINITY]);
        let mut buckets: Vec<_> = limits.map(|limit| (limit, 0)).collect();
        let (mut sum, mut total) = (0.0, 0);
        for &(ns, count) in &self.0 {
            let seconds = ns as f64 / 1e9;
            let index = buckets.partition_point(|&(limit, _)| limit < seconds);
            buckets[index].1 += count;
            (sum, total) = (sum + seconds * count as f64, total + count);
        }
        encoder.encode_histogram::<NoLabelSet>(sum, total, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
