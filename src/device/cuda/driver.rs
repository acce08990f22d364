//! Loads and calls the driver, and wraps its errors, kernels and streams.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::device::{Error, ErrorKind, Result};

/// The newest calls that we make. cudarc panics on a missing one, so they are probed first.
const NEWEST_SYMBOLS: [&str; 3] =
    ["cuMemCreate", "cuMemExportToShareableHandle", "cuMemImportFromShareableHandle"];

/// Calls the driver and names the call in its error.
macro_rules! cu {
    ($call:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::check(stringify!($call), sys::$call($($argument),*))
    };
}
pub(super) use cu;

#[inline]
pub fn check(call: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failed(call)(DriverError(result))) }
}

/// Names a failed call and the driver's error.
#[cold]
pub fn failed(call: &str) -> impl Fn(DriverError) -> Error {
    move |error| {
        let name = error.error_name().unwrap_or(c"an unknown error").to_string_lossy();
        Error::new(kind_of(error.0 as u32), format!("{call}: {name}"))
    }
}

fn kind_of(code: u32) -> ErrorKind {
    use CUresult::*;
    let among = |codes: &[CUresult]| codes.iter().any(|&known| known as u32 == code);
    // The codes from an illegal address to a failed launch leave the context unusable.
    let sticky = CUDA_ERROR_HARDWARE_STACK_ERROR as u32..=CUDA_ERROR_LAUNCH_FAILED as u32;
    let is_lost = sticky.contains(&code)
        || among(&[CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_LAUNCH_TIMEOUT, CUDA_ERROR_UNKNOWN])
        || among(&[CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_DEVICE_UNAVAILABLE]);
    if among(&[CUDA_ERROR_OUT_OF_MEMORY]) {
        ErrorKind::OutOfMemory
    } else if among(&[CUDA_ERROR_ECC_UNCORRECTABLE]) {
        ErrorKind::Ecc
    } else if among(&[CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_NO_BINARY_FOR_GPU]) {
        ErrorKind::Unsupported
    } else if is_lost {
        ErrorKind::Lost
    } else {
        ErrorKind::Other
    }
}

/// Whether the driver has this function. It panics if the driver is not installed.
pub fn has_symbol(name: &str) -> bool {
    // SAFETY: the symbol is looked up, not called.
    unsafe { sys::culib().get::<*const c_void>(name.as_bytes()) }.is_ok()
}

pub fn load() -> Result<()> {
    // SAFETY: loading the vendor's driver is the point.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::unsupported("libcuda.so.1 was not found"));
        }
        if let Some(name) = NEWEST_SYMBOLS.iter().find(|name| !has_symbol(name)) {
            return Err(Error::other(format!("the driver is too old: it lacks {name}")));
        }
        cu!(cuInit(0))
    }
}

pub fn device(index: usize) -> Result<sys::CUdevice> {
    result::device::get(index as i32).map_err(failed("cuDeviceGet"))
}

/// 0 where the driver does not know the attribute.
pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> u32 {
    // SAFETY: the driver refuses a device that it does not know.
    unsafe { result::device::get_attribute(device, attribute) }.unwrap_or(0) as u32
}

/// One of the driver's pointers, in a form that threads can share.
#[derive(Clone, Copy)]
pub struct Handle<P>(pub P);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A kernel, which stays loaded until its context is destroyed.
pub type Kernel = Handle<sys::CUfunction>;

/// Compiles `ptx`, which ends in NUL, into the current context.
pub fn load_kernel(ptx: &str, name: &CStr) -> Result<Kernel> {
    assert!(ptx.ends_with('\0'));
    let (mut module, mut function) = (null_mut(), null_mut());
    // SAFETY: both strings end in NUL, and the pointers are to live handles.
    unsafe {
        cu!(cuModuleLoadData(&mut module, ptx.as_ptr().cast()))?;
        cu!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
    }
    Ok(Handle(function))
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

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Stream {}

impl Stream {
    pub fn new() -> Result<Self> {
        result::stream::create(StreamKind::NonBlocking).map(Self).map_err(failed("cuStreamCreate"))
    }

    /// Queues `kernel`, in `blocks` of `threads`.
    ///
    /// # Safety
    /// The arguments have the kernel's types, and the memory that they lead to outlives its run.
    pub unsafe fn launch<const N: usize>(
        &self,
        Handle(kernel): Kernel,
        blocks: u32,
        threads: u32,
        arguments: [&dyn Any; N],
    ) -> Result<()> {
        // The driver takes a pointer to each argument, and only reads through it.
        let mut pointers = arguments.map(|it| std::ptr::from_ref(it).cast::<c_void>().cast_mut());
        let (list, extra) = (pointers.as_mut_ptr(), null_mut());
        // SAFETY: as the caller promises.
        unsafe { cu!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, self.0, list, extra)) }
    }

    /// Whether all its work is finished, or the error that has stopped it.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is alive.
        match unsafe { sys::cuStreamQuery(self.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuStreamQuery", result).map(|()| true),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_codes_fall_into_our_kinds() {
        use ErrorKind::*;
        let kinds = [2, 214, 700, 702, 719, 801, 1].map(kind_of);
        assert_eq!(kinds, [OutOfMemory, Ecc, Lost, Lost, Lost, Unsupported, Other]);
    }
}
