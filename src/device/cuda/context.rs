//! One GPU's context, and its streams.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::channel::PAGE;
use super::driver::{attribute, check, cu, device, has_symbol};
use super::sharing::Sharing;
use super::standby::{self, Standby};
use crate::device::{Error, ErrorKind, Result};
use crate::sys::mapping::Mapping;

const MOVER: &str = concat!(include_str!("mover.ptx"), "\0");
/// The same kernel for Volta and later, where it needs one fence less.
const MOVER_SM_70: &str = concat!(include_str!("mover.sm_70.ptx"), "\0");

pub struct Context {
    pub device: sys::CUdevice,
    raw: sys::CUcontext,
    /// Held for reading across every call that is not a device queue's.
    destroyed: RwLock<bool>,
    pub exports: bool,
    /// The GPU can interrupt a running kernel to let another program in.
    pub preempts: bool,
    /// One warp's fence covers the stores of other warps that it has waited for.
    pub has_cumulative_fences: bool,
    pub mover: Result<sys::CUfunction>,
    pub sharing: Sharing,
    /// `None` without the kernel, or with an old driver.
    pub standby: Option<Standby>,
    /// A page with the number of threads that want every kernel gone, then the standby's memory.
    host: Mapping,
    pub pause_address: sys::CUdeviceptr,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(index: usize) -> Result<Self> {
        let device = device(index)?;
        let has = |feature| attribute(device, feature) != 0;
        let multiprocessors =
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        let generation = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        let acts_old = crate::sys::test_switch::on("maxwell");
        let has_sm_70 = generation >= 7 && !acts_old;
        let host = Mapping::anonymous(PAGE + size_of::<standby::Memory>())?;
        let mut raw = null_mut();
        // SAFETY: the pointer is to a live handle. The context is our own, not the primary one,
        // so that destroying it harms nothing else in the process.
        unsafe { cu!(cuCtxCreate_v2(&mut raw, sys::CUctx_flags::CU_CTX_MAP_HOST as u32, device)) }?;
        let mut context = Self {
            device,
            raw,
            destroyed: RwLock::new(false),
            exports: has(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED)
                && has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED),
            preempts: has(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED) && !acts_old,
            has_cumulative_fences: has_sm_70,
            mover: load_kernel(if has_sm_70 { MOVER_SM_70 } else { MOVER }, c"mover"),
            sharing: Sharing::new(multiprocessors as usize),
            standby: None,
            host,
            pause_address: 0,
        };
        // SAFETY: the memory is new, and is unmapped only after the context is destroyed.
        unsafe {
            context.pause_address = register(context.host.as_ptr(), context.host.len())?;
            if context.mover.is_ok() && has_symbol(standby::WAIT_SYMBOL) {
                let (memory, address) =
                    (context.host.as_ptr().add(PAGE), context.pause_address + PAGE as u64);
                context.standby = Some(Standby::new(memory.cast(), address)?);
            }
        }
        Ok(context)
    }

    /// Lets a waiting launch go, since other work may be stuck behind it.
    #[inline]
    pub fn dismiss_standby(&self) {
        if let Some(standby) = &self.standby {
            standby.open_gate();
        }
    }

    /// Makes the context current for a device queue, which the contract keeps clear of `destroy`.
    #[inline]
    pub fn bind(&self) -> Result<()> {
        self.dismiss_standby();
        // SAFETY: the context is alive.
        unsafe { cu!(cuCtxSetCurrent(self.raw)) }
    }

    /// Makes the context current, and keeps it alive while the guard is held.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let destroyed = self.destroyed.read_recursive();
        if *destroyed {
            return Err(Error::new(ErrorKind::Lost, "the context was destroyed"));
        }
        self.bind()?;
        Ok(destroyed)
    }

    /// Like `enter`, if no other thread has entered. None can while the guard is held.
    pub fn enter_alone(&self) -> Option<RwLockWriteGuard<'_, bool>> {
        self.destroyed.try_write().filter(|destroyed| !**destroyed && self.bind().is_ok())
    }

    fn pause_count(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned and lives as long as `self`, and the GPU only reads it.
        unsafe { AtomicU32::from_ptr(self.host.as_ptr().cast()) }
    }

    pub fn paused(&self) -> bool {
        self.pause_count().load(Relaxed) != 0
    }

    /// Sends the kernels away for a call that would otherwise wait for them to leave.
    pub fn without_kernels<T>(&self, call: impl FnOnce() -> T) -> T {
        self.pause_count().fetch_add(1, SeqCst);
        let result = call();
        self.pause_count().fetch_sub(1, SeqCst);
        result
    }

    /// Whether this call destroyed the context.
    pub fn destroy(&self) -> bool {
        let mut destroyed = self.destroyed.write();
        self.dismiss_standby();
        !std::mem::replace(&mut *destroyed, true)
            // SAFETY: this runs once, and the lock keeps other calls out.
            && self.without_kernels(|| unsafe { cu!(cuCtxDestroy_v2(self.raw)) }).is_ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.destroy();
    }
}

/// Compiles `ptx`, which ends in NUL, into the current context.
pub fn load_kernel(ptx: &str, name: &CStr) -> Result<sys::CUfunction> {
    assert!(ptx.ends_with('\0'));
    let (mut module, mut function) = (null_mut(), null_mut());
    // SAFETY: both strings end in NUL, and the pointers are to live handles.
    unsafe {
        cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
        cu!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
    }
    Ok(function)
}

/// Pins host memory in the current context, and returns the GPU's address for it.
///
/// # Safety
/// The range stays mapped until it is unregistered or the context is destroyed.
pub unsafe fn register(host: *mut u8, len: usize) -> Result<sys::CUdeviceptr> {
    let mut address = 0;
    // SAFETY: as the caller promises.
    unsafe {
        cu!(cuMemHostRegister_v2(host.cast(), len, sys::CU_MEMHOSTREGISTER_DEVICEMAP))?;
        cu!(cuMemHostGetDevicePointer_v2(&mut address, host.cast(), 0)).inspect_err(|_| {
            sys::cuMemHostUnregister(host.cast());
        })?;
    }
    Ok(address)
}

/// A stream of the current context. Its owner makes that context current before dropping it.
pub struct Stream(pub sys::CUstream);

impl Stream {
    pub fn new() -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a live handle.
        unsafe { cu!(cuStreamCreate(&mut raw, flags)) }?;
        Ok(Self(raw))
    }

    /// Queues `kernel`, in `blocks` of `threads`.
    ///
    /// # Safety
    /// Each of `arguments` is an [`argument`] that matches the kernel's, and the memory that they
    /// lead to stays alive while the kernel uses it.
    pub unsafe fn launch<const N: usize>(
        &self,
        kernel: sys::CUfunction,
        blocks: u32,
        threads: u32,
        mut arguments: [*mut c_void; N],
    ) -> Result<()> {
        let arguments = arguments.as_mut_ptr();
        // SAFETY: as the caller promises.
        unsafe {
            cu!(cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                self.0,
                arguments,
                null_mut()
            ))
        }
    }

    /// Whether all its work is finished, or the error that has stopped it.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        }
    }

    /// Reports an error that has stopped the stream's work.
    pub fn check(&self) -> Result<()> {
        self.is_idle().map(drop)
    }

    /// Returns when the stream's work has finished or the context has died, which also ends it.
    pub fn settle(&self) {
        // SAFETY: the stream is alive.
        unsafe { sys::cuStreamSynchronize(self.0) };
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.settle();
        // SAFETY: the stream is alive, and not used again.
        unsafe { sys::cuStreamDestroy_v2(self.0) };
    }
}

/// The driver takes a pointer to each of a kernel's arguments, and only reads through it.
pub fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}
