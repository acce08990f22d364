//! The suite that every kind of device passes.

use crate::support::front::{DATA, HEADER, IN, OUT, header};
use crate::support::ring::{readable, writable};
use crate::support::*;

pub const SIZE: u64 = 40 * MIB;

/// Which ways to the device a run must have taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Paths {
    Cpu,
    Staged,
    PinnedToo,
}

/// Eight queues write the eight sectors of each page at once; a ninth then reads it.
fn sectors_of_one_page_come_from_many_queues(front: &mut Front, model: &mut Model) {
    for page in (0..SIZE).step_by(MIB as usize + 4096) {
        let data = random_bytes(page, 4096);
        front.memory.write(DATA, &data);
        for queue in 0..8 {
            let (head, at) = (HEADER + 1024 + 32 * queue, 512 * queue);
            front.memory.write(head, &header(OUT, page + at));
            front.submit(
                queue as usize,
                &[readable(head, 16), readable(DATA + at, 512), writable(head + 16, 1)],
            );
        }
        (0..8).for_each(|queue| _ = front.wait(queue));
        front.run(8, &front.chain(IN, page, &[writable(DATA + 4096, 4096)])).unwrap();
        assert!(front.memory.read(DATA + 4096, 4096) == data);
        model.bytes[page as usize..][..4096].copy_from_slice(&data);
    }
}

pub fn conform(mut launch: Launch, paths: Paths) {
    launch.flags += " --size 40M --stripe-size 64K";
    let is_compressed = launch.flags.contains("--compress") && !launch.flags.contains("--backing");
    let mut blank = Model::new(SIZE, 0);
    if launch.flags.contains(" image.raw") {
        // A base ends before its disk does.
        let len = if launch.flags.contains("--base") { SIZE / 2 + 512 } else { SIZE } as usize;
        blank.bytes[..len].copy_from_slice(&pages::varied(9, len as u64));
        launch = launch.file("image.raw", &blank.bytes[..len]);
    }
    let daemon = launch.start();
    let mut front = Front::with_queues(&daemon.socket(), 9);
    blank.check_all(&mut front);
    let mut model = if daemon.disk()["base"].is_null() {
        Model::filled(&mut front, 1)
    } else {
        Model::cached(blank.bytes, 1)
    };
    model.rounds(&mut front, 40);
    if model.block == 512 {
        sectors_of_one_page_come_from_many_queues(&mut front, &mut model);
    }
    drop(front);
    blkio::check(&daemon.socket(), &mut model.bytes, 4, 30);
    if is_compressed {
        // Otherwise the last look might find only pages that have not been compressed yet.
        crate::compression::await_compressors(&daemon);
    }
    model.check_all(&mut Front::connect(&daemon.socket()));
    let [staged, pinned] = ["staged-bytes", "pinned-bytes"].map(|count| daemon.traffic(count) > 0);
    assert_eq!(
        (staged, pinned),
        (paths != Paths::Cpu, paths == Paths::PinnedToo),
        "{}",
        daemon.run("status -v")
    );
    assert_eq!(daemon.status()["restarts"], 0);
}

/// Makes a test for each line. `$attribute` goes on all of them.
macro_rules! conformance {
    (#[$attribute:meta] $($name:ident: $flags:expr, $hooks:expr, $paths:ident;)*) => {$(
        #[test]
        #[$attribute]
        fn $name() {
            let launch = $crate::support::Launch::new($flags).hooks($hooks);
            $crate::conformance::conform(launch, $crate::conformance::Paths::$paths);
        }
    )*};
}
pub(crate) use conformance;

conformance! {
    #[cfg(test)]
    ram: "--device ram", "", Cpu;
    ram_with_unequal_shares: "--device ram=20484K --device ram --device ram=512", "", Cpu;
    simulated_staged: "--device sim:0 --pin never", "", Staged;
    files: "--device file:. --device sim:0 --pin never", "", Staged;
    compressed_ram: "--compress --device ram", "", Cpu;
    compressed_simulated_staged: "--compress --device sim:0 --pin never", "", Staged;
    paged_uncompressed: "--compress --device sim:0 --pin never", "paged-uncompressed", Staged;
    compressed_with_large_blocks: "--compress --device ram --block-size 4096", "", Cpu;
    backed: "--backing image.raw --device sim:0 --memory-limit 12M --pin never", "", Staged;
    backed_compressed: "--backing image.raw --compress --device ram --memory-limit 8M", "", Cpu;
    on_a_base: "--base image.raw --device sim:0 --pin never", "", Staged;
    on_a_base_compressed: "--base image.raw --compress --device ram --memory-limit 8M --spill ram", "", Cpu;
    compressed_files: "--compress --device file:.", "", Staged;
    recompressing: "--compress --device sim:0 --pin never", "eager-zstd", Staged;
}

conformance! {
    #[ignore = "needs root, to pin memory without a limit"]
    simulated: "--device sim:0 --device sim:1 --device sim:0", "", PinnedToo;
    compressed_simulated: "--compress --device sim:0 --device sim:1=12M", "", PinnedToo;
    backed_simulated: "--backing image.raw --device sim:0 --device sim:1 --memory-limit 24M", "", PinnedToo;
    on_a_base_simulated: "--base image.raw --compress --device sim:0", "", PinnedToo;
    compressed_spilling: "--compress --device sim:0 --memory-limit 8M --spill file:.", "", PinnedToo;
}

// PoCL builds kernels by running a linker, which the seccomp filter forbids.
conformance! {
    #[ignore = "needs PoCL, lavapipe and ROCr's headers"]
    opencl: "--device opencl:0 --device opencl:1 --seccomp off", "", PinnedToo;
    opencl_staged: "--device opencl:0 --pin never --seccomp off", "", Staged;
    opencl_thin: "--device opencl:0 --thin --pin never --seccomp off", "", Staged;
    opencl_with_a_completion_check: "--device opencl:0 --seccomp off", "force-completion-check", PinnedToo;
    opencl_confined: "--device opencl:1", "", PinnedToo;
    opencl_mapped: "--device opencl-map:0", "", Staged;
    svm_fine_grained: "--device opencl-svm:0", "", Cpu;
    svm_copied: "--device opencl-svm:0 --seccomp off", "svm-copy", PinnedToo;
    svm_staged: "--device opencl-svm:0 --pin never --seccomp off", "svm-copy", Staged;
    svm_mapped: "--device opencl-svm:0", "svm-map", Staged;
    vulkan: "--device vulkan:0", "", PinnedToo;
    vulkan_staged: "--device vulkan:0", "no-host-import", Staged;
    vulkan_with_a_small_bar: "--device vulkan:0", "small-bar", PinnedToo;
    vulkan_copy_engine: "--device vulkan:0 --engine copy", "", PinnedToo;
    hsa: "--device hsa:0 --device hsa:1", "", PinnedToo;
    hsa_staged: "--device hsa:0 --pin never", "", Staged;
    mixed: "--device vulkan:0 --device opencl:1 --device hsa:0 --device ram --seccomp off", "", PinnedToo;
    compressed_opencl: "--compress --device opencl:0 --seccomp off", "", PinnedToo;
    compressed_opencl_mapped: "--compress --device opencl-map:0", "", Staged;
    compressed_svm: "--compress --device opencl-svm:0", "", Cpu;
    compressed_vulkan: "--compress --device vulkan:0", "", PinnedToo;
    compressed_vulkan_staged: "--compress --device vulkan:0", "no-host-import", Staged;
    backed_vulkan: "--backing image.raw --device vulkan:0 --memory-limit 24M", "", PinnedToo;
    compressed_hsa: "--compress --device hsa:0", "", PinnedToo;
    compressed_mixed: "--compress --device vulkan:0 --device opencl:1 --device hsa:0 --device ram --seccomp off", "", PinnedToo;
}

#[test]
#[ignore = "needs PoCL"]
fn the_opencl_runs_above_use_the_kernel() {
    let daemon = Daemon::start("--size 4M --device opencl:0 --seccomp off");
    assert_contains(&daemon.run("status -v"), "gather/scatter kernel");
}

#[test]
#[ignore = "needs lavapipe"]
fn the_vulkan_runs_above_are_validated_and_use_the_shader() {
    let daemon = Daemon::start("--size 4M --device vulkan:0");
    assert_contains(&daemon.proc("maps"), "libVkLayer_khronos_validation");
    assert_contains(&daemon.run("status -v"), "compute shader");
}

/// A software device leaves compression to the CPU unless it is told otherwise, and is slow at it.
#[test]
#[ignore = "needs lavapipe"]
fn the_vulkan_shaders_compress_and_decompress_a_disk() {
    let daemon = Daemon::start("--size 4M --compress --device vulkan:0 --engine kernel");
    let mut front = Front::connect(&daemon.socket());
    let mut model = Model::filled(&mut front, 1);
    crate::compression::await_compressors(&daemon);
    model.rounds(&mut front, 5);
    model.check_all(&mut front);
    assert_contains(&daemon.log(), "vulkan:0 compresses and decompresses pages itself");
}

#[test]
#[ignore = "needs PoCL"]
fn a_disk_spans_more_than_the_largest_opencl_buffer() {
    let daemon = Daemon::start("--size 600M --device opencl:0 --seccomp off --pin never");
    let mut front = Front::with_queues(&daemon.socket(), 2);
    let mut model = Model::new(600 * MIB, 2);
    model.rounds(&mut front, 30);
    model.check_all(&mut front);
}

#[test]
fn random_geometries_match_the_model() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let shares: Vec<_> = (0..rng.usize(1..5)).map(|_| rng.u64(1..12_000) * 512).collect();
        let device =
            |share| format!("--device {}={share} ", ["ram", "sim:0", "sim:1"][rng.usize(..3)]);
        let devices: String = shares.iter().map(device).collect();
        let thin = if rng.bool() { "--thin" } else { "" };
        let daemon =
            Daemon::start(&format!("{devices} --stripe-size {} {thin}", 4096 << rng.u32(..10)));
        let features = if rng.bool() { !0 } else { !front::EVENT_IDX };
        let profile = Profile {
            queues: rng.usize(1..6),
            ring_size: 4 << rng.u32(..9),
            features,
            ..Profile::default()
        };
        let (mut front, mut model) =
            (Front::with(&daemon.socket(), profile), Model::new(shares.iter().sum(), seed));
        model.rounds(&mut front, 25);
        model.check_all(&mut front);
    }
}

/// Every queue is kept busy until `enough` is true of the requests so far.
pub fn sixty_four_busy_queues(daemon: &Daemon, mut enough: impl FnMut(u64) -> bool) {
    let mut front = Front::with(
        &daemon.socket(),
        Profile { queues: 64, memory: 160 * MIB, ..Profile::default() },
    );
    let mut model = Model::filled(&mut front, 3);
    while !enough(model.requests) {
        model.round(&mut front);
    }
    model.check_all(&mut front);
    assert_eq!((daemon.disk()["queues"].as_array().unwrap().len(), front.reconnects), (64, 0));
}

#[test]
fn sixty_four_queues_work_within_the_memory_budget() {
    let daemon = Daemon::start("--size 64M --device sim:0");
    sixty_four_busy_queues(&daemon, |requests| requests > 5000);
    assert!(daemon.proc_status("RssAnon") < 64 * KIB);
}
