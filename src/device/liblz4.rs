//! The system's LZ4 library, as the reference of tests and of `bench`. No disk depends on it.

use std::ffi::c_int;

use anyhow::{Context, Result};
use libloading::Library;

/// Both calls take the input, the output, and their lengths.
type Call = unsafe extern "C" fn(*const u8, *mut u8, c_int, c_int) -> c_int;

pub struct Liblz4 {
    compress: Call,
    decompress: Call,
    _library: Library,
}

impl Liblz4 {
    pub fn load() -> Result<Self> {
        // SAFETY: loading the library has no side effects, and both functions have this signature.
        unsafe {
            let library = Library::new("liblz4.so.1").context("cannot load liblz4; install it")?;
            Ok(Self {
                compress: *library.get(b"LZ4_compress_default")?,
                decompress: *library.get(b"LZ4_decompress_safe")?,
                _library: library,
            })
        }
    }

    /// The length of the LZ4 block, or `None` if it does not fit.
    pub fn compress(&self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        self.call(self.compress, input, output)
    }

    /// The length of what the LZ4 block holds, or `None` if it is invalid or that does not fit.
    pub fn decompress(&self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        self.call(self.decompress, input, output)
    }

    fn call(&self, call: Call, input: &[u8], output: &mut [u8]) -> Option<usize> {
        let input_len = input.len().try_into().ok()?;
        let output_len = output.len().try_into().ok()?;
        // SAFETY: the library is loaded, and stays within both lengths.
        let len = unsafe { call(input.as_ptr(), output.as_mut_ptr(), input_len, output_len) };
        (len > 0).then_some(len as usize)
    }
}
