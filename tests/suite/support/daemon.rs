//! A real daemon in a folder of its own.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, OnceLock};

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{eventually, output_of, repository};

/// `VRAM_BINARY` is for running the tests on another machine than the one that built them.
pub fn binary() -> PathBuf {
    let path = std::env::var("VRAM_BINARY").unwrap_or(env!("CARGO_BIN_EXE_vhost-user-vram").into());
    std::path::absolute(path).unwrap()
}

pub fn signal(pid: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// The living processes that have this `parent`, each with its name.
pub fn children_of(parent: u32) -> Vec<(u32, String)> {
    let child = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let name = status.lines().next()?.strip_prefix("Name:\t")?.into();
        let is_meant = status.contains(&format!("PPid:\t{parent}\n")) && !status.contains("zombie");
        Some((entry.file_name().to_str()?.parse().ok()?, name)).filter(|_| is_meant)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|it| !it.contains("zombie") || !it.contains("Threads:\t1\n"))
}

/// A command's thread and descriptors last a moment longer than its answer.
pub fn await_no_command(serving_process: u32) {
    eventually("no command runs", || {
        let mut threads = fs::read_dir(format!("/proc/{serving_process}/task")).unwrap().flatten();
        threads.all(|it| fs::read(it.path().join("comm")).is_ok_and(|name| name != b"command\n"))
    });
}

fn kill(pid: u32) -> bool {
    rustix::process::kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).is_ok()
}

/// Sets a process's soft limit on descriptors, and returns the old one.
pub fn limit_descriptors(pid: u32, current: Option<u64>) -> Option<u64> {
    use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
    let limit = Rlimit { current, maximum: getrlimit(Resource::Nofile).maximum };
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, limit).unwrap().current
}

/// A folder with the HSA double under ROCr's name.
pub fn hsa_double(export: bool) -> &'static Path {
    static FOLDERS: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    FOLDERS[usize::from(export)].get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("hsa-{export}"));
        fs::create_dir_all(&folder).unwrap();
        let built = folder.join(std::process::id().to_string());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-Werror"])
            .args((!export).then_some("-DWITHOUT_EXPORT"));
        output_of(cc.arg(repository("tests/hsa/double.c")).arg("-o").arg(&built));
        fs::rename(built, folder.join("libhsa-runtime64.so.1")).unwrap();
        folder
    })
}

/// The PCI address of the first OpenCL device that is no CPU.
fn opencl_gpu() -> &'static str {
    static ADDRESS: LazyLock<String> = LazyLock::new(|| {
        let listing: Value =
            serde_json::from_str(&output_of(Command::new(binary()).args(["devices", "--json"])))
                .unwrap();
        let mut gpus =
            listing["devices"].as_array().unwrap().iter().filter(|it| it["class"] != "host");
        let gpu = gpus.find(|it| it["spec"].as_str().unwrap().starts_with("opencl:"));
        gpu.expect("no OpenCL GPU")["pci"].as_str().unwrap().into()
    });
    &ADDRESS
}

/// A daemon that has not started yet. It runs in `folder`, so paths in its flags are relative.
/// In them, `:gpu` stands for [`opencl_gpu`].
pub struct Launch {
    pub folder: TempDir,
    /// Its `XDG_RUNTIME_DIR`.
    pub runtime: TempDir,
    pub binary: PathBuf,
    pub flags: String,
    pub hooks: String,
    pub variables: Vec<(&'static str, String)>,
    /// Run as nobody if the tests run as root.
    pub unprivileged: bool,
}

impl Launch {
    /// With the sockets `disk.sock` and `control.sock`.
    pub fn new(flags: &str) -> Self {
        Self::bare(&format!("--socket-path disk.sock --control control.sock {flags}"))
    }

    pub fn bare(flags: &str) -> Self {
        let flags = &if flags.contains(":gpu") {
            flags.replace(":gpu", &format!(":{}", opencl_gpu()))
        } else {
            flags.into()
        };
        let (folder, hooks) = (tempfile::tempdir().unwrap(), "dumpable".into());
        let launch = Self {
            folder,
            runtime: tempfile::tempdir().unwrap(),
            binary: binary(),
            flags: flags.into(),
            hooks,
            variables: Vec::new(),
            unprivileged: false,
        };
        if flags.contains("hsa:") && std::env::var_os("VRAM_GPU").is_none() {
            launch.with_hsa(true)
        } else {
            launch
        }
    }

    pub fn with_hsa(self, export: bool) -> Self {
        self.variable("LD_LIBRARY_PATH", hsa_double(export).to_str().unwrap())
    }

    pub fn hooks(mut self, hooks: &str) -> Self {
        self.hooks += &format!(",{hooks}");
        self
    }

    pub fn variable(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// Writes a file into the folder. A file named after a simulated device holds its fault.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.folder.path().join(name), contents).unwrap();
        self
    }

    /// As an operator would run it: without privileges, and not dumpable.
    pub fn confined(mut self) -> Self {
        use std::os::unix::fs::PermissionsExt;
        fs::set_permissions(&self.folder, fs::Permissions::from_mode(0o777)).unwrap();
        self.unprivileged = true;
        self.hooks = self.hooks.replace("dumpable", "");
        self.with_own_binary()
    }

    /// Runs a copy of the binary, named `installed`.
    pub fn with_own_binary(mut self) -> Self {
        self.binary = self.folder.path().join("installed");
        // Copied by another process, so that no thread's child holds it open for writing.
        output_of(Command::new("cp").arg(binary()).arg(&self.binary));
        self
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(self.flags.split_whitespace()).current_dir(&self.folder).stdin(Stdio::null());
        command.env("VRAM_TEST", &self.hooks).env("VRAM_TEST_FAULTS", self.folder.path());
        // A default control socket must not be found by, or taken from, any other daemon.
        command.env("XDG_RUNTIME_DIR", self.runtime.path()).env_remove("VHOST_USER_VRAM_CONTROL");
        command.env("XDG_STATE_HOME", self.runtime.path()).env_remove("STATE_DIRECTORY");
        command.env_remove("RUNTIME_DIRECTORY").env_remove("NOTIFY_SOCKET");
        // The daemon must not keep this machine awake.
        command.env("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/nonexistent");
        command.env("HSA_DOUBLE_FAIL", self.folder.path().join("hsa-fails"));
        if std::env::var_os("VRAM_GPU").is_none() {
            command.env("POCL_DEVICES", "pthread pthread").env("POCL_MEMORY_LIMIT", "1");
            command.env("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation");
            command.env(
                "VK_LAYER_ENABLES",
                "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
            );
        }
        if self.unprivileged && rustix::process::geteuid().is_root() {
            command.uid(65534).gid(65534).env("HOME", self.folder.path());
        }
        command.envs(self.variables.clone());
        command
    }

    pub fn start(self) -> Daemon {
        let command = self.command();
        self.start_with(command)
    }

    pub fn start_with(self, mut command: Command) -> Daemon {
        let log = self.folder.path().join("log");
        File::create(&log).unwrap();
        command.stderr(File::options().append(true).open(log).unwrap());
        self.start_with_own_stderr(command)
    }

    pub fn start_with_own_stderr(self, mut command: Command) -> Daemon {
        let log = File::options().create(true).append(true).open(self.folder.path().join("log"));
        let process = command.stdout(log.unwrap()).spawn().unwrap();
        let mut daemon = Daemon { parent: process.id().into(), process, launch: Some(self) };
        eventually("the daemon is ready", || {
            assert!(daemon.process.try_wait().unwrap().is_none(), "the daemon did not start");
            daemon.log().contains("Ready.\n")
        });
        daemon
    }

    /// Expects one message and a failure that leaves no file behind. Returns the message.
    #[track_caller]
    pub fn fails(&self) -> String {
        // For a confined daemon the folder is also its home, where drivers keep their caches.
        let files = || {
            let paths = fs::read_dir(&self.folder).unwrap().flatten().map(|it| it.path());
            // A simulated GPU that hangs says so in a file.
            let is_ours = |path: &PathBuf| path.extension().is_none_or(|it| it != "waiting");
            paths.filter(|path| !path.ends_with(".cache") && is_ours(path)).count()
        };
        let (before, mut command) = (files(), self.command());
        // A pipe would fill up while the other is being read.
        let errors = tempfile::NamedTempFile::new().unwrap();
        let mut process =
            command.stdout(Stdio::piped()).stderr(errors.reopen().unwrap()).spawn().unwrap();
        let ready = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap() == "Ready.");
        if ready {
            signal(process.id(), Signal::TERM);
        }
        let status = process.wait().unwrap();
        let message = String::from_utf8_lossy(&fs::read(errors).unwrap()).into_owned();
        assert!(!ready && matches!(status.code(), Some(1 | 2)), "{}: {message}", self.flags);
        assert!(message.contains("error: ") && !message.contains("panicked"), "{message}");
        assert_eq!(files(), before, "{} left something behind", self.flags);
        message
    }
}

pub struct Daemon {
    pub process: Child,
    /// The parent, which is no longer `process` once that has been killed.
    parent: AtomicU32,
    launch: Option<Launch>,
}

impl Daemon {
    pub fn start(flags: &str) -> Self {
        Launch::new(flags).start()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.launch.as_ref().unwrap().folder.path().join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.path("disk.sock")
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap()).into()
    }

    pub fn fault(&self, device: &str, fault: &str) {
        fs::write(self.path("next-fault"), fault).unwrap();
        fs::rename(self.path("next-fault"), self.path(device)).unwrap();
    }

    /// Has `device` hang, and returns once a copy that `submit` causes is waiting there.
    pub fn hang_a_copy<T>(&self, device: &str, submit: impl FnOnce() -> T) -> T {
        let sign = self.path(&format!("{device}.waiting"));
        let _ = fs::remove_file(&sign);
        self.fault(device, "hang");
        let outcome = submit();
        eventually("a copy waits", || sign.exists());
        outcome
    }

    /// Returns once the queues' threads have done all that they are going to, interrupts included.
    pub fn await_idle_queues(&self) {
        eventually("the queues sleep", || {
            self.queue_threads().iter().all(|status| status.contains("S (sleeping)"))
        });
    }

    /// Returns once the parent has taken the commands that were sent before.
    pub fn await_parent(&self) {
        // The parent answers this itself.
        self.send(r#"{"command": "restart", "binary": "nowhere"}"#).next().unwrap();
    }

    /// A subcommand, aimed at this daemon.
    pub fn subcommand(&self, words: &str) -> Command {
        let mut command = Command::new(binary());
        command
            .args(words.split_whitespace())
            .args(["--control", "control.sock"])
            .current_dir(self.path(""));
        command
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        output_of(&mut self.subcommand(words))
    }

    /// Runs a subcommand that must fail, and returns its message.
    #[track_caller]
    pub fn refuses(&self, words: &str) -> String {
        let output = self.subcommand(words).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{words}");
        String::from_utf8_lossy(&output.stderr).into()
    }

    /// Sends a line to the control socket, and returns the lines that come back.
    pub fn send(&self, line: &str) -> impl Iterator<Item = Value> + use<> {
        let mut stream = UnixStream::connect(self.path("control.sock")).unwrap();
        stream.write_all(format!("{line}\n").as_bytes()).unwrap();
        BufReader::new(stream)
            .lines()
            .map_while(Result::ok)
            .map(|line| serde_json::from_str(&line).unwrap())
    }

    /// Waits for a serving process, if there is none.
    pub fn status(&self) -> Value {
        let mut status = Value::Null;
        eventually("the daemon gives its status", || {
            status = self
                .send(&json!({"command": "status"}).to_string())
                .last()
                .unwrap_or_default()["ok"]
                .take();
            !status.is_null()
        });
        status
    }

    /// The first disk's status.
    pub fn disk(&self) -> Value {
        self.status()["disks"][0].take()
    }

    /// Hangs up, and waits until the first disk has noticed.
    pub fn see_off<T>(&self, front_end: T) {
        drop(front_end);
        self.await_vacancy();
    }

    pub fn await_vacancy(&self) {
        eventually("the front end has left", || self.disk()["client"].is_null());
    }

    pub fn pinned(&self) -> u64 {
        self.disk()["pinned-bytes"].as_u64().unwrap()
    }

    /// One count, summed over the devices.
    pub fn traffic(&self, count: &str) -> u64 {
        self.status()["devices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it[count].as_u64().unwrap())
            .sum()
    }

    /// The bytes of the first disk on `device`.
    pub fn held_on(&self, device: &str) -> u64 {
        let homes = self.disk()["homes"].take();
        homes
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["device"] == device)
            .map_or(0, |it| it["bytes"].as_u64().unwrap())
    }

    pub fn child(&self) -> u32 {
        self.status()["pid"].as_u64().unwrap() as u32
    }

    pub fn parent(&self) -> u32 {
        self.parent.load(Relaxed)
    }

    /// Kills the serving process, which may still be starting.
    pub fn kill_child(&self) {
        eventually("there is a serving process", || {
            let own = children_of(self.parent()).into_iter().find(|(_, name)| name == "vram-serve");
            let is_adopted = own.is_none() && self.parent() != self.process.id();
            let pid = own.map(|(pid, _)| pid).or_else(|| is_adopted.then(|| self.child()));
            pid.is_some_and(kill)
        });
    }

    /// The process that stands by for the parent, once there is exactly one.
    pub fn standby(&self) -> u32 {
        let mut standbys = Vec::new();
        eventually("there is one standby", || {
            standbys = children_of(self.parent());
            standbys.retain(|(_, name)| name == "vram-standby");
            standbys.len() == 1
        });
        standbys[0].0
    }

    /// Kills the parent, and waits until the next has been in its place for a moment.
    pub fn kill_parent(&self) {
        let count = || self.log().matches("has taken its place").count();
        let before = count();
        // A parent answers only once its standby has all that it needs.
        self.status();
        signal(self.parent(), Signal::KILL);
        eventually("another process is the parent", || count() > before);
        let log = self.log();
        let told = log.rsplit_once(" has taken its place").unwrap().0;
        self.parent.store(told.rsplit_once(' ').unwrap().1.parse().unwrap(), Relaxed);
    }

    /// Leaves none of the daemon's processes.
    pub fn kill_all(&mut self) {
        let parent = self.parent();
        if is_alive(parent) {
            let adopted = self.last_child_in_the_log().filter(|_| parent != self.process.id());
            let _ =
                rustix::process::kill_process(Pid::from_raw(parent as i32).unwrap(), Signal::STOP);
            let children = children_of(parent).into_iter().map(|(pid, _)| pid).chain(adopted);
            for pid in children.chain([parent]) {
                kill(pid);
                eventually("a killed process ends", || !is_alive(pid));
            }
        }
        let _ = self.process.wait();
    }

    fn last_child_in_the_log(&self) -> Option<u32> {
        let log = self.log();
        let pid = log.rsplit_once("has taken over, as process ")?.1.lines().next()?.parse().ok()?;
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).ok()?;
        (name == "vram-serve\n").then_some(pid)
    }

    /// Kills the serving process, and waits for the next.
    pub fn replace_child(&self) {
        let old = self.child();
        signal(old, Signal::KILL);
        eventually("a new process serves", || self.child() != old);
    }

    /// A file about the serving process in `/proc`.
    pub fn proc(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.child())).unwrap()
    }

    /// A field of the serving process's status in `/proc`.
    pub fn proc_status(&self, field: &str) -> u64 {
        let status = self.proc("status");
        let line =
            status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
        line.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// The serving process's descriptors, threads and mappings of guest memory.
    pub fn resources(&self) -> [usize; 3] {
        let child = self.child();
        await_no_command(child);
        let entries = |folder| fs::read_dir(format!("/proc/{child}/{folder}")).unwrap().flatten();
        // The kernel adds and ends workers of its own for the simulated GPU's io_uring.
        let names = entries("task").flat_map(|it| fs::read_to_string(it.path().join("comm")));
        let threads = names.filter(|name| !name.starts_with("iou-wrk")).count();
        let maps = fs::read_to_string(format!("/proc/{child}/maps")).unwrap();
        [entries("fd").count(), threads, maps.matches("memfd:guest").count()]
    }

    /// The status files of the serving process's queue threads, in order of their names.
    pub fn queue_threads(&self) -> Vec<String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child())).unwrap().flatten();
        let statuses = threads.filter_map(|it| fs::read_to_string(it.path().join("status")).ok());
        let mut queues: Vec<_> = statuses.filter(|it| it.starts_with("Name:\tqueue-")).collect();
        queues.sort();
        queues
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the daemon exits", || !is_alive(self.parent()));
        self.process.wait().unwrap()
    }

    /// Sends SIGTERM, forces the stop if that waits for a guest, and waits.
    pub fn stop(&mut self) -> ExitStatus {
        let refusals = || self.log().matches("stops once its guests have gone").count();
        let before = refusals();
        if is_alive(self.parent()) {
            let _ = rustix::process::kill_process(
                Pid::from_raw(self.parent() as i32).unwrap(),
                Signal::TERM,
            );
        }
        eventually("the daemon exits, or says why not", || {
            !is_alive(self.parent()) || refusals() > before
        });
        if is_alive(self.parent()) {
            let launch = self.launch.as_ref().unwrap();
            let usual = launch.runtime.path().join("vhost-user-vram/control.sock");
            let socket =
                UnixStream::connect(self.path("control.sock")).or(UnixStream::connect(usual));
            let _ = socket
                .and_then(|mut it| it.write_all(b"{\"command\": \"stop\", \"discard\": true}\n"));
        }
        self.await_exit()
    }

    /// For a daemon that has ended, however: what is needed to start a fresh one in the same folder.
    pub fn into_launch(mut self) -> Launch {
        self.await_exit();
        self.launch.take().unwrap()
    }

    /// A folder in the runtime folder, which is the state folder too.
    pub fn own_folder(&self) -> PathBuf {
        self.launch.as_ref().unwrap().runtime.path().join("vhost-user-vram")
    }

    /// Stops it, and returns what is needed to start a fresh one in the same folder.
    pub fn finish(mut self) -> Launch {
        // Only the first parent's status can be had.
        assert!(self.stop().success() || self.parent() != self.process.id());
        self.launch.take().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.launch.is_none() {
            return;
        }
        if std::thread::panicking() {
            self.kill_all();
            eprintln!("The daemon's log:\n{}", self.log());
            return;
        }
        self.stop();
        let log = self.log();
        for bad in ["panicked", "Validation", "MISUSE"] {
            assert!(!log.contains(bad), "{log}");
        }
    }
}
