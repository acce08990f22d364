//! The emulated machine that plays the host, since only its Linux 6.12 has ublk.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::vm::{Machine, Vm, image, initrd_with};
use crate::support::*;

/// The files that the machine starts with.
pub struct Files(TempDir);

impl Files {
    /// The kernel's modules.
    pub fn new() -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        output_of(
            Command::new("cp").arg("-r").arg(image("modules")).arg(files.place("lib/modules")),
        );
        files
    }

    /// Where to put the file that the machine is to have at `path`.
    pub fn place(&self, path: &str) -> PathBuf {
        let place = self.0.path().join("root").join(path);
        fs::create_dir_all(place.parent().unwrap()).unwrap();
        place
    }

    pub fn add_program(&self, program: &Path) {
        let place = self.place("usr/bin").join(program.file_name().unwrap());
        output_of(Command::new("install").args(["-D", "-s"]).arg(program).arg(place));
    }

    /// Boots to a shell, with a copy of the image `disk` as `/dev/vda`.
    pub fn boot(&self, disk: &str, memory_mib: u32) -> Vm {
        let initrd = self.0.path().join("initrd");
        initrd_with(&self.0.path().join("root"), &initrd);
        Machine { memory_mib, initrd: None, ..Machine::default() }.boot(&format!(
            "-kernel {} -initrd {} -append console=ttyS0 -drive file={},format=raw,if=virtio,snapshot=on",
            image("vmlinuz-udmabuf").display(),
            initrd.display(),
            image(disk).display()
        ))
    }
}

/// A machine with the daemon, fio and lavapipe. In its shell, `vram` is the command.
pub struct Host(pub Vm);

impl AsRef<Vm> for Host {
    fn as_ref(&self) -> &Vm {
        &self.0
    }
}

impl Host {
    pub fn boot(memory_mib: u32) -> Self {
        Self::boot_with(Files::new(), memory_mib)
    }

    pub fn boot_with(files: Files, memory_mib: u32) -> Self {
        files.add_program(&daemon::binary());
        let mut host = Self(files.boot("host-tools.img", memory_mib));
        // The shell's own `read` loses what it has of a line when a background job ends.
        host.0.sh(r#"echo @@0; while line=$(head -n 1 </dev/ttyS1); do eval "$line"; printf '\n@@%s\n' $?; done"#);
        host.sh("mkdir /tools /run && mount -o ro /dev/vda /tools && cd /tmp");
        host.sh("export PATH=/tools/bin:$PATH LD_LIBRARY_PATH=/tools/lib VK_DRIVER_FILES=/tools/lvp.json");
        host.sh("export VHOST_USER_VRAM_CONTROL=/run/control HOME=/tmp");
        // Under emulation, lavapipe takes so long over a shader that it would count as hung.
        host.sh("export VRAM_TEST=long-timeouts");
        host.sh(r#"vram() { vhost-user-vram "$@"; }"#);
        assert!(host.sh("uname -r").starts_with("6.12."));
        host
    }

    /// A failure shows the daemon's log.
    #[track_caller]
    pub fn sh(&mut self, command: &str) -> String {
        self.0.sh(&format!("{{ {command}; }} || ! tail -n 30 /tmp/log"))
    }

    /// Runs a command that must fail, and returns what it said.
    #[track_caller]
    pub fn refuses(&mut self, command: &str) -> String {
        self.sh(&format!("! {command}"))
    }

    #[track_caller]
    pub fn until(&mut self, command: &str) {
        self.sh(&format!(
            "n=0; until {command}; do sleep 0.1; [ $((n += 1)) -lt 1200 ] || break; done; {command}"
        ));
    }

    /// Starts a daemon, whose parent process is `$daemon`, and which logs to `/tmp/log`.
    pub fn start(&mut self, flags: &str) {
        self.sh(&format!(": >log; vhost-user-vram {flags} >>log 2>&1 & daemon=$!"));
        self.until("grep -q Ready log || ! kill -0 $daemon");
        self.sh("grep Ready log");
    }

    /// Stops the daemon, which must leave nothing behind, and returns its log.
    pub fn stop(&mut self) -> String {
        self.sh("kill $daemon && wait $daemon");
        self.await_no_device();
        self.sh("cat log")
    }

    pub fn await_no_device(&mut self) {
        self.until("[ -z \"$(find /sys/class/ublk-char /dev/vram /dev/ublk[bc]* ! -type d 2>/dev/null)\" ]");
    }

    pub fn status(&mut self) -> Value {
        serde_json::from_str(&self.sh("vram status --json")).unwrap()
    }

    pub fn disk(&mut self, name: &str) -> Value {
        let status = self.status();
        status["disks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|disk| disk["name"] == name)
            .unwrap()
            .clone()
    }

    /// Kills the serving process, and waits until the next has taken over.
    pub fn kill(&mut self) {
        self.sh("before=$(grep -c 'taken over' log); kill -9 $(pidof vram-serve)");
        self.until("[ $(grep -c 'taken over' log) -gt $before ]");
    }

    /// The kernel has complained of nothing in itself.
    #[track_caller]
    pub fn assert_kernel_is_well(&mut self) {
        assert_eq!(
            self.sh("dmesg | grep -E -A12 'WARNING: CPU|BUG:|Oops|blocked for more' || true"),
            ""
        );
    }
}
