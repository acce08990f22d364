//! Gathers what `status` reports.

use std::sync::Arc;

use super::served::ServedDisk;
use super::state::Server;
use crate::api::status::*;
use crate::device::{Class, Spec};
use crate::disk::{Disk, QueueStats};
use crate::store::Usage;
use crate::text::size::Size;
use crate::transfer::{CopyMethod, Latencies, MethodVerdict, OpenDevice, Pinning};

pub fn of_daemon(server: &Server) -> Status {
    let disks: Vec<_> = server.all().iter().map(|served| of_disk(server, served)).collect();
    let devices =
        server.pool.all().iter().map(|device| of_device(server, device, &disks)).collect();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        history: server.history.clone(),
        seccomp: server.at_start.seccomp.unwrap_or_default(),
        stop_deferred: server.stop.lock().deferred.is_some(),
        landlock: Some(server.landlock),
        devices,
        disks,
        cards: server.sharing.statuses(),
    }
}

pub fn of_disk(server: &Server, served: &ServedDisk) -> DiskStatus {
    let ServedDisk { disk, spec, .. } = served;
    let (failed, usage) = (server.faults.failed(), disk.store.usage());
    let is_automatic = spec.layout.devices.iter().all(|device| *device == Spec::Auto);
    let holds = server.park_requests().names_on(disk.name());
    let lives_off_gpus = |it: &Usage| !it.device.is_gpu() && it.parked_bytes == 0;
    let of_cache = disk.store.cache().map(|cache| cache.pieces().usage()).unwrap_or_default();
    let parts = |usage: &[Usage]| {
        usage.iter().map(|it| of_part(disk, it, failed.get(&it.device))).collect()
    };
    let queues = disk.queues.chunks(1).map(of_queues).enumerate();
    let queues = queues.map(|(index, io)| QueueStatus { index, io });
    DiskStatus {
        name: disk.name().into(),
        socket_path: spec.socket_path.clone(),
        block_device: served.export.block_device(),
        size: disk.store.size(),
        serial: disk.settings.serial.clone(),
        read_only: disk.settings.read_only,
        thin: disk.store.is_thin(),
        compression: disk.store.compression(),
        backing: spec.backing.clone(),
        base: spec.base.clone(),
        cache: disk.store.cache_status(),
        memory_limit: disk.store.memory_limit(),
        can_run_out: disk.store.can_run_out(),
        fell_back: is_automatic
            && holds.is_empty()
            && usage.iter().chain(&of_cache).all(lives_off_gpus),
        limits: disk.limiter.get(),
        pinned_bytes: disk.pinning.pinned(),
        client: served.export.client(),
        mirror: served.mirroring.status(),
        started_from: served.exit_image.as_ref().and_then(|image| image.started_from.clone()),
        homes: parts(&usage),
        cache_homes: parts(&of_cache),
        life: DiskLife {
            owner: spec.owner.clone(),
            refused_guests: disk.refusals.get(),
            holds,
            parked_bytes: usage.iter().map(|it| it.parked_bytes).sum(),
        },
        io: of_queues(&disk.queues),
        latency_buckets: Latencies::of(disk.queues.iter().map(|it| &it.latencies)).buckets(),
        queues: queues.filter(|queue| queue.io.requests() > 0).collect(),
    }
}

fn of_queues(queues: &[QueueStats]) -> IoCounts {
    let sum = |count: fn(&QueueStats) -> u64| queues.iter().map(count).sum();
    IoCounts {
        reads: sum(|it| it.reads.requests.get()),
        read_bytes: sum(|it| it.reads.bytes.get()),
        writes: sum(|it| it.writes.requests.get()),
        written_bytes: sum(|it| it.writes.bytes.get()),
        discards: sum(|it| it.discards.requests.get()),
        discarded_bytes: sum(|it| it.discards.bytes.get()),
        others: sum(|it| it.others.requests.get()),
        errors: sum(|it| it.errors.get()),
        latency: Percentiles::of(&Latencies::of(queues.iter().map(|it| &it.latencies))),
    }
}

/// `failure` says why the device is out of use.
fn of_part(disk: &Disk, usage: &Usage, failure: Option<&String>) -> DiskPart {
    let open = usage.open.as_ref();
    DiskPart {
        device: usage.device.clone(),
        name: open.map_or("not open".into(), |device| device.info.describe()),
        bytes: usage.bytes,
        lost_bytes: usage.lost_bytes,
        survives_crash: open.is_some_and(|device| device.capabilities.exports),
        engine: match failure {
            Some(why) => format!("none (failed: {why})"),
            None => open.map_or("none".into(), |device| device.describe(disk.settings.engine)),
        },
        pin: open.map_or("none".into(), |device| pin_mode(device, &disk.pinning)),
        notes: open.map(notes).unwrap_or_default(),
    }
}

fn of_device(server: &Server, device: &Arc<OpenDevice>, disks: &[DiskStatus]) -> DeviceStatus {
    let caches = server.pool.budget.caches_on(&device.spec);
    let cached_bytes: u64 = caches.iter().map(|cache| cache.bytes_on(&device.spec)).sum();
    let parts = disks.iter().flat_map(|disk| &disk.homes).filter(|it| it.device == device.spec);
    let codec_failure = device.codec_verdict().map(|verdict| verdict.err().map(String::from));
    let traffic = device.health.traffic();
    let free_bytes = device.recent_free_memory();
    let method = |verdict: &MethodVerdict| CopyMethodStatus {
        method: verdict.method,
        state: verdict.state,
        used: device.proof.methods.allows(verdict.method),
        why: verdict.why.clone(),
    };
    DeviceStatus {
        device: device.spec.clone(),
        name: device.info.name.clone(),
        pci: device.info.pci.clone(),
        total_bytes: device.info.total,
        used_bytes: parts.map(|part| part.bytes).sum::<u64>() + cached_bytes,
        failure: device.failure().map(ToString::to_string),
        transfers: traffic.transfers,
        pinned_bytes: traffic.pinned_bytes,
        staged_bytes: traffic.staged_bytes,
        cpu_bytes: traffic.cpu_bytes,
        errors: traffic.errors,
        latency: Percentiles::of(&traffic.latencies),
        latency_buckets: traffic.latencies.buckets(),
        driver: device.driver_version.clone(),
        methods: device.proof.methods.verdicts.iter().map(method).collect(),
        proof_ns: device.proof.took.as_nanos() as u64,
        codec: codec_failure.map(|why_unused| CodecStatus { why_unused }),
        resident_bytes: device.resident_memory(),
        free_bytes,
        room_known: !device.free_memory_is_unknown(),
        idle_cost: device.idle_cost(),
    }
}

fn notes(device: &Arc<OpenDevice>) -> Vec<String> {
    let mut notes = Vec::from_iter(device.idle_cost().or_else(|| device.sleep_cost()));
    let is_discrete = device.info.class == Class::Discrete;
    if is_discrete && device.recent_free_memory().is_none() && device.free_memory_is_unknown() {
        let doubt = "The driver does not tell how much VRAM is free. If other programs need it, \
                     part of the disk may end up in host RAM";
        notes.push(doubt.into());
    }
    notes
}

fn pin_mode(device: &OpenDevice, pinning: &Pinning) -> String {
    if device.capabilities.cpu_copies {
        "not needed".into()
    } else if pinning.limit == 0 {
        "staged (pinning is turned off)".into()
    } else if device.capabilities.pin_from.is_none() {
        let why = device.proof.methods.verdict(CopyMethod::Pinned).and_then(|it| it.why.as_deref());
        format!("staged ({})", why.unwrap_or("this device does not use guest memory in place"))
    } else if let Some(why) = pinning.refusal() {
        format!("some or all staged ({why})")
    } else {
        format!("pinned where busy, up to {}", Size(pinning.limit))
    }
}
