//! One GPU's context, and the host memory through which it controls its kernels.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use cudarc::driver::sys;
use cudarc::driver::sys::CUdevice_attribute::*;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::core_sharing::CoreSharing;
use super::driver::{Handle, Kernel, attribute, cu, device, load_kernel, register};
use crate::device::{Error, Result};
use crate::sys::mapping::Mapping;

const MOVER: &str = concat!(include_str!("mover.ptx"), "\0");
/// The same kernel for Volta and later, where it needs one fence less.
const MOVER_SM_70: &str = concat!(include_str!("mover.sm_70.ptx"), "\0");

pub const RING: u32 = 512;
pub const LATCH_CLOSED: u32 = 0;
pub const LATCH_OPEN: u32 = 1;

/// The memory that the host and one copying kernel share. `mover.cu` defines the layout.
#[repr(C, align(4096))]
pub struct JobRing {
    pub entries: [[AtomicU64; 2]; RING as usize],
    /// The pages copied so far, by all launches.
    pub done: AtomicU32,
    /// The number of the last launch that has ended, times two, plus one if it was preempted.
    pub exited: AtomicU32,
}

/// The context's own pinned host memory. The ring's alignment gives each field its own pages.
#[repr(C)]
pub struct Control {
    /// The number of threads that want every kernel to exit.
    pub pause_count: AtomicU32,
    /// The ring and the latch of the kernel that `Prelaunch` launches ahead of time.
    pub prelaunch_ring: JobRing,
    pub latch: AtomicU32,
}

/// Destroyed when the last user drops it, or earlier by `halt`.
pub struct Context {
    pub device: sys::CUdevice,
    raw: Handle<sys::CUcontext>,
    /// Locked for reading during each driver call, except for the calls of device queues.
    destroyed: RwLock<bool>,
    pub exports: bool,
    pub multiprocessors: u32,
    /// Whether the GPU can interrupt a running kernel to let another program in.
    pub preempts: bool,
    /// A kernel argument: 0 if one warp's fence covers the stores of warps that it has waited for.
    pub each_warp_fences: u32,
    /// The kernel that copies, or why it did not load.
    pub mover: Result<Kernel>,
    pub cores: CoreSharing,
    /// A device queue holds one of these while it gives the driver a batch of copies. More threads
    /// would gain nothing, and would wait so long for the driver's lock that their streams ran dry.
    pub batch_turns: [Arc<Mutex<()>>; 2],
    /// The memory of [`Self::control`], and the GPU's address for it.
    host: Mapping,
    pub control_address: sys::CUdeviceptr,
}

impl Context {
    pub fn new(index: usize) -> Result<Self> {
        let device = device(index)?;
        let has = |feature| attribute(device, feature) != 0;
        let multiprocessors = attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).max(1);
        let generation = attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        let acts_old = crate::sys::test_switch::on("maxwell");
        let has_sm_70 = generation >= 7 && !acts_old;
        let host = Mapping::anonymous(size_of::<Control>())?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle. The context is our own, not the primary one,
        // so that destroying it harms nothing else in the process.
        unsafe { cu!(cuCtxCreate_v2(&mut raw, sys::CUctx_flags::CU_CTX_MAP_HOST as u32, device)) }?;
        let mut context = Self {
            device,
            raw: Handle(raw),
            destroyed: RwLock::new(false),
            exports: has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
                && has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
            multiprocessors,
            preempts: has(CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED) && !acts_old,
            each_warp_fences: u32::from(!has_sm_70),
            mover: load_kernel(if has_sm_70 { MOVER_SM_70 } else { MOVER }, c"mover"),
            cores: CoreSharing::new(multiprocessors as usize),
            batch_turns: Default::default(),
            host,
            control_address: 0,
        };
        context.control().latch.store(LATCH_OPEN, SeqCst);
        // SAFETY: the memory is new, and is unmapped only after the context is destroyed.
        context.control_address = unsafe { register(context.host.as_ptr(), context.host.len()) }?;
        Ok(context)
    }

    #[inline]
    pub fn control(&self) -> &Control {
        // SAFETY: the mapping fits the type, which is all atomics, and lives as long as `self`.
        unsafe { &*self.host.as_ptr().cast() }
    }

    #[inline]
    pub fn latch_is_closed(&self) -> bool {
        self.control().latch.load(Relaxed) == LATCH_CLOSED
    }

    /// Lets a kernel that was launched ahead of time run, since other work may be stuck behind it.
    #[inline]
    pub fn open_latch(&self) {
        if self.latch_is_closed() {
            self.control().latch.store(LATCH_OPEN, SeqCst);
        }
    }

    /// Makes the context current without a lock, for device queues. `Device::halt`'s caller
    /// promises that none of them runs during or after `destroy`.
    #[inline]
    pub fn bind(&self) -> Result<()> {
        self.open_latch();
        // SAFETY: the context is alive.
        unsafe { cu!(cuCtxSetCurrent(self.raw.0)) }
    }

    /// Makes the context current, and keeps it alive while the guard is held.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let destroyed = self.destroyed.read_recursive();
        if *destroyed {
            return Err(Error::lost("the context was destroyed"));
        }
        self.bind()?;
        Ok(destroyed)
    }

    /// Like `enter`, if no other thread has entered. None can while the guard is held.
    pub fn enter_alone(&self) -> Option<RwLockWriteGuard<'_, bool>> {
        self.destroyed.try_write().filter(|destroyed| !**destroyed && self.bind().is_ok())
    }

    pub fn paused(&self) -> bool {
        self.control().pause_count.load(Relaxed) != 0
    }

    /// Tells the kernels to exit, around a call that would otherwise wait for them.
    pub fn without_kernels<T>(&self, call: impl FnOnce() -> T) -> T {
        self.control().pause_count.fetch_add(1, SeqCst);
        let result = call();
        self.control().pause_count.fetch_sub(1, SeqCst);
        result
    }

    /// Destroys the context. False if that fails, or was tried before.
    pub fn destroy(&self) -> bool {
        let mut destroyed = self.destroyed.write();
        self.open_latch();
        !std::mem::replace(&mut *destroyed, true)
            // SAFETY: this runs once, and the lock keeps other calls out.
            && self.without_kernels(|| unsafe { cu!(cuCtxDestroy_v2(self.raw.0)) }).is_ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.destroy();
    }
}
