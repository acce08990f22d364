//! One simulated GPU's state, its pins, and the faults that a test asks of it.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use parking_lot::{Mutex, RwLock};
use rustix::mm::{self, Advice};

use crate::device::{Error, ErrorKind, Info, Job, Op, Pin, Place, Result, Spec};
use crate::sys::memory_file;

/// Waits a moment before the faults are read again.
pub fn nap() {
    std::thread::sleep(Duration::from_millis(5));
}

/// The file in which a test lists a device's faults.
///
/// | Word | Effect |
/// |---|---|
/// | `error`, `lost`, `ecc` | Jobs fail with that error |
/// | `lost-once` | Likewise, and the word removes itself |
/// | `hang` | Jobs wait, and run late if the fault is lifted |
/// | `hang-once` | One batch waits for good, and the word removes itself |
/// | `full-once` | One batch runs out of memory, which kills the context |
/// | `hang-for-good` | Destroying the context hangs too |
/// | `stuck-call` | Submitting never returns |
/// | `stuck-close` | Closing the device waits |
/// | `slow` | Each batch takes 5 ms |
/// | `absent` | The device does not open |
/// | `amnesia` | Imported memory is blank |
/// | `executes-nothing` | Jobs are reported as finished, and do nothing |
/// | `executes-nothing-after=N` | Likewise, once this process has run N jobs on the device |
/// | `reset-wipes-every=N` | Importing blanks, for good, every Nth allocation |
/// | `sloppy=PART` | The `kernel`, the `copy-engine`, `zeroing`, the `compressor`, the `decompressor` or `pinned` jobs get their last bytes wrong |
/// | `crashing=PART` | One of the first five kills the context |
/// | `stuck=PART` | One of the first five hangs |
/// | `mappable` | The CPU can reach its memory; with `sloppy=mapping`, at the wrong address |
/// | `neighbour` | The codec sees another program on the GPU |
/// | `refaults` | A pin follows the page tables, and faults punched pages back in |
/// | `leftover-jobs` | Jobs of an earlier process have not finished |
/// | `evicted` | None of its memory is resident |
/// | `no-pin`, `no-queue`, `no-export`, `no-codec`, `no-compressor`, `no-decompressor` | Those are refused |
/// | `capacity=N` | It has N bytes |
/// | `others=N` | Other programs use N of those. Only with this word does the card have a gauge |
/// | `compute-program` | The gauge sees one |
/// | `fail-step=N` | The Nth allocation of any kind fails |
#[derive(Default)]
pub struct FaultFile(Option<PathBuf>);

impl FaultFile {
    pub fn of(device: &Spec) -> Self {
        let folder = std::env::var_os("VRAM_TEST_FAULTS").map(PathBuf::from);
        Self(folder.map(|folder| folder.join(device.to_string())))
    }

    /// Takes one word out of the file, and leaves the others.
    pub fn remove(&self, word: &str) {
        if let Some(path) = &self.0 {
            let _ = std::fs::write(path, self.read().replace(word, ""));
        }
    }

    /// Whether this call was the one to clear them.
    pub fn clear(&self) -> bool {
        self.0.as_ref().is_some_and(|path| std::fs::remove_file(path).is_ok())
    }

    pub fn read(&self) -> String {
        self.0.as_ref().and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default()
    }

    pub fn has(&self, word: &str) -> bool {
        self.read().split_whitespace().any(|found| found == word)
    }

    /// Blocks for as long as the fault is listed.
    pub fn wait_while(&self, word: &str) {
        while self.has(word) {
            nap();
        }
    }

    /// Tells the test that a batch hangs, with a file beside this one.
    fn show_waiting(&self) {
        if let Some(path) = &self.0 {
            let _ = std::fs::write(path.with_added_extension("waiting"), "");
        }
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.read().split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok())
    }
}

pub fn full() -> Error {
    Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_FULL")
}

/// One context on a simulated GPU.
#[derive(Default)]
pub struct Gpu {
    pub index: usize,
    pub faults: FaultFile,
    /// Held for reading while a job runs.
    pub halted: RwLock<bool>,
    steps: AtomicU64,
    pub allocated: AtomicU64,
    imports: AtomicU64,
    jobs: AtomicU64,
    /// As after a fault in a CUDA kernel, all later work in this context fails.
    crashed: AtomicBool,
}

impl Gpu {
    pub fn open(info: &Info) -> Result<Self> {
        let gpu =
            Self { index: info.index, faults: FaultFile::of(&info.spec()), ..Self::default() };
        if gpu.faults.has("absent") {
            return Err(Error::lost("SIM_ERROR_ABSENT"));
        }
        gpu.step().map(|()| gpu)
    }

    /// Hangs, fails or pauses before a batch, as the faults ask. `uses` says whether the batch
    /// needs a part of the GPU. It returns the fault words as they were last read.
    pub fn inject_faults(&self, uses: impl Fn(&str) -> bool) -> Result<String> {
        let hangs =
            |word: &str| word.starts_with("hang") || word.strip_prefix("stuck=").is_some_and(&uses);
        let mut faults = self.faults.read();
        if faults.contains("hang-once") {
            self.faults.remove("hang-once");
            loop {
                nap();
            }
        }
        while faults.split_whitespace().any(hangs) {
            self.faults.show_waiting();
            nap();
            faults = self.faults.read();
        }
        for word in faults.split_whitespace() {
            if matches!(word, "lost-once" | "full-once") {
                self.faults.remove(word);
            }
            match word {
                "error" => return Err(Error::other("SIM_ERROR_COPY")),
                "lost" | "lost-once" => return Err(Error::lost("SIM_ERROR_LOST")),
                "ecc" => return Err(Error::new(ErrorKind::Ecc, "SIM_ERROR_ECC")),
                "full-once" => {
                    self.crashed.store(true, Relaxed);
                    return Err(full());
                }
                "slow" => nap(),
                _ if word.strip_prefix("crashing=").is_some_and(&uses) => {
                    self.crashed.store(true, Relaxed)
                }
                _ => {}
            }
        }
        if self.crashed.load(Relaxed) { Err(Error::lost("SIM_ERROR_CRASHED")) } else { Ok(faults) }
    }

    /// Counts an allocation of any kind, and fails it if `fail-step` has its number.
    pub fn step(&self) -> Result<()> {
        if self.faults.number("fail-step=") == Some(self.steps.fetch_add(1, Relaxed)) {
            return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_INJECTED"));
        }
        Ok(())
    }

    /// A Radeon's reset wipes the allocations that are in VRAM, but not those in host memory.
    pub fn was_wiped_by_a_reset(&self) -> bool {
        let number = self.imports.fetch_add(1, Relaxed) + 1;
        self.faults.number("reset-wipes-every=").is_some_and(|n| number.is_multiple_of(n))
    }

    /// Counts `jobs`, and says whether the GPU skips them.
    pub fn skips(&self, jobs: usize) -> bool {
        let before = self.jobs.fetch_add(jobs as u64, Relaxed);
        self.faults.has("executes-nothing")
            || self.faults.number("executes-nothing-after=").is_some_and(|most| before >= most)
    }
}

/// A pin that holds on to its pages after a hole is punched, as a GPU's does. An io_uring
/// registered buffer is the one such pin that Linux offers without a device.
pub struct SimPin {
    ring: Mutex<IoUring>,
    /// io_uring copies only to and from files.
    bounce: File,
    host: u64,
    len: usize,
    /// The thread of `keep_faulting_in`, which ends when the sender is dropped.
    refaulter: Option<(Sender<()>, JoinHandle<()>)>,
}

impl SimPin {
    /// # Safety
    /// The range is mapped.
    pub unsafe fn new(host: *mut u8, len: usize) -> io::Result<Self> {
        let ring = IoUring::new(1)?;
        let range = libc::iovec { iov_base: host.cast(), iov_len: len };
        // SAFETY: as the caller promises.
        unsafe { ring.submitter().register_buffers(&[range]) }?;
        let bounce = memory_file::create("bounce", 0)?;
        Ok(Self { ring: Mutex::new(ring), bounce, host: host as u64, len, refaulter: None })
    }

    /// Plays a driver that follows the page tables, as KFD does, and so refills punched holes.
    pub fn keep_faulting_in(&mut self) -> io::Result<()> {
        let (host, len) = (self.host, self.len);
        let (stop, stopped) = channel();
        let thread = crate::sys::spawn("sim-refault", move || {
            while stopped.recv_timeout(Duration::from_millis(5)) == Err(RecvTimeoutError::Timeout) {
                // SAFETY: the range is mapped until the pin is dropped, which waits for this
                // thread. The advice leaves the contents alone.
                let _ = unsafe { mm::madvise(host as *mut _, len, Advice::LinuxPopulateWrite) };
            }
        })?;
        self.refaulter = Some((stop, thread));
        Ok(())
    }

    /// # Safety
    /// `job` reads or writes between this pin and live simulated memory.
    pub unsafe fn run(&self, job: &Job) -> io::Result<()> {
        let mut ring = self.ring.lock();
        let (file, host, len) =
            (types::Fd(self.bounce.as_raw_fd()), job.host.address as *mut u8, job.len as u32);
        // SAFETY: as the caller promises.
        let disk = unsafe { std::slice::from_raw_parts_mut(job.disk.address as *mut u8, job.len) };
        let entry = if job.op == Op::Read {
            self.bounce.write_all_at(disk, 0)?;
            opcode::ReadFixed::new(file, host, len, 0).build()
        } else {
            opcode::WriteFixed::new(file, host, len, 0).build()
        };
        // SAFETY: the entry completes before this returns.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
        while ring.completion().is_empty() {
            let _ = ring.submit_and_wait(1);
        }
        if ring.completion().next().map(|done| done.result()) != Some(len as i32) {
            return Err(io::Error::other("a short copy through a pin"));
        }
        if job.op == Op::Write { self.bounce.read_exact_at(disk, 0) } else { Ok(()) }
    }
}

impl Drop for SimPin {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.refaulter.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Pin for SimPin {
    fn place(&self) -> Place {
        Place { handle: &raw const *self as u64, address: self.host }
    }
}
