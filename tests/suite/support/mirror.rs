//! A `mirror` command between two daemons, and a link between them that fails on demand.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::daemon::binary;
use super::{Daemon, Front, eventually, output_of, pause};

/// The stage of the first disk's migration, as `status` names it, or "none".
pub fn stage(daemon: &Daemon) -> String {
    daemon.disk()["mirror"]["stage"].as_str().unwrap_or("none").into()
}

#[track_caller]
pub fn await_stage(daemon: &Daemon, wanted: &str) {
    eventually(&format!("the mirror's stage is {wanted}"), || stage(daemon) == wanted);
}

/// The shell's words for `receive` on a daemon.
pub fn receive_on(daemon: &Daemon) -> String {
    format!("{} receive --control {}", binary().display(), daemon.path("control.sock").display())
}

/// What becomes of the bytes on their way from the source.
#[derive(Default)]
pub struct Link {
    pub carried: AtomicU64,
    pub is_stalled: AtomicBool,
    pub is_broken: AtomicBool,
    /// 0 is as fast as it goes.
    pub bytes_per_second: AtomicU64,
    /// The byte at this position is changed, unless that is 0.
    pub damage_at: AtomicU64,
    /// The link breaks in place of carrying a frame that ends with these bytes.
    pub breaks_at: Option<&'static [u8]>,
}

impl Link {
    fn carry(&self, mut from: File, mut to: File) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            while self.is_stalled.load(SeqCst) && !self.is_broken.load(SeqCst) {
                pause(5);
            }
            let start = self.carried.fetch_add(len as u64, SeqCst);
            let damage_at = self.damage_at.load(SeqCst);
            if damage_at > 0 && (start..start + len as u64).contains(&damage_at) {
                buffer[(damage_at - start) as usize] ^= 1;
            }
            if self.breaks_at.is_some_and(|bytes| buffer[..len].ends_with(bytes)) {
                return;
            }
            if self.is_broken.load(SeqCst) || to.write_all(&buffer[..len]).is_err() {
                return;
            }
            let speed = self.bytes_per_second.load(SeqCst);
            if let Some(nanoseconds) = (len as u64 * 1_000_000_000).checked_div(speed) {
                std::thread::sleep(Duration::from_nanos(nanoseconds));
            }
        }
    }
}

/// It has a process group of its own, as under a shell, which ends with it.
pub struct Mirror {
    process: Child,
    folder: TempDir,
    /// It has no effect unless the mirror was started [`Self::over`] it.
    pub link: Arc<Link>,
}

impl Mirror {
    pub fn between(source: &Daemon, destination: &Daemon) -> Self {
        Self::with_transport(source, &format!("exec {}", receive_on(destination)))
    }

    pub fn overwriting(source: &Daemon, destination: &Daemon) -> Self {
        Self::with_transport(source, &format!("exec {} --force", receive_on(destination)))
    }

    pub fn with_transport(source: &Daemon, script: &str) -> Self {
        Self::start(source, script, tempfile::tempdir().unwrap(), Link::default())
    }

    /// The link carries one stream, so this is not for tests that kill a serving process.
    pub fn over(link: Link, source: &Daemon, receive: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        output_of(Command::new("mkfifo").args(["sent", "carried"]).current_dir(&folder));
        let sent = folder.path().join("sent");
        let carried = folder.path().join("carried");
        let script = format!("exec 3<&0; cat <&3 >sent & exec {receive} <carried 3<&-");
        let mirror = Self::start(source, &script, folder, link);
        let link = mirror.link.clone();
        std::thread::spawn(move || {
            link.carry(
                File::open(sent).unwrap(),
                File::options().write(true).open(carried).unwrap(),
            )
        });
        mirror
    }

    fn start(source: &Daemon, script: &str, folder: TempDir, link: Link) -> Self {
        let said = File::options().create(true).append(true).open(folder.path().join("said"));
        let said = said.unwrap();
        let mut command = Command::new(binary());
        command.arg("mirror").arg("--control").arg(source.path("control.sock"));
        command.args(["--", "sh", "-c", script]).current_dir(&folder).process_group(0);
        command.stdin(Stdio::null()).stdout(said.try_clone().unwrap()).stderr(said);
        Self { process: command.spawn().unwrap(), folder, link: Arc::new(link) }
    }

    pub fn said(&self) -> String {
        fs::read_to_string(self.folder.path().join("said")).unwrap()
    }

    #[track_caller]
    pub fn await_words(&mut self, words: &str) {
        eventually(&format!("`mirror` says '{words}'"), || {
            let has_ended = self.process.try_wait().unwrap().is_some();
            let has_said_so = self.said().contains(words);
            assert!(has_said_so || !has_ended, "`mirror` has ended without '{words}'");
            has_said_so
        });
    }

    #[track_caller]
    pub fn in_step(mut self) -> Self {
        self.await_words("In step");
        self
    }

    pub fn carried(&self) -> u64 {
        self.link.carried.load(SeqCst)
    }

    /// As a terminal does, to the transport too.
    pub fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.process), signal);
    }

    #[track_caller]
    fn ends_with(&mut self, code: i32) -> String {
        eventually("`mirror` ends", || self.process.try_wait().unwrap().is_some());
        assert_eq!(self.process.wait().unwrap().code(), Some(code));
        self.said()
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        self.ends_with(0)
    }

    #[track_caller]
    pub fn fails(&mut self) -> String {
        self.ends_with(1)
    }

    /// Returns what it says about that.
    #[track_caller]
    pub fn break_pipe(&mut self) -> String {
        self.link.is_broken.store(true, SeqCst);
        self.fails()
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        self.link.is_broken.store(true, SeqCst);
        if self.process.try_wait().unwrap().is_none() {
            self.signal(Signal::KILL);
            let _ = self.process.wait();
        }
        if std::thread::panicking() {
            eprintln!("`mirror` has said:\n{}", self.said());
        }
    }
}

/// A front end that waits for a guest to migrate into it, as `qemu -incoming` does.
pub fn incoming(destination: &Daemon, like: &Front) -> Front {
    let mut front = Front::unconfigured(&destination.socket(), like.profile);
    front.negotiate().unwrap();
    front
}

/// Stops the guest, and lets it run on in `to`. `from` stays connected, as QEMU does.
pub fn move_guest(from: &mut Front, to: &mut Front) {
    from.stop_rings();
    // The scripted guest keeps nothing but its rings from one request to the next, and a copy of
    // all its memory would be most of the pause that the benchmark times.
    to.memory.write(0, &from.memory.read(0, 64 << 10));
    std::mem::swap(&mut from.rings, &mut to.rings);
    to.start_rings().unwrap();
}
