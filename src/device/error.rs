//! Driver errors, reduced to the few kinds that call for different handling.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    OutOfMemory,
    /// The context is dead. A new process may find the device and its memory in order.
    Lost,
    /// The memory's contents are damaged.
    Ecc,
    Unsupported,
    Other,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The call that failed and the driver's own name for the error.
    detail: String,
}

impl Error {
    pub fn new(kind: ErrorKind, detail: impl Into<String>) -> Self {
        Self { kind, detail: detail.into() }
    }

    pub fn unsupported(detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, detail)
    }

    pub fn detail(&self) -> &str {
        &self.detail
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ErrorKind::OutOfMemory => "out of memory",
            ErrorKind::Lost => "device lost",
            ErrorKind::Ecc => "uncorrectable ECC error",
            ErrorKind::Unsupported => "unsupported",
            ErrorKind::Other => "device error",
        };
        write!(f, "{kind} ({})", self.detail)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let kind = match error.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC) => ErrorKind::OutOfMemory,
            _ => ErrorKind::Other,
        };
        Self::new(kind, error.to_string())
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        std::io::Error::from(error).into()
    }
}
