//! OpenCL's error codes, reduced to our kinds.

use opencl3::error_codes::{self as codes, ClError};

use crate::device::{Error, ErrorKind};

/// Names a failed call and the driver's error.
pub fn failed<E: Into<ClError>>(call: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let code = error.into().0;
        let kind = match code {
            codes::CL_MEM_OBJECT_ALLOCATION_FAILURE
            | codes::CL_OUT_OF_RESOURCES
            | codes::CL_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
            // OpenCL has no code for a dead device. These are what drivers give instead.
            codes::CL_DEVICE_NOT_AVAILABLE | codes::CL_INVALID_COMMAND_QUEUE => ErrorKind::Lost,
            codes::DLOPEN_FUNCTION_NOT_AVAILABLE => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("{call}: {} ({code})", codes::error_text(code)))
    }
}
