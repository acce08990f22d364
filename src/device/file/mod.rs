//! A folder on a file system as a device, for hosts that have no RAM to park a disk in.
//!
//! Each allocation is a file with no name. Nothing maps those files, so an error of the storage
//! comes back from a system call, and never as a signal. All that is written to them is encrypted.

mod cipher;
mod storage;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, ensure};

use self::storage::{FileJob, Storage};
use super::job_thread::JobThread;
use super::{
    Api, Capabilities, Class, Device, DeviceQueue, Engine, Error, ExportedMemory, Info, Job,
    Memory, Result, Staging,
};

pub use cipher::inherit_key;

/// This also bounds the page cache that a device queue uses, since each batch drops its pages.
const STAGING: usize = 2 << 20;
/// One batch runs while the next waits. Further jobs gather, to share one wait for the storage.
const BATCHES: usize = 2;

/// This never fails. Files that hold data stay usable even if their folder has gone.
pub fn info(folder: &Path) -> Info {
    let total = rustix::fs::statvfs(folder).map_or(0, |it| it.f_blocks.saturating_mul(it.f_frsize));
    Info {
        api: Api::File,
        index: 0,
        name: folder.to_string_lossy().into(),
        pci: None,
        class: Class::Host,
        total,
        max_allocation: u64::MAX,
    }
}

pub fn check_folder(folder: &Path) -> anyhow::Result<()> {
    let failed = || format!("cannot use the folder of file:{}", folder.display());
    ensure!(folder.metadata().with_context(failed)?.is_dir(), "{}: it is not a folder", failed());
    Ok(())
}

pub fn open(info: &Info) -> Box<dyn Device> {
    Box::new(Folder { path: PathBuf::from(&info.name), halted: Arc::default() })
}

struct Folder {
    path: PathBuf,
    halted: Arc<AtomicBool>,
}

impl Device for Folder {
    /// No pins: a write can be stuck in the kernel for good, so none may use guest memory.
    fn capabilities(&self) -> Capabilities {
        let base = Capabilities::default();
        Capabilities { batch: 32, exports: true, scrubbed: true, is_storage: true, ..base }
    }

    fn describe(&self, _: Engine) -> String {
        "reads and writes of unnamed files, on a thread for each queue".into()
    }

    fn free_memory(&self) -> Option<u64> {
        let system = rustix::fs::statvfs(&self.path).ok()?;
        Some(system.f_bavail.saturating_mul(system.f_frsize))
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        lens.iter().map(|&len| Storage::create(&self.path, len)).collect()
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        Storage::import(exported, len)
    }

    /// Each queue gets a thread, so that slow storage holds up nothing else.
    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        let (halted, mut scratch) = (self.halted.clone(), Vec::new());
        Ok(Box::new(JobThread::spawn("file-io", STAGING, move |batch| {
            if halted.load(Relaxed) {
                return Err(Error::lost("the storage was given up"));
            }
            storage::run(batch, &mut scratch)
        })?))
    }

    /// A job that is stuck holds its own file and staging buffer, so it can harm nothing else.
    unsafe fn halt(&self) -> bool {
        self.halted.store(true, Relaxed);
        true
    }
}

impl DeviceQueue for JobThread<FileJob, usize> {
    fn staging(&self) -> Staging {
        self.staging
    }

    unsafe fn submit(&mut self, jobs: &[Job], _: Engine) -> Result<usize> {
        if self.pending == BATCHES {
            return Ok(0);
        }
        // SAFETY: the caller promises that each job lies in live memory of this device.
        self.send(jobs.iter().map(|job| (unsafe { Storage::at(job.disk) }, *job)).collect())
    }

    fn poll(&mut self) -> Result<usize> {
        self.finished().sum()
    }

    /// The remaining jobs own all that they touch, so there is nothing to wait for.
    fn settle(&mut self) {}
}
