//! Loading the driver, calling it, and its errors.

use std::ffi::{CStr, c_void};
use std::ptr::null;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::device::{Error, ErrorKind, Result};

/// The youngest calls that we make. cudarc panics on a missing one, so they are probed first.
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
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(error(call, result)) }
}

#[cold]
fn error(call: &str, result: CUresult) -> Error {
    let mut name = null();
    // SAFETY: the driver stores a pointer to a static string, or null.
    let name = unsafe {
        sys::cuGetErrorName(result, &mut name);
        if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
    };
    Error::new(kind_of(result as u32), format!("{call}: {}", name.to_string_lossy()))
}

fn kind_of(code: u32) -> ErrorKind {
    use CUresult::*;
    let among = |codes: &[CUresult]| codes.iter().any(|&known| known as u32 == code);
    // The codes from an illegal address to a failed launch leave the context unusable.
    let sticky = CUDA_ERROR_HARDWARE_STACK_ERROR as u32..=CUDA_ERROR_LAUNCH_FAILED as u32;
    if among(&[CUDA_ERROR_OUT_OF_MEMORY]) {
        ErrorKind::OutOfMemory
    } else if among(&[CUDA_ERROR_ECC_UNCORRECTABLE]) {
        ErrorKind::Ecc
    } else if among(&[CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_NO_BINARY_FOR_GPU]) {
        ErrorKind::Unsupported
    } else if sticky.contains(&code)
        || among(&[
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_LAUNCH_TIMEOUT,
            CUDA_ERROR_CONTEXT_IS_DESTROYED,
            CUDA_ERROR_DEVICE_UNAVAILABLE,
            CUDA_ERROR_UNKNOWN,
        ])
    {
        ErrorKind::Lost
    } else {
        ErrorKind::Other
    }
}

/// The driver must be present.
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
            let detail = format!("the driver is too old: it lacks {name}");
            return Err(Error::new(ErrorKind::Other, detail));
        }
        cu!(cuInit(0))
    }
}

pub fn device(index: usize) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { cu!(cuDeviceGet(&mut device, index as i32)) }?;
    Ok(device)
}

/// 0 where the driver does not know the attribute.
pub fn attribute(device: sys::CUdevice, attribute: Attribute) -> u32 {
    let mut value = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
    value as u32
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
