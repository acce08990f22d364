//! The folder, and the contract as it fulfils it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, ensure};

use super::device_queue::FileDeviceQueue;
use super::storage::{FileMemory, Storage};
use crate::device::{
    Api, Class, CpuAccess, Device, DeviceQueue, Engine, Export, Info, Memory, Result, Traits,
};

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
    fn traits(&self) -> Traits {
        Traits {
            cpu: CpuAccess::Never,
            // A write can be stuck in the kernel for good, so none may ever name guest memory.
            pin_from: None,
            max_pins: 0,
            batch: 32,
            exports: true,
            scrubbed: true,
            bulk: false,
        }
    }

    fn describe(&self, _: Engine) -> String {
        "reads and writes of unnamed files, on a thread for each queue".into()
    }

    fn free_memory(&self) -> Option<u64> {
        let system = rustix::fs::statvfs(&self.path).ok()?;
        Some(system.f_bavail.saturating_mul(system.f_frsize))
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        let one = |&len| Ok(Box::new(FileMemory(Storage::create(&self.path, len)?)) as _);
        lens.iter().map(one).collect()
    }

    fn import(&self, export: Export, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(FileMemory(Storage::import(export, len)?)))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Ok(Box::new(FileDeviceQueue::new(&self.halted)?))
    }

    fn is_storage(&self) -> bool {
        true
    }

    /// A job that is stuck holds its own file and staging buffer, so it can harm nothing else.
    unsafe fn halt(&self) -> bool {
        self.halted.store(true, Relaxed);
        true
    }
}
