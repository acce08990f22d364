//! What the tests are built from.

pub mod blkio;
pub mod daemon;
pub mod front;
pub mod memory;
pub mod mirror;
pub mod model;
pub mod pages;
pub mod ring;
pub mod stranger;
pub mod vm;

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

pub use daemon::{Daemon, Launch};
pub use front::{Front, Profile};
pub use model::Model;
pub use stranger::Stranger;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
/// How long anything may take before it counts as a hang. It is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "it never happened that {what}");
        pause(5);
    }
}

/// For showing that something does not happen, which only time can. A slow machine makes the check
/// weaker, and never makes it fail.
#[track_caller]
pub fn assert_stays(what: &str, milliseconds: u64, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    loop {
        assert!(condition(), "it did not stay true that {what}");
        if began.elapsed() > Duration::from_millis(milliseconds) {
            return;
        }
        pause(10);
    }
}

/// Repeats `background` on this thread, at least once, while `foreground` runs on another.
pub fn during<T: Send>(foreground: impl FnOnce() -> T + Send, mut background: impl FnMut()) -> T {
    std::thread::scope(|scope| {
        let thread = scope.spawn(foreground);
        background();
        while !thread.is_finished() {
            background();
        }
        thread.join().unwrap()
    })
}

/// Runs `foreground` on this thread while `background` repeats on another.
pub fn beside<T>(mut background: impl FnMut() + Send, foreground: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                background();
            }
        });
        let _done = Done(&done);
        foreground()
    })
}

pub fn random_bytes(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A file of the repository. Tests run in its root.
pub fn repository(path: &str) -> PathBuf {
    std::path::absolute(path).unwrap()
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, err] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{out}{err}", output.status);
    out
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "'{part}' is not in:\n{text}");
}
