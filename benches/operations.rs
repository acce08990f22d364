//! Times what `vhost-user-vram bench` does not: start-up, recovery, moves, limits, idling, and
//! sharing a GPU.
//!
//!     cargo bench --bench operations -- cuda:0

#[path = "../tests/suite/support/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only a part of the tests' tools is needed")]
mod support;

use std::process::Command;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cudarc::driver::sys as cuda;
use serde_json::Value;
use support::front::{DATA, OUT};
use support::ring::readable;
use support::*;

const GIB: u64 = 1 << 30;

fn rates(daemon: &Daemon, rows: &str, milliseconds: u32) -> Vec<f64> {
    measure(daemon, rows, milliseconds, "requests-per-second")
}

/// Runs `bench` on a daemon's socket, and returns one field of each row.
fn measure(daemon: &Daemon, rows: &str, milliseconds: u32, field: &str) -> Vec<f64> {
    let mut bench = Command::new(daemon::binary());
    bench.args(["bench", "--json", "--allow-writes", "--only", rows, "--milliseconds"]);
    bench.arg(milliseconds.to_string()).arg("--socket-path").arg(daemon.socket());
    let report: Value = serde_json::from_str(&output_of(&mut bench)).unwrap();
    let value = |row: &Value| row[field].as_f64().unwrap().round();
    report["rows"].as_array().unwrap().iter().map(value).collect()
}

/// The longest that one write at a time waits while `operation` runs.
fn longest_wait(
    front: &mut Front,
    operation: impl FnOnce() -> String + Send,
) -> (String, Duration) {
    front.read(0, 4096).unwrap();
    let (pages, mut longest) = (front.capacity() / 4096, Duration::ZERO);
    let said = during(operation, || {
        let (chain, began) = (
            front.chain(OUT, fastrand::u64(..pages) * 4096, &[readable(DATA, 4096)]),
            Instant::now(),
        );
        front.run(0, &chain).unwrap();
        longest = longest.max(began.elapsed());
    });
    (said.trim().into(), longest)
}

fn stall_of_a_kill(daemon: &Daemon, front: &mut Front) -> Duration {
    let kill = || {
        daemon.kill_child();
        daemon.status().to_string()
    };
    longest_wait(front, kill).1
}

fn recovery_and_moves(device: &str) {
    let daemon = Daemon::start(&format!("--size 8G --device {device}"));
    rates(&daemon, "4k-depth1", 1);
    let mut front = Front::connect(&daemon.socket());
    println!("8 GiB: a kill stalls I/O for {:.0?}", stall_of_a_kill(&daemon, &mut front));
    let restart = || {
        daemon.run("restart");
        pause(100);
        String::new()
    };
    println!("8 GiB: a restart stalls I/O for {:.0?}", longest_wait(&mut front, restart).1);
    for (from, to) in [(device, "ram"), ("ram", device)] {
        let (said, wait) =
            longest_wait(&mut front, || daemon.run(&format!("move --from {from} --to {to}")));
        println!("{from} to {to}: {said} The longest wait was {wait:.1?}.");
    }
}

fn large_disk(device: &str) {
    let began = Instant::now();
    let daemon = Daemon::start(&format!("--size {} --device {device}", 64 * GIB));
    println!(
        "64 GiB: ready in {:.2?}, {} KiB of private host memory",
        began.elapsed(),
        daemon.proc_status("RssAnon")
    );
    println!("64 GiB: 4k-1q and 4k-multi {:?}", rates(&daemon, "4k-1q,4k-multi", 150));
    let mut front = Front::connect(&daemon.socket());
    println!("64 GiB: a kill stalls I/O for {:.0?}", stall_of_a_kill(&daemon, &mut front));
}

fn limits_and_idling(device: &str) {
    let daemon = Daemon::start(&format!("--size 64M --device {device}"));
    daemon.run("limit --max-iops 50000");
    println!("--max-iops 50000: {:?}", rates(&daemon, "4k-multi", 300));
    daemon.run("limit --max-iops 0 --max-bandwidth 1000M");
    println!("--max-bandwidth 1000M, in MiB: {:?}", rates(&daemon, "1m", 300));
    let mut front = Front::with_queues(&daemon.socket(), 4);
    Model::filled(&mut front, 1).rounds(&mut front, 5);
    let cpu_ns = || -> u64 {
        let threads =
            std::fs::read_dir(format!("/proc/{}/task", daemon.child())).unwrap().flatten();
        let stats =
            threads.filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    pause(500);
    let before = cpu_ns();
    pause(2000);
    println!("idle: {:.2}% of a core", cpu_ns().saturating_sub(before) as f64 / 2e7);
}

/// Arithmetic on every multiprocessor, for a millisecond or two.
const BUSY_KERNEL: &std::ffi::CStr = c"
.version 6.0
.target sm_50
.address_size 64
.entry busy() {
    .reg .f32 x; .reg .u32 i; .reg .pred more; .shared .f32 out;
    mov.f32 x, 1.0; mov.u32 i, 0;
again:
    fma.rn.f32 x, x, 0.999, x; add.u32 i, i, 1; setp.lt.u32 more, i, 100000; @more bra again;
    st.volatile.shared.f32 [out], x; ret;
}";

/// This process is the neighbour. It runs kernels back to back, and counts them.
fn sharing(device: &str) {
    let (mut context, mut module, mut kernel) =
        (std::ptr::null_mut(), std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: the pointers are to live handles, and the strings end in NUL.
    unsafe {
        cuda::cuInit(0).result().unwrap();
        cuda::cuCtxCreate_v2(&mut context, 0, device["cuda:".len()..].parse().unwrap())
            .result()
            .unwrap();
        cuda::cuModuleLoadData(&mut module, BUSY_KERNEL.as_ptr().cast()).result().unwrap();
        cuda::cuModuleGetFunction(&mut kernel, module, c"busy".as_ptr()).result().unwrap();
    }
    let (handles, kernels) = ([context as usize, kernel as usize], AtomicU64::new(0));
    let compute = || {
        let (none, no_arguments) = (std::ptr::null_mut(), std::ptr::null_mut());
        // SAFETY: the handles are alive, and the kernel has no arguments.
        unsafe {
            cuda::cuCtxSetCurrent(handles[0] as _).result().unwrap();
            cuda::cuLaunchKernel(
                handles[1] as _,
                1056,
                1,
                1,
                256,
                1,
                1,
                0,
                none,
                no_arguments,
                no_arguments,
            )
            .result()
            .unwrap();
            cuda::cuCtxSynchronize().result().unwrap();
        }
        kernels.fetch_add(1, Relaxed);
    };
    let neighbours_rate = |work: &dyn Fn() -> Vec<f64>| {
        let (before, began) = (kernels.load(Relaxed), Instant::now());
        let disk = beside(compute, work);
        ((kernels.load(Relaxed) - before) as f64 / began.elapsed().as_secs_f64(), disk)
    };
    let (alone, _) = neighbours_rate(&|| {
        pause(1000);
        Vec::new()
    });
    for engine in ["auto", "kernel"] {
        let daemon = Daemon::start(&format!("--size 256M --device {device} --engine {engine}"));
        let (shared, disk) = neighbours_rate(&|| rates(&daemon, "4k-multi", 500));
        let (kept, after) = (shared / alone * 100.0, rates(&daemon, "4k-multi", 300));
        println!(
            "--engine {engine}: the neighbour keeps {kept:.0}%, the disk does {disk:?}, and {after:?} once it has left"
        );
        let (shared, latency) = neighbours_rate(&|| measure(&daemon, "trickle", 700, "p50-ns"));
        println!(
            "Beside a trickle it keeps {:.0}%, and a read takes {latency:?} ns",
            shared / alone * 100.0
        );
    }
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let (device, only) =
        words.split_first().expect("name a device, like cuda:0, and perhaps some parts");
    let parts = [
        ("moves", recovery_and_moves as fn(&str)),
        ("large", large_disk),
        ("limits", limits_and_idling),
        ("sharing", sharing),
    ];
    for (name, part) in parts {
        let by_default = only.is_empty() && (name != "sharing" || device.starts_with("cuda:"));
        if by_default || only.iter().any(|wanted| wanted == name) {
            part(device);
        }
    }
}
