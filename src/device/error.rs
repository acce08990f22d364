//! Driver errors, reduced to the few kinds that call for different handling.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum ErrorKind {
    #[error("out of memory")]
    OutOfMemory,
    /// The context is dead. A new process may find the device and its memory in order.
    #[error("device lost")]
    Lost,
    /// The memory's contents are damaged.
    #[error("uncorrectable ECC error")]
    Ecc,
    #[error("unsupported")]
    Unsupported,
    #[error("device error")]
    Other,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{kind} ({detail})")]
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

    pub fn lost(detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::Lost, detail)
    }

    pub fn other(detail: impl Into<String>) -> Self {
        Self::new(ErrorKind::Other, detail)
    }

    pub fn detail(&self) -> &str {
        &self.detail
    }
}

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
