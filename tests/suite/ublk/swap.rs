//! The host swaps to its own daemon.

use super::host::Host;

const TRACING: &str = "/sys/kernel/tracing";

#[test]
#[ignore = "needs the guest images"]
fn the_host_swaps_under_pressure_and_a_request_needs_no_memory() {
    let host = &mut Host::boot(1024);
    host.sh("modprobe ublk_drv");
    host.start("--ublk --name ram --size 64M --device ram --lock-memory");
    every_thread_is_an_io_flusher(host);
    // Between two serving processes, it is the parent that keeps the disk from being swapped.
    host.sh("[ $(awk '/^RssShmem/ {print $2}' /proc/$daemon/status) -ge 65536 ]");
    host.sh("[ $(awk '/^VmLck/ {print $2}' /proc/$(pidof vram-sweep)/status) -gt 0 ]");
    host.kill();
    a_request_allocates_and_opens_nothing(host);
    host.sh("vram add --ublk --name gpu --size 64M --device vulkan:0");
    for name in ["ram", "gpu"] {
        host.sh(&format!("mkswap /dev/vram/{name} && /tools/bin/swapon -p 1 /dev/vram/{name}"));
    }

    // The load wants 90 MiB more than the machine says it has left, since it may find some 50 more.
    // Ballast keeps the load itself small.
    host.sh("available() { echo 3 >/proc/sys/vm/drop_caches; awk '/^MemAvailable/ {print int($2 / 1024)}' /proc/meminfo; }");
    host.sh("mkdir ballast && mount -t ramfs ballast ballast");
    host.sh("dd if=/dev/zero of=ballast/file bs=1M count=$(($(available) - 40))");
    host.sh("rm -f /stop; exercise memory 130 0 >/tmp/exercise 2>&1 & pid=$!");
    // MemAvailable is only an estimate, so the ballast grows while nearly all of the load fits.
    host.sh("load_fits() { [ $(awk '/^RssAnon/ {print $2}' /proc/$pid/status) -gt 112640 ]; }");
    host.sh("squeeze() { ! load_fits || head -c 1048576 /dev/zero >>ballast/file; }");
    host.until(
        "squeeze; [ $(awk '/^pswpin/ {print $2}' /proc/vmstat) -gt 5000 ] || ! kill -0 $pid",
    );
    host.0.shell.end();
    for name in ["ram", "gpu"] {
        let io = &host.disk(name)["io"];
        assert!(io["reads"].as_u64() > Some(100) && io["errors"] == 0, "{name}: {io}");
    }
    host.sh("rm ballast/file; swapoff -a; [ $(wc -l </proc/swaps) = 1 ]");
    host.assert_kernel_is_well();
    host.stop();
}

fn every_thread_is_an_io_flusher(host: &mut Host) {
    /// `PF_MEMALLOC_NOIO` and `PF_LOCAL_THROTTLE`, in a thread's flags.
    const IO_FLUSHER: u64 = 0x0008_0000 | 0x0010_0000;
    let threads = host.sh("cut -d' ' -f2,9 /proc/$(pidof vram-serve)/task/*/stat");
    assert!(threads.contains("(queue-1)"), "{threads}");
    for (name, flags) in threads.lines().filter_map(|line| line.split_once(' ')) {
        assert_eq!(flags.parse::<u64>().unwrap() & IO_FLUSHER, IO_FLUSHER, "{name}");
    }
}

/// The kernel watches the queues' threads from their very first request, and after a silence in which
/// a device queue would be given back. It notes each call of the allocator, each page fault, and each system
/// call that is not for passing requests or for waiting.
fn a_request_allocates_and_opens_nothing(host: &mut Host) {
    use libc::{
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_io_uring_enter, SYS_ppoll, SYS_sched_yield,
    };
    let expected =
        [SYS_io_uring_enter, SYS_ppoll, SYS_sched_yield, SYS_clock_nanosleep, SYS_clock_gettime];
    let unexpected = expected.map(|call| format!("id != {call}")).join(" && ");
    host.sh(&format!("mount -t tracefs tracefs {TRACING} && cd {TRACING}"));
    host.sh("for at in $(cat /tools/allocators); do echo p:libc/at$at /tools/lib/libc.so.6:0x$at >>uprobe_events; done");
    host.sh(&format!("echo '{unexpected}' >events/raw_syscalls/sys_enter/filter"));
    let events_in = |host: &mut Host, threads: &str, work: &str| {
        host.sh(&format!(
            "echo $(grep -lE '{threads}' /proc/$(pidof vram-serve)/task/*/comm | cut -d/ -f5) >set_event_pid; \
             echo >trace; echo 'libc:* raw_syscalls:sys_enter exceptions:*' >set_event"
        ));
        host.sh(work);
        host.sh("echo >set_event; grep -v '^#' trace | head -n 200")
    };
    let on_cpus = |mask: u8| {
        format!(
            "taskset {mask} fio --name=load --filename=/dev/vram/ram --ioengine=libaio --direct=1 \
             --rw=randrw --bsrange=512-256k --iodepth=160 --io_size=4M >/dev/null && \
             taskset {mask} blkdiscard /dev/vram/ram"
        )
    };
    let load = &format!("{} && sleep 1 && {}", on_cpus(1), on_cpus(2));
    assert_eq!(events_in(host, "^queue-", load), "");
    // The same watch does see a thread that is known to allocate.
    let control = events_in(host, "^vram-serve", "vram status >/dev/null");
    assert!(control.contains(": at0") && control.contains("sys_enter"), "{control}");
    host.sh("echo >uprobe_events; cd /tmp");
}
