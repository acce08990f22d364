//! Vulkan as a Radeon has it, without the card.
//!
//! The real RADV runs on Mesa's stand-in for the kernel driver, which executes nothing. What needs
//! a GPU that works runs on lavapipe, under `tests/vulkan/double.c`.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use rustix::fs::{MemfdFlags, SealFlags};

use crate::compression::await_compressors;
use crate::conformance::{Paths, conform};
use crate::guard;
use crate::selftest::Findings;
use crate::support::front::{DATA, IN, IOERR, WRITE_ZEROES, range};
use crate::support::memory::Memory;
use crate::support::vm::{Machine, image, initrd_with};
use crate::support::*;

const NEVER_RAN: &str = "work as done that the GPU never ran";
const GIVES_WAY: &str = "another program is using the GPU";
const RADEONS: [&str; 6] = ["polaris10", "vega10", "renoir", "navi10", "navi21", "navi31"];

/// The folder that `ci/mesa` filled.
fn mesa() -> PathBuf {
    let path = repository("target/mesa");
    assert!(path.exists(), "{} is missing: ci/test makes it", path.display());
    path
}

fn system_loader() -> PathBuf {
    output_of(Command::new("cc").arg("-print-file-name=libvulkan.so.1")).trim().into()
}

/// A folder with the double under the loader's name.
fn double() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("vulkan-double");
        fs::create_dir_all(&folder).unwrap();
        let built = folder.join(std::process::id().to_string());
        let loader = system_loader().canonicalize().unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror"])
            .arg(format!("-DREAL_LOADER={loader:?}"));
        output_of(cc.arg(repository("tests/vulkan/double.c")).arg("-o").arg(&built));
        fs::rename(built, folder.join("libvulkan.so.1")).unwrap();
        folder
    });
    &FOLDER
}

/// With a small BAR, even lone requests go to the GPU.
fn on_double(flags: &str) -> Launch {
    Launch::new(&format!("--device vulkan:0 {flags}"))
        .hooks("small-bar")
        .variable("LD_LIBRARY_PATH", double().to_str().unwrap())
}

/// Makes the real RADV, on a `gpu` that executes nothing, the only Vulkan driver.
fn on_radv(launch: Launch, gpu: &str) -> Launch {
    let in_mesa = |name| mesa().join(name).into_os_string().into_string().unwrap();
    launch
        .variable("LD_LIBRARY_PATH", &in_mesa(""))
        .variable("LD_PRELOAD", &in_mesa("libamdgpu_noop_drm_shim.so"))
        .variable("VK_DRIVER_FILES", &in_mesa("radeon_icd.json"))
        .variable("AMDGPU_GPU_ID", gpu)
        // The stand-in cannot export memory.
        .hooks("no-export")
}

/// One figure of each shader in RADV's statistics.
fn figures(statistics: &str, name: &str) -> Vec<u32> {
    let values = statistics.lines().filter_map(|line| line.strip_prefix(name));
    values.map(|value| value.trim().parse().unwrap()).collect()
}

/// Only the codec's shaders hold a page in shared memory, which tells them from the mover and from
/// the driver's own.
fn shared_memory_of_codec(statistics: &str) -> Vec<u32> {
    figures(statistics, "LDS size:").into_iter().filter(|&bytes| bytes > 4096).collect()
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn radv_builds_the_shader_under_the_filter_and_a_gpu_that_executes_nothing_is_refused() {
    for gpu in RADEONS {
        let launch = on_radv(Launch::new("--size 8M --device vulkan:0"), gpu)
            .variable("RADV_DEBUG", "shaders,shaderstats")
            .variable("RADV_PERFTEST", "transfer_queue");
        let message = launch.fails();
        // The compiler prints the shader, with its stores to an address from the table.
        assert_contains(&message, "_store_");
        assert_eq!(shared_memory_of_codec(&message), [0; 0], "a plain disk has built the codec");
        // Only a submission that the driver took, and finished, leads to this error.
        assert_contains(&message, NEVER_RAN);
        assert_contains(&message, "vulkan:0");
        assert!(!message.contains("Validation"), "{message}");
    }
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn radv_builds_the_codec_within_its_shared_memory_and_without_spilling() {
    for gpu in RADEONS {
        let launch = on_radv(Launch::new("--size 8M --device vulkan:0"), gpu)
            .hooks("build-codec-at-once")
            .variable("RADV_DEBUG", "shaderstats,nocache");
        let message = launch.fails();
        assert_contains(&message, NEVER_RAN);
        assert!(!message.contains("Validation"), "{message}");
        let shared = shared_memory_of_codec(&message);
        assert!(shared.len() >= 2 && shared.iter().all(|&it| it <= 32 << 10), "{gpu}: {shared:?}");
        assert_eq!(figures(&message, "Scratch size:").into_iter().max(), Some(0), "{gpu}");
    }
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn selftest_fails_on_a_gpu_that_executes_nothing() {
    let findings = Findings::of(on_radv(Launch::bare("selftest --device vulkan:0"), "navi21"));
    assert_eq!(findings.named("failed"), ["start"]);
    assert_contains(&findings.says("start"), NEVER_RAN);
}

/// One of each kind of work, as the first after the reset.
#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn after_a_silent_reset_every_request_fails_and_the_data_is_still_there() {
    type Request = fn(&mut Front) -> Result<(), u8>;
    let requests: [Request; 4] = [
        |front| front.write(0, &[1; 4096]),
        |front| front.write(0, &[1; 64 << 10]),
        |front| front.read(0, MIB).map(drop),
        |front| front.zero(WRITE_ZEROES, &range(0, 4096, 0)).map(drop),
    ];
    for (request, engine) in requests.iter().zip(["auto", "kernel", "auto", "auto"]) {
        let daemon = on_double(&format!("--size 4M --engine {engine}")).start();
        let mut front = Front::connect(&daemon.socket());
        let model = Model::filled(&mut front, 1);
        daemon.fault("reset", "");
        assert_eq!(request(&mut front), Err(IOERR));
        assert_contains(&daemon.log(), NEVER_RAN);
        for later in requests {
            assert_eq!(later(&mut front), Err(IOERR));
        }
        // This reset has spared the memory, so a new process finds it.
        fs::remove_file(daemon.path("reset")).unwrap();
        daemon.run("restart");
        model.check_all(&mut front);
    }
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn without_completion_checks_a_silent_reset_loses_an_acknowledged_write() {
    let daemon = on_double("--size 4M").hooks("no-completion-check").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("reset", "");
    assert_eq!(front.write(0, &[1; 4096]), Ok(()));
    fs::remove_file(daemon.path("reset")).unwrap();
    front.assert_holds(0, &model.bytes[..4096]);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn a_submission_that_finds_no_memory_costs_no_request() {
    let daemon = on_double("--size 4M").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    daemon.fault("no-memory", "");
    model.check_all(&mut front);
    assert_contains(&daemon.log(), "VK_ERROR_OUT_OF_DEVICE_MEMORY");
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn a_device_with_a_transfer_queue_conforms() {
    conform(on_double(""), Paths::PinnedToo);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn a_lone_request_does_not_wait_for_a_busy_gpu() {
    let daemon = on_double("--size 4M").start();
    let mut front = Front::connect(&daemon.socket());
    daemon.fault("hog", "");
    for seed in 0..20 {
        front.write(seed * 4096, &random_bytes(seed, 4096)).unwrap();
        front.assert_holds(seed * 4096, &random_bytes(seed, 4096));
    }
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn the_shader_gives_way_to_a_neighbour_and_returns_when_it_leaves() {
    let daemon = on_double("--size 4M").start();
    let mut front = Front::with_queues(&daemon.socket(), 3);
    let mut model = Model::filled(&mut front, 1);
    daemon.fault("neighbour", "");
    eventually("the shader gives way", || {
        model.round(&mut front);
        daemon.run("status -v").contains(GIVES_WAY)
    });
    model.rounds(&mut front, 10);
    fs::remove_file(daemon.path("neighbour")).unwrap();
    eventually("the shader returns", || {
        for _ in 0..50 {
            front.assert_holds(0, &model.bytes[..4096]);
        }
        !daemon.run("status -v").contains(GIVES_WAY)
    });
    model.rounds(&mut front, 5);
    model.check_all(&mut front);
}

/// A compressed disk that is full of compressed pages, on a device whose codec is in use.
fn compressed_on_double(flags: &str) -> (Daemon, Front, Model) {
    // A software driver's codec would be passed over for the CPU's own.
    let launch = on_double(&format!("--compress --size 2M {flags}"));
    let daemon = launch.variable("VULKAN_DOUBLE_IS_DISCRETE", "1").start();
    let mut front = Front::connect(&daemon.socket());
    let model = Model::filled(&mut front, 1);
    eventually("the codec is proved", || {
        model.check_all(&mut front);
        daemon.log().contains("vulkan:0 compresses and decompresses pages itself")
    });
    await_compressors(&daemon);
    (daemon, front, model)
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn after_a_silent_reset_no_page_counts_as_decompressed() {
    let (daemon, mut front, model) = compressed_on_double("--engine kernel");
    // This leaves pages in the staging buffer, and good verdicts in the table.
    model.check_all(&mut front);
    daemon.fault("reset", "");
    assert_eq!(front.read(0, MIB).map(drop), Err(IOERR));
    assert_contains(&daemon.log(), NEVER_RAN);
    fs::remove_file(daemon.path("reset")).unwrap();
    daemon.run("restart");
    model.check_all(&mut front);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn beside_a_neighbour_a_compressed_disk_needs_no_shader() {
    let (daemon, mut front, model) = compressed_on_double("");
    daemon.fault("neighbour", "");
    eventually("the shaders give way", || {
        model.check_all(&mut front);
        daemon.run("status -v").contains(GIVES_WAY)
    });
    // From here on, whatever waits for a shader waits for ever.
    daemon.fault("hog", "");
    let model = Model::filled(&mut front, 2);
    await_compressors(&daemon);
    model.check_all(&mut front);
    assert_eq!(daemon.status()["restarts"], 0);
}

#[test]
#[ignore = "needs Mesa's Vulkan drivers"]
fn a_driver_that_refuses_shared_memory_is_asked_once_and_status_says_why() {
    let daemon = on_double("--size 4M").variable("VULKAN_DOUBLE_REFUSES_ADDRESSES", "1").start();
    let mut front = Front::connect(&daemon.socket());
    Model::filled(&mut front, 1).rounds(&mut front, 10);
    eventually("the status says why", || {
        daemon.run("status -v").contains("imports neither shared memory nor dma-bufs")
    });
    assert_eq!(daemon.traffic("pinned-bytes"), 0);
    assert_eq!(daemon.log().matches("The double refuses an address").count(), 1);
}

#[test]
#[ignore = "needs lavapipe"]
fn on_intel_the_pins_by_address_are_few() {
    const WINDOWS: u64 = 300;
    const LEN: u64 = 128 * KIB;
    let daemon = on_double("--size 4M").variable("VULKAN_DOUBLE_IS_INTEL", "1").start();
    let profile = Profile { memory: DATA + WINDOWS * 2 * MIB, ..Profile::default() };
    let mut front = Front::with(&daemon.socket(), profile);
    eventually("the daemon stops pinning", || {
        for window in 0..WINDOWS {
            front.request(IN, 0, &[ring::writable(DATA + window * 2 * MIB, LEN)]).unwrap();
        }
        assert!(daemon.pinned() <= 256 * LEN);
        daemon.run("status -v").contains("the most pins")
    });
}

/// Copies `file` to `place` under `root`, and the system's libraries that it needs to their own.
fn add_to_guest(root: &Path, file: &Path, place: &Path) {
    let script = r#"install -D -s "$0" "$1$2"
        for library in $(ldd "$0" 2>/dev/null | grep -o ' /[^ :]* '); do
            [ -e "$1$library" ] || install -D "$library" "$1$library"
        done"#;
    output_of(Command::new("sh").args(["-ec", script]).args([file, root, place]));
}

/// The newer lavapipe imports dma-bufs, and the guest's kernel makes them.
#[test]
#[ignore = "needs the guest images"]
fn udmabuf_pins_work_in_a_guest_with_linux_6_12() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("root");
    let loader = system_loader().canonicalize().unwrap();
    add_to_guest(&root, &loader, &loader);
    for (file, place) in [
        (daemon::binary(), "/usr/bin/vhost-user-vram"),
        (std::env::current_exe().unwrap(), "/usr/bin/suite"),
        (double().join("libvulkan.so.1"), "/mesa/libvulkan.so.1"),
        (mesa().join("libvulkan_lvp.so"), "/mesa/libvulkan_lvp.so"),
        (mesa().join("libdrm.so.2"), "/mesa/libdrm.so.2"),
    ] {
        add_to_guest(&root, &file, Path::new(place));
    }
    fs::copy(mesa().join("lvp_icd.json"), root.join("mesa/lvp_icd.json")).unwrap();
    let initrd = folder.path().join("initrd");
    initrd_with(&root, &initrd);
    let kernel = image("vmlinuz-udmabuf");
    let mut guest = Machine { memory_mib: 1024, initrd: None, ..Machine::default() }.boot(
        &format!("-kernel {} -initrd {} -append console=ttyS0", kernel.display(), initrd.display()),
    );
    assert!(guest.sh("uname -r").starts_with("6.12."));
    // VRAM_GPU leaves out the validation layer, which would take minutes under emulation.
    let output = guest.sh("LD_LIBRARY_PATH=/mesa VK_DRIVER_FILES=/mesa/lvp_icd.json VRAM_GPU=1 \
         VULKAN_DOUBLE_REFUSES_ADDRESSES=1 VRAM_BINARY=/usr/bin/vhost-user-vram \
         suite --ignored --test-threads 1 radeon::in_the_guest");
    assert_contains(&output, "4 passed");
}

mod in_the_guest {
    use super::*;

    fn launch() -> Launch {
        Launch::new("--size 8M --device vulkan:0")
    }

    /// With guest memory as QEMU's `memory-backend-memfd` makes it.
    fn sealed_front(daemon: &Daemon) -> Front {
        let profile = Profile::default();
        let file = rustix::fs::memfd_create("guest", MemfdFlags::ALLOW_SEALING).unwrap();
        let memory = Memory::in_file(file.into(), profile.memory);
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&memory.file, seals).unwrap();
        Front::over(UnixStream::connect(daemon.socket()).unwrap(), profile, memory).started()
    }

    #[test]
    #[ignore = "needs /dev/udmabuf: another test runs it in a guest"]
    fn sealed_memory_is_pinned_and_holes_never_give_wrong_data() {
        let daemon = launch().start();
        assert_contains(&daemon.run("status -v"), "pins through udmabuf");
        let mut front = sealed_front(&daemon);
        assert_eq!(guard::wrong_transfers(&daemon, &mut front), 0);
        assert!(daemon.traffic("pinned-bytes") > 0);
        drop(front);
        eventually("no dma-buf outlives the connection", || {
            !daemon.proc("maps").contains("dmabuf") && daemon.pinned() == 0
        });

        // Other memory is staged, and the user learns how to do better.
        let mut front = Front::connect(&daemon.socket());
        let pinned = daemon.traffic("pinned-bytes");
        let mut model = Model::filled(&mut front, 1);
        eventually("the status says why", || {
            model.round(&mut front);
            daemon.run("status -v").contains("memory-backend-memfd")
        });
        assert_eq!(daemon.traffic("pinned-bytes"), pinned);
    }

    #[test]
    #[ignore = "needs /dev/udmabuf: another test runs it in a guest"]
    fn intel_gets_dma_bufs_although_it_takes_addresses() {
        let launch = launch().variable("VULKAN_DOUBLE_IS_INTEL", "1");
        let mut command = launch.command();
        command.env_remove("VULKAN_DOUBLE_REFUSES_ADDRESSES");
        assert_contains(&launch.start_with(command).run("status -v"), "pins through udmabuf");
    }

    #[test]
    #[ignore = "needs /dev/udmabuf: another test runs it in a guest"]
    fn holes_give_wrong_data_without_the_guard() {
        let daemon = launch().hooks("no-guard").start();
        assert!(guard::wrong_transfers(&daemon, &mut sealed_front(&daemon)) >= guard::WINDOWS);
    }

    #[test]
    #[ignore = "needs /dev/udmabuf: another test runs it in a guest"]
    fn a_user_who_may_not_open_the_device_is_told_so() {
        let daemon = launch().confined().start();
        let mut front = sealed_front(&daemon);
        let mut model = Model::filled(&mut front, 1);
        eventually("the status says why", || {
            model.round(&mut front);
            daemon.run("status -v").contains("give the daemon's user access to it")
        });
        assert_eq!(daemon.traffic("pinned-bytes"), 0);
    }
}
