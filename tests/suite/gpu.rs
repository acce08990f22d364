//! The same checks on a real GPU. `ci/gpu` runs them.
//!
//! Each test's name starts with the API that it needs, and uses that API's first GPU.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::chaos::{self, Scene};
use crate::conformance::{self, conformance};
use crate::stowing::as_a_service;
use crate::support::front::{DATA, DISCARD, IOERR, range};
use crate::support::*;
use crate::upgrade::install;
use crate::{cards, guard, guests, selftest, sharing, unseen};

conformance! {
    #[ignore = "needs a GPU"]
    cuda_conforms: "--device cuda:0 --device cuda:0", "", PinnedToo;
    cuda_conforms_with_the_kernel: "--device cuda:0 --engine kernel", "", PinnedToo;
    cuda_conforms_as_on_maxwell: "--device cuda:0 --engine kernel", "maxwell", PinnedToo;
    cuda_conforms_with_the_copy_engine: "--device cuda:0 --engine copy", "", PinnedToo;
    cuda_conforms_staged: "--device cuda:0 --pin never", "", Staged;
    cuda_conforms_staged_with_the_kernel: "--device cuda:0 --pin never --engine kernel", "", Staged;
    cuda_conforms_staged_with_the_copy_engine: "--device cuda:0 --pin never --engine copy", "", Staged;
    vulkan_conforms: "--device vulkan:0", "", PinnedToo;
    vulkan_conforms_staged: "--device vulkan:0", "no-host-import", Staged;
    vulkan_conforms_unexported: "--device vulkan:0", "no-export", PinnedToo;
    vulkan_conforms_with_the_copy_engine: "--device vulkan:0 --engine copy", "", PinnedToo;
    opencl_conforms: "--device opencl:gpu", "", PinnedToo;
    opencl_conforms_staged_and_thin: "--device opencl:gpu --pin never --thin", "", Staged;
    opencl_conforms_mapped: "--device opencl-map:gpu", "", Staged;
    opencl_svm_conforms: "--device opencl-svm:gpu", "", PinnedToo;
    opencl_svm_conforms_mapped: "--device opencl-svm:gpu", "svm-map", Staged;
    cuda_conforms_compressed: "--compress --device cuda:0 --engine kernel", "", PinnedToo;
    cuda_conforms_compressed_as_on_maxwell: "--compress --device cuda:0 --engine kernel", "maxwell", PinnedToo;
    cuda_conforms_compressed_and_staged: "--compress --device cuda:0 --engine kernel --pin never", "", Staged;
    cuda_conforms_compressed_and_spilling: "--compress --device cuda:0 --memory-limit 8M --spill ram", "", PinnedToo;
    vulkan_conforms_compressed: "--compress --device vulkan:0 --engine kernel", "", PinnedToo;
    cuda_conforms_without_batches: "--device cuda:0 --engine copy", "no-batch-call", PinnedToo;
    cuda_conforms_while_recompressing: "--compress --device cuda:0", "eager-zstd", PinnedToo;
    vulkan_conforms_while_recompressing_on_mapped_memory: "--compress --device vulkan:0", "eager-zstd,no-export", PinnedToo;
    opencl_conforms_compressed: "--compress --device opencl:gpu", "", PinnedToo;
    mixed_apis_conform_compressed: "--compress --device cuda:0 --device vulkan:0 --device ram --engine kernel", "", PinnedToo;
    cuda_conforms_backed: "--backing image.raw --device cuda:0 --memory-limit 24M", "", PinnedToo;
    cuda_conforms_backed_and_compressed: "--backing image.raw --device cuda:0 --compress --memory-limit 12M", "", PinnedToo;
    cuda_conforms_on_a_base: "--base image.raw --device cuda:0 --compress", "", PinnedToo;
    vulkan_conforms_backed: "--backing image.raw --device vulkan:0 --memory-limit 24M", "", PinnedToo;
    vulkan_conforms_on_a_base: "--base image.raw --device vulkan:0", "", PinnedToo;
    hsa_conforms_compressed: "--compress --device hsa", "", PinnedToo;
    hsa_conforms: "--device hsa --device hsa", "", PinnedToo;
    mixed_apis_conform: "--device cuda:0 --device vulkan:0 --device opencl:gpu --device ram", "", PinnedToo;
}

macro_rules! on_gpu {
    ($($name:ident: $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs a GPU"]
        fn $name() {
            $body;
        }
    )*};
}

fn guest(flags: &str) {
    guests::file_system_and_swap(&Daemon::start(&format!("--size 256M {flags}")));
}

fn guarded(flags: &str) {
    guard::holes_never_give_wrong_data(flags);
    guard::holes_give_wrong_data_without_the_guard(flags);
    guard::holes_are_safe_when_confined(Launch::new(&format!("--size 8M {flags}")));
}

/// A check that the driver gives no means to make may be skipped, but none of `needed`.
fn passes_selftest(device: &str, needed: &[&str]) {
    let findings = selftest::Findings::of(Launch::bare(&format!("selftest --device {device}")));
    assert_eq!(findings.named("failed"), [""; 0]);
    let always =
        ["start", "mixed-io", "kernel", "copy-engine", "staged", "holes", "move", "compress"];
    for check in always.iter().chain(needed) {
        assert!(findings.named("passed").contains(check), "{}", findings.says(check));
    }
}

on_gpu! {
    cuda_outlives_its_parent: outlives_the_parents_death_its_upgrade_and_a_stop("cuda:0");
    vulkan_outlives_its_parent: outlives_the_parents_death_its_upgrade_and_a_stop("vulkan:0");
    cuda_guest: guest("--device cuda:0");
    cuda_guest_with_the_kernel: guest("--device cuda:0 --engine kernel");
    cuda_guest_with_the_copy_engine: guest("--device cuda:0 --engine copy");
    cuda_guest_staged: guest("--device cuda:0 --pin never");
    cuda_guest_staged_with_the_kernel: guest("--device cuda:0 --pin never --engine kernel");
    cuda_guest_staged_with_the_copy_engine: guest("--device cuda:0 --pin never --engine copy");
    cuda_guest_with_a_balloon: guests::balloon_while_swapping(&Daemon::start("--size 512M --device cuda:0"));
    cuda_guest_sees_no_kill: unseen::swapping_guest("cuda:0");
    vulkan_guest_sees_no_kill: unseen::swapping_guest("vulkan:0");
    cuda_guest_swaps_compressed: unseen::guest_swapping_to_a_compressed_disk("cuda:0", 20);
    vulkan_guest_swaps_compressed: unseen::guest_swapping_to_a_compressed_disk("vulkan:0", 20);
    cuda_chaos_with_compression: chaos::nothing_costs_a_byte(&Scene {
        disks: &[
            ("roomy", 16 * MIB, "device = 'cuda:0'\ncompress = true\nengine = 'kernel'\nspill = 'ram'"),
            ("spilling", 16 * MIB, "device = 'cuda:0'\ncompress = true\nmemory-limit = '4M'\nspill = 'ram'"),
        ],
        gpus: &["cuda:0", "sim:0"],
        survives_kills: true,
    });
    vulkan_chaos_with_compression: chaos::nothing_costs_a_byte(&Scene {
        disks: &[("roomy", 16 * MIB, "device = 'vulkan:0'\ncompress = true\nengine = 'kernel'\nspill = 'ram'")],
        gpus: &["vulkan:0", "sim:0"],
        survives_kills: true,
    });
    chaos_with_caches: chaos::nothing_costs_a_byte(&Scene {
        disks: &[
            ("backed", 12 * MIB, "device = 'vulkan:0'\nbacking = 'backed.raw'\nmemory-limit = '8M'"),
            ("overlay", 12 * MIB, "device = 'cuda:0'\nbase = 'base.raw'\ncompress = true\nspill = 'ram'"),
            ("plain", 6 * MIB, "device = 'cuda:0'"),
        ],
        gpus: &["cuda:0", "vulkan:0", "sim:0"],
        survives_kills: true,
    });
    vulkan_lets_the_cpu_copy_where_it_need_not_export: crate::mapped::the_cpu_copies_on_vulkan("no-export");
    cuda_libblkio_sees_no_kill: unseen::libblkio("cuda:0");
    vulkan_libblkio_sees_no_kill: unseen::libblkio("vulkan:0");
    cuda_passes_selftest: passes_selftest("cuda:0", &["kill"]);
    vulkan_passes_selftest: passes_selftest("vulkan:0", &["kill"]);
    opencl_passes_selftest: passes_selftest("opencl:gpu", &[]);
    cuda_guard_with_the_kernel: guarded("--device cuda:0 --engine kernel");
    cuda_guard_with_the_copy_engine: guarded("--device cuda:0 --engine copy");
    vulkan_guard: guarded("--device vulkan:0");
    opencl_guard: guarded("--device opencl:gpu");
    cuda_survives_a_poisoned_context: poisoned_context();
    cuda_destroys_a_hung_context: hung_context();
    cuda_trickle_beside_other_work: trickle();
    cuda_works_with_blocking_launches: blocking_launches();
    cuda_soak_with_four_queues: soak();
    cuda_soak_with_sixty_four_queues: sixty_four_queues();
    cuda_has_no_node_open_while_parked: no_node_open_while_parked("cuda:0");
    vulkan_has_no_node_open_while_parked: no_node_open_while_parked("vulkan:0");
    opencl_has_no_node_open_while_parked: no_node_open_while_parked("opencl:gpu");
    opencl_is_carried_through_a_restart: carried_through_a_restart();
    alone_cuda_gives_way_to_a_cuda_program: gives_way("cuda:0");
    alone_vulkan_gives_way_to_a_cuda_program: gives_way("vulkan:0");
    alone_cuda_memory_is_taken_and_given_back: memory_is_taken_and_given_back("cuda:0");
    alone_cuda_is_given_back_while_a_command_needs_the_whole_card: whole_card("cuda:0");
    alone_vulkan_memory_is_taken_and_given_back: memory_is_taken_and_given_back("vulkan:0");
}

fn poisoned_context() {
    let daemon = Launch::new("--size 64M --device cuda:0").hooks("sabotage").start();
    let mut front = Front::with_queues(&daemon.socket(), 4);
    let mut model = Model::filled(&mut front, 1);
    daemon.fault("cuda:0", "poison");
    eventually("a new process serves", || {
        model.round(&mut front);
        daemon.status()["restarts"] == 1
    });
    model.check_all(&mut front);
    assert_eq!(front.reconnects, 0);
    assert_contains(&daemon.log(), "cuda:0: device lost");
}

fn hung_context() {
    let daemon = Launch::new("--size 64M --device cuda:0 --device ram").hooks("sabotage").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("cuda:0", "stall");
    assert_eq!(front.read(0, 4096), Err(IOERR));
    front.assert_holds(512 * KIB, &model.bytes[512 << 10..1 << 20]);
    // A new process gets one try. When it hangs too, it destroys the context and serves on.
    assert_eq!(daemon.status()["restarts"], 1);
    assert_eq!(front.reconnects, 0);
}

/// The standby kernel serves these, while unpinning, another disk and kills all get in its way.
fn trickle() {
    let daemon = Daemon::start("--size 8M --device cuda:0");
    daemon.run("add --socket-path other.sock --size 8M --device cuda:0");
    let drip = |socket: &str, seed: u64| {
        let mut front = Front::connect(&daemon.path(socket));
        let mut model = Model::filled(&mut front, seed);
        for round in 0..2000 {
            let (at, len) = (model.rng.u64(..15_000) * 512, 512 << model.rng.u32(..10));
            let bytes = &mut model.bytes[at as usize..][..len as usize];
            if model.rng.bool() {
                model.rng.fill(bytes);
                front.write(at, bytes).unwrap();
            } else {
                front.assert_holds(at, bytes);
            }
            if round % 400 == 0 {
                front.memory.punch(DATA, 4096);
            }
            if (seed, round % 700) == (1, 699) {
                daemon.kill_child();
            }
            std::thread::sleep(Duration::from_micros(model.rng.u64(..2000)));
        }
        model.check_all(&mut front);
        assert_eq!(front.reconnects, 0);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| drip("disk.sock", 1));
        drip("other.sock", 2);
    });
    assert_eq!(daemon.status()["restarts"], 2);
}

fn blocking_launches() {
    let daemon =
        Launch::new("--size 8M --device cuda:0").variable("CUDA_LAUNCH_BLOCKING", "1").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    for _ in 0..100 {
        front.assert_holds(0, &model.bytes[..4096]);
        pause(5);
    }
    assert_eq!(daemon.status()["restarts"], 0);
}

fn soak() {
    let seconds = std::env::var("VRAM_SOAK_SECONDS").map_or(300, |text| text.parse().unwrap());
    let daemon = Daemon::start("--size 256M --device cuda:0 --device cuda:0");
    let mut front = Front::with(
        &daemon.socket(),
        Profile { queues: 4, memory: 64 * MIB, ..Profile::default() },
    );
    let (mut model, began, mut samples) =
        (Model::filled(&mut front, 1), Instant::now(), Vec::new());
    while began.elapsed() < Duration::from_secs(seconds) {
        let stretch = Instant::now();
        while stretch.elapsed() < Duration::from_secs(3) {
            model.rounds(&mut front, 20);
            front.memory.punch(DATA + 4096 * model.rng.u64(..14_000), 4096 << model.rng.u32(..10));
        }
        // Between connections, nothing of the last one may be left.
        front.redial();
        front.negotiate().unwrap();
        samples.push((daemon.resources(), daemon.proc_status("RssAnon")));
        front.start_rings().unwrap();
    }
    model.check_all(&mut front);
    let (first, last) = (samples[2], samples[samples.len() - 1]);
    let paths = ["pinned-bytes", "staged-bytes"].map(|count| daemon.traffic(count) / MIB);
    println!(
        "{} requests, {paths:?} MiB pinned and staged, from {first:?} to {last:?}",
        model.requests
    );
    assert!(first.0 == last.0 && last.1 < first.1 + 4 * KIB && paths[0] > 0);
    assert_eq!(daemon.status()["restarts"], 0);
}

fn sixty_four_queues() {
    let (daemon, began) =
        (Daemon::start("--size 256M --device cuda:0 --engine kernel"), Instant::now());
    let seconds =
        std::env::var("VRAM_SOAK_SECONDS").map_or(60, |text| text.parse::<u64>().unwrap() / 5);
    let before = daemon.proc_status("RssAnon");
    conformance::sixty_four_busy_queues(&daemon, |_| began.elapsed().as_secs() >= seconds);
    let grown = daemon.proc_status("RssAnon") - before;
    println!(
        "{} reads; host memory grew by {grown} KiB from {before}",
        daemon.disk()["io"]["reads"]
    );
    assert!(grown < 64 * KIB);
}

fn carried_through_a_restart() {
    let daemon = Daemon::start("--size 64M --device opencl:gpu");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    during(|| daemon.run("restart"), || model.round(&mut front));
    eventually("the data is back", || daemon.held_on("ram") == 0);
    model.check_all(&mut front);
}

fn outlives_the_parents_death_its_upgrade_and_a_stop(device: &str) {
    let launch = Launch::new(&format!("--size 256M --device {device}")).with_own_binary();
    let daemon = as_a_service(launch).start();
    daemon.run(&format!("add --socket-path packed.sock --size 64M --device {device} --compress"));
    let mut guests = ["disk.sock", "packed.sock"].map(|socket| {
        let mut front = Front::with_queues(&daemon.path(socket), 2);
        (Model::filled(&mut front, 1), front)
    });
    let check = |guests: &mut [(Model, Front)]| {
        guests.iter_mut().for_each(|(model, front)| model.check_all(front));
    };
    for _ in 0..2 {
        let (model, front) = &mut guests[0];
        during(|| daemon.kill_parent(), || model.round(front));
        // The new parent must be holding the memory.
        during(|| daemon.replace_child(), || model.round(front));
        install(&daemon::binary(), &daemon.path(""));
        during(|| daemon.run("restart"), || model.round(front));
        let running = std::fs::read_link(format!("/proc/{}/exe", daemon.parent())).unwrap();
        assert_eq!(running, daemon.path("installed"));
        during(|| daemon.replace_child(), || model.round(front));
        check(&mut guests);
        assert_eq!((daemon.held_on(device), guests[0].1.reconnects), (256 * MIB, 0));
    }
    daemon::signal(daemon.parent(), Signal::TERM);
    let daemon = daemon.into_launch().start();
    check(&mut guests);
    eventually("the data is back", || daemon.held_on(device) == 256 * MIB);
    check(&mut guests);
}

fn no_node_open_while_parked(device: &str) {
    let daemon = Daemon::start(&format!("--size 64M --device {device}"));
    let nodes =
        || ["/dev/nvidia", "/dev/dri/"].map(|name| cards::open_files(&daemon, name)).concat();
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::filled(&mut front, 1);
    for place in ["ram", "file:."] {
        assert!(!nodes().is_empty());
        during(|| daemon.run(&format!("park --to {place}")), || model.round(&mut front));
        assert!(nodes().is_empty(), "{:?}", nodes());
        during(|| daemon.run("unpark"), || model.round(&mut front));
        model.check_all(&mut front);
    }
    assert_eq!(front.reconnects, 0);
}

/// A guest swaps while a CUDA program takes the whole card, again and again.
fn gives_way(device: &str) {
    let daemon = Daemon::start(&format!("--size 256M --swap --device {device}"));
    let nodes = || cards::open_files(&daemon, "/dev/nvidia");
    sharing::guest_swaps_while_the_card_comes_and_goes(&daemon, 2, |has_left| {
        let _context = cudarc::driver::CudaContext::new(0).unwrap();
        let mut taken = Vec::new();
        eventually("the daemon leaves the card, and closes its nodes", || {
            // SAFETY: the memory is never touched.
            taken.extend(unsafe { cudarc::driver::result::malloc_sync(256 << 20) });
            has_left() && nodes().is_empty()
        });
        for memory in taken {
            // SAFETY: it was allocated above.
            unsafe { cudarc::driver::result::free_sync(memory) }.unwrap();
        }
    });
}

fn nvidia_smi(field: &str) -> u64 {
    let query = ["--id=0", &format!("--query-gpu={field}"), "--format=csv,noheader,nounits"];
    output_of(Command::new("nvidia-smi").args(query)).trim().parse().unwrap()
}

fn vram_mib() -> u64 {
    nvidia_smi("memory.used")
}

/// Reads nvidia-smi, so nothing else may use the GPU meanwhile.
fn memory_is_taken_and_given_back(device: &str) {
    let idle = vram_mib();
    assert_contains(
        &Launch::new(&format!("--size 2T --device {device}")).fails(),
        "free, and 2 TiB is needed",
    );
    let mut daemon = Daemon::start(&format!("--size 1G --thin --device {device}"));
    let (mut front, data) = (Front::connect(&daemon.socket()), random_bytes(1, 8 * MIB));
    front.read(0, 8 * MIB).unwrap();
    let host = || daemon.proc_status("RssAnon") + daemon.proc_status("RssShmem");
    let (empty, host_before) = (vram_mib(), host());
    (0..128).for_each(|index| front.write(index * 8 * MIB, &data).unwrap());
    assert!(vram_mib() >= empty + 1024 && host() < host_before + 64 * KIB);
    front.zero(DISCARD, &range(512 * MIB, 512 * MIB, 0)).unwrap();
    eventually("the trim shows", || vram_mib() < empty + 600);
    daemon.run("park");
    eventually("the GPU is released", || vram_mib() < idle + 32);
    daemon.run("unpark");
    front.assert_holds(504 * MIB, &data);
    assert!(daemon.stop().success());
    eventually("nothing keeps VRAM", || vram_mib() < idle + 8);
}

/// The command is a second daemon, which asks for all but 2 GiB of what an idle card has free.
fn whole_card(device: &str) {
    let size = (nvidia_smi("memory.free") - 2048) / 1024;
    let greedy = Launch::new(&format!("--size {size}G --device {device}"));
    let daemon = Daemon::start(&format!("--size 4G --device {device}"));
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::new(64 * MIB, 1);
    model.rounds(&mut front, 50);
    assert_contains(&greedy.fails(), "is needed");

    // It succeeds only if the daemon gets its memory, and waits until that is free again.
    let script = r#""$0" --socket-path greedy.sock --control greedy-control.sock "$@" >greedy.log &
        until grep -qs Ready greedy.log; do kill -0 $! || exit 1; sleep 0.1; done
        kill $! && wait $!"#;
    let mut park = daemon.subcommand("park");
    park.args(["--", "sh", "-c", script]).arg(daemon::binary());
    park.args(["--size", &format!("{size}G"), "--device", device]);
    during(|| output_of(&mut park), || model.round(&mut front));
    assert_eq!(daemon.held_on(device), 4096 * MIB);
    model.check_all(&mut front);
}
