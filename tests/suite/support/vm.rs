//! A real QEMU guest under emulation, with a shell and QMP.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{eventually, output_of};

/// Emulation on a busy machine is slow.
const GUEST_PATIENCE: Duration = Duration::from_secs(600);

/// A file that `ci/guest-image` made.
pub fn image(name: &str) -> PathBuf {
    let path = Path::new(&std::env::var("VRAM_GUEST").unwrap_or("target/guest".into())).join(name);
    path.canonicalize()
        .unwrap_or_else(|_| panic!("{} is missing: ci/test builds it", path.display()))
}

/// The flags that attach a daemon's disk. `options` are the device's, each after a comma.
/// QEMU does not reconnect, so a guest whose daemon hangs up loses the disk for good.
pub fn disk_flags(socket: &Path, options: &str) -> String {
    let socket = socket.display();
    format!(
        "-chardev socket,id=vram,path={socket} -device vhost-user-blk-pci,id=disk,chardev=vram{options}"
    )
}

/// Writes the guest's initrd with the files under `root` added.
pub fn initrd_with(root: &Path, output: &Path) {
    let script = r#"{ find . | cpio --quiet -o -H newc -R 0:0; cat "$0"; } >"$1""#;
    output_of(
        Command::new("sh").args(["-c", script]).arg(image("initrd")).arg(output).current_dir(root),
    );
}

/// A line-based connection to the guest's shell or to QMP.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn connect(path: &Path, mut alive: impl FnMut()) -> Self {
        let mut stream = None;
        eventually("QEMU listens", || {
            alive();
            stream = UnixStream::connect(path).ok();
            stream.is_some()
        });
        let stream = stream.unwrap();
        stream.set_read_timeout(Some(GUEST_PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, line: &str) {
        self.0.get_mut().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn next(&mut self) -> String {
        let mut line = Vec::new();
        assert_ne!(
            self.0.read_until(b'\n', &mut line).expect("the guest hangs"),
            0,
            "the guest has gone"
        );
        String::from_utf8_lossy(&line).trim_end().into()
    }

    /// The shell's output up to its next marker, and that marker.
    pub fn until_marker(&mut self) -> (String, String) {
        let mut output = String::new();
        loop {
            let line = self.next();
            match line.strip_prefix("@@") {
                Some(marker) => return (output.trim().into(), marker.into()),
                None => output += &(line + "\n"),
            }
        }
    }

    pub fn await_boot(&mut self) {
        assert_eq!(self.until_marker().1, "ready");
    }

    /// Runs a command in the guest that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&mut self, command: &str) -> String {
        println!("$ {command}");
        self.send(command);
        let (output, status) = self.until_marker();
        assert_eq!(status, "0", "{command}\n{output}");
        output
    }

    /// Turns swap on, and runs a checked load that needs it.
    pub fn begin_swapping(&mut self, mib: u32) {
        self.begin_swapping_with(&format!("memory {mib}"));
    }

    /// The same, for another of `exercise`'s loads.
    pub fn begin_swapping_with(&mut self, load: &str) {
        self.sh("mkswap /dev/vda && swapon /dev/vda");
        self.begin(load);
        self.until("[ $(awk '/^pswpin/ {print $2}' /proc/vmstat) -gt 2000 ] || ! kill -0 $pid");
    }

    /// Waits until a command succeeds in the guest.
    #[track_caller]
    pub fn until(&mut self, command: &str) {
        self.sh(&format!(
            "n=0; until {command}; do sleep 0.2; [ $((n += 1)) -lt 300 ] || break; done; {command}"
        ));
    }

    /// Starts `exercise` in the background.
    pub fn begin(&mut self, what: &str) {
        self.sh(&format!("rm -f /stop; exercise {what} 0 >/tmp/exercise 2>&1 & pid=$!"));
    }

    /// Stops it, and checks that it and the kernel found nothing wrong.
    #[track_caller]
    pub fn end(&mut self) {
        super::assert_contains(&self.sh("touch /stop; wait $pid; cat /tmp/exercise"), "verified");
        self.assert_no_errors();
    }

    #[track_caller]
    pub fn assert_no_errors(&mut self) {
        let pattern = "I/O error|-error on swap|EXT4-fs (error|warning)|not supported error|is not a head|Out of memory";
        assert_eq!(self.sh(&format!("dmesg | grep -E '{pattern}' || true")), "");
    }
}

pub struct Machine {
    pub memory_mib: u32,
    /// The kind of QEMU object that holds the memory, with its options.
    pub memory_backend: &'static str,
    pub cpus: u32,
    pub board: &'static str,
    /// `None` boots through the firmware.
    pub initrd: Option<PathBuf>,
    pub append: &'static str,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            memory_mib: 192,
            memory_backend: "memory-backend-memfd,share=on",
            cpus: 2,
            board: "q35",
            initrd: Some(image("initrd")),
            append: "",
        }
    }
}

struct Process {
    qemu: Child,
    folder: TempDir,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
        if std::thread::panicking() {
            let console = std::fs::read(self.folder.path().join("console")).unwrap_or_default();
            eprintln!(
                "The guest's console ends:\n{}",
                String::from_utf8_lossy(&console[console.len().saturating_sub(4000)..])
            );
        }
    }
}

pub struct Vm {
    pub shell: Line,
    qmp: Line,
    process: Process,
}

impl Machine {
    /// Starts it and waits for its shell.
    pub fn boot(&self, flags: &str) -> Vm {
        let mut vm = self.power_on(flags);
        vm.shell.await_boot();
        vm
    }

    /// Starts a QEMU that waits for a guest to migrate into it.
    pub fn incoming(&self, flags: &str) -> Vm {
        let mut vm = self.power_on(&format!("{flags} -incoming defer"));
        vm.qmp("migrate-incoming", json!({"uri": vm.migration_address()}));
        vm
    }

    pub fn power_on(&self, flags: &str) -> Vm {
        let folder = tempfile::tempdir().unwrap();
        let Self { memory_mib, memory_backend, cpus, board, append, .. } = self;
        let fixed = format!(
            "-nodefaults -no-user-config -display none -accel tcg -smp {cpus} -machine {board},memory-backend=mem \
             -m {memory_mib}M,slots=2,maxmem=4G -object {memory_backend},id=mem,size={memory_mib}M \
             -serial file:console -serial unix:shell,server=on,wait=on -qmp unix:qmp,server=on,wait=off {flags}"
        );
        let mut qemu = Command::new(std::env::var("QEMU").unwrap_or("qemu-system-x86_64".into()));
        qemu.args(fixed.split_whitespace()).current_dir(&folder).stdin(Stdio::null());
        if let Some(initrd) = &self.initrd {
            qemu.arg("-kernel").arg(image("vmlinuz")).arg("-initrd").arg(initrd);
            qemu.args([
                "-append",
                &format!("console=ttyS0 loglevel=5 memhp_default_state=online {append}"),
            ]);
        }
        let mut process = Process { qemu: qemu.spawn().unwrap(), folder };
        let [shell, qmp] = ["shell", "qmp"].map(|name| {
            let path = process.folder.path().join(name);
            Line::connect(&path, || {
                assert_eq!(process.qemu.try_wait().unwrap(), None, "QEMU did not start")
            })
        });
        let mut vm = Vm { shell, qmp, process };
        vm.qmp("qmp_capabilities", json!({}));
        vm
    }
}

impl Vm {
    /// The usual guest, on a daemon's disk.
    pub fn on(socket: &Path) -> Self {
        Machine::default().boot(&disk_flags(socket, ""))
    }

    /// The same, with a QEMU that reconnects if the daemon hangs up.
    pub fn reconnecting_to(socket: &Path) -> Self {
        let flags = disk_flags(socket, "").replace("id=vram,", "id=vram,reconnect-ms=100,");
        Machine::default().boot(&flags)
    }

    #[track_caller]
    pub fn sh(&mut self, command: &str) -> String {
        self.shell.sh(command)
    }

    #[track_caller]
    pub fn number(&mut self, command: &str) -> u64 {
        self.sh(command).parse().unwrap()
    }

    pub fn try_qmp(&mut self, command: &str, arguments: Value) -> Value {
        self.qmp.send(&json!({"execute": command, "arguments": arguments}).to_string());
        let mut replies =
            std::iter::repeat_with(|| serde_json::from_str::<Value>(&self.qmp.next()).unwrap());
        replies.find(|reply| reply.get("return").or(reply.get("error")).is_some()).unwrap()
    }

    #[track_caller]
    pub fn qmp(&mut self, command: &str, arguments: Value) -> Value {
        let mut reply = self.try_qmp(command, arguments);
        assert!(reply.get("error").is_none(), "{command}: {reply}");
        reply["return"].take()
    }

    fn migration_address(&self) -> String {
        format!("unix:{}", self.process.folder.path().join("migration").display())
    }

    /// The first pass over the guest's memory is slow enough that the guest dirties much of it.
    pub fn begin_migration(&mut self, to: &Vm) {
        let parameters = json!({"max-bandwidth": 256 << 20, "downtime-limit": 600});
        self.qmp("migrate-set-parameters", parameters);
        self.qmp("migrate", json!({"uri": to.migration_address()}));
    }

    #[track_caller]
    pub fn await_migration(&mut self, wanted: &str) {
        eventually(&format!("the migration is {wanted}"), || {
            let state = self.qmp("query-migrate", json!({}));
            assert_ne!(state["status"], "failed", "{state}");
            state["status"] == wanted
        });
    }

    /// Returns once the guest runs in `to`. This QEMU stays, with its guest stopped.
    pub fn migrate_to(&mut self, to: &mut Vm) {
        self.begin_migration(to);
        self.await_migration("completed");
        eventually("the guest runs on", || to.qmp("query-status", json!({}))["running"] == true);
    }

    /// How much of the guest's memory the host has provided, and not taken back.
    pub fn backed_memory(&self) -> u64 {
        let descriptors =
            std::fs::read_dir(format!("/proc/{}/fd", self.process.qemu.id())).unwrap();
        let is_memory = |path: &PathBuf| {
            path.read_link().is_ok_and(|it| it.to_string_lossy().contains("memory-backend-memfd"))
        };
        let memory = descriptors.flatten().map(|it| it.path()).find(is_memory).unwrap();
        memory.metadata().unwrap().blocks() * 512
    }

    pub fn console(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.process.folder.path().join("console")).unwrap())
            .into()
    }

    pub fn swapped_in(&mut self) -> u64 {
        self.number("awk '/^pswpin/ {print $2}' /proc/vmstat")
    }
}

/// Runs `test` in a machine from `boot`. If it fails while the machine's console shows `kernel_fault`,
/// it runs once more in a new machine, and must then pass.
pub fn once_more_after<M: AsRef<Vm>>(kernel_fault: &str, boot: fn() -> M, test: fn(&mut M)) {
    let mut machine = boot();
    let Err(failure) = catch_unwind(AssertUnwindSafe(|| test(&mut machine))) else { return };
    if !machine.as_ref().console().contains(kernel_fault) {
        resume_unwind(failure);
    }
    drop(machine);
    // The test harness would hide `eprintln!` if the second run passes.
    let notice = format!("the emulated kernel says '{kernel_fault}': the test begins again\n");
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
    test(&mut boot());
}
