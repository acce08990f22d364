//! Checked loads that run on through kills, a restart and moves.

use super::host::Host;
use crate::support::vm::once_more_after;
use crate::support::*;

/// Writes of mixed sizes, and after every 64 the reads that check them. A block that is torn or in
/// the wrong place fails the job. Left to itself, fio may read a block while it is writing it again,
/// and a GPU does both at once.
const FIO: &str = "fio --thread --time_based --runtime=1h --ioengine=libaio --direct=1 --iodepth=32 \
     --rw=randwrite --bsrange=4k-192k --verify=crc32c --verify_fatal=1 --verify_backlog=64 \
     --serialize_overlap=1 --exitall_on_error";

/// Writes a file, deletes an older one and trims it away, and checks the new one from the disk. So a
/// write that was lost reads as zeros.
const FILES: &str = r#"files() { \
    n=0; \
    until [ -e /stop ]; do \
        n=$((n + 1)); \
        sum=$({ echo $n; cat /tmp/noise; } | tee $1/$((n % 3)) | md5sum) && sync -f $1/kept && \
            rm -f $1/$(((n + 1) % 3)) && fstrim $1 && \
            [ "$(dd if=$1/$((n % 3)) bs=256k iflag=direct 2>/dev/null | md5sum)" = "$sum" ] || return 1; \
    done; \
}"#;

/// Waits until a disk has completed another write. If a load has ended or stalls, it shows why.
const HAS_WRITTEN: &str = r#"has_written() { \
    device=$(readlink /dev/vram/$1); device=/sys/block/${device#../}; \
    read -r _ _ _ _ before _ <$device/stat; n=0; \
    while kill -0 $fio $loads && [ $((n += 1)) -lt 2400 ]; do \
        read -r _ _ _ _ now _ <$device/stat; [ $now = $before ] || return 0; sleep 0.05; \
    done; \
    cat *.out $device/stat $device/inflight; vram status; top -bn1 | head -n 12; return 1; \
}"#;

struct Loads {
    raw: Vec<&'static str>,
    mounted: Vec<&'static str>,
}

impl Loads {
    fn begin(&self, host: &mut Host) {
        for function in [FILES, HAS_WRITTEN] {
            host.sh(&function.replace("\\\n", ""));
        }
        host.sh("rm -f /stop; loads=; { head -c 100000 /dev/urandom; seq 20000; } >noise");
        for name in &self.mounted {
            host.sh(&format!(
                "mkfs.ext4 -q /dev/vram/{name} && mkdir -p /mnt/{name} && \
                 mount -o discard /dev/vram/{name} /mnt/{name} && cp noise /mnt/{name}/kept"
            ));
        }
        for name in &self.mounted {
            host.sh(&format!("files /mnt/{name} >{name}.out 2>&1 & loads=\"$loads $!\""));
        }
        let jobs: String = self
            .raw
            .iter()
            .map(|name| format!(" --name={name} --filename=/dev/vram/{name}"))
            .collect();
        host.sh(&format!("{FIO} {jobs} >fio.out 2>&1 & fio=$!"));
        self.await_writes(host);
    }

    /// Waits until each load has completed more writes, so that the next blow meets it at work.
    fn await_writes(&self, host: &mut Host) {
        for name in self.raw.iter().chain(&self.mounted) {
            host.sh(&format!("has_written {name}"));
        }
    }

    fn end(&self, host: &mut Host) {
        host.sh("touch /stop; all_well=true; for load in $loads; do wait $load || all_well=false; done; $all_well");
        let report = host.sh("kill -INT $fio; wait $fio; cat fio.out");
        assert_eq!(report.matches("err= 0").count(), self.raw.len(), "{report}");
        assert_eq!(report.matches("read: IOPS").count(), self.raw.len(), "{report}");
        for name in &self.mounted {
            assert!(host.disk(name)["io"]["discarded-bytes"].as_u64() > Some(0));
            host.sh(&format!(
                "umount /mnt/{name} && e2fsck -fn /dev/vram/{name} && mount /dev/vram/{name} /mnt/{name} && \
                 cmp noise /mnt/{name}/kept && umount /mnt/{name}"
            ));
        }
        host.0.shell.assert_no_errors();
        host.assert_kernel_is_well();
    }
}

#[test]
#[ignore = "needs the guest images"]
fn fio_and_ext4_see_only_pauses_on_ram_and_on_lavapipe() {
    // A recovery can hang in the driver of Linux 6.12, as docs/host-disks.md says.
    once_more_after("ublk_ctrl_uring_cmd", || Host::boot(1024), kill_restart_and_move);
}

fn kill_restart_and_move(host: &mut Host) {
    host.sh("modprobe ublk_drv");
    host.start("--ublk --name raw-ram --size 8M --device ram");
    for (name, flags) in [
        ("ext4-ram", "--size 16M --device ram --thin"),
        ("packed", "--size 16M --device ram --compress"),
        ("raw-gpu", "--size 8M --device vulkan:0 --num-queues 1"),
        ("ext4-gpu", "--size 16M --device vulkan:0 --device ram --stripe-size 64K"),
    ] {
        host.sh(&format!("vram add --ublk --name {name} {flags}"));
    }
    let loads =
        Loads { raw: vec!["raw-ram", "raw-gpu"], mounted: vec!["ext4-ram", "ext4-gpu", "packed"] };
    loads.begin(host);
    for _ in 0..20 {
        host.kill();
        loads.await_writes(host);
    }
    assert_eq!(host.status()["restarts"], 20);
    eventually("all buffers are pinned", || host.disk("raw-gpu")["pinned-bytes"] == 16 * MIB);
    for command in ["restart", "park", "unpark", "save --disk ext4-gpu image"] {
        host.sh(&format!("vram {command}"));
        loads.await_writes(host);
    }
    // On a device that the disk has come back to, buffers are pinned as they are used.
    eventually("some are pinned again", || host.disk("raw-gpu")["pinned-bytes"] != 0);
    host.sh("vram move --disk raw-gpu --from vulkan:0 --to ram");
    loads.await_writes(host);
    loads.end(host);
    let log = host.stop();
    // Kills that follow each other closely are logged as errors.
    let mut others = log.lines().filter(|line| !line.contains("ended (signal: 9 (SIGKILL))"));
    assert!(!others.any(|line| line.contains("error") || line.contains("fails")), "{log}");
}
