//! The library's public interface.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use crate::config::DiskConfig;
use crate::records::RecordStore;
use crate::server::{Resources, ServedDisk, Start};
use crate::sys::socket::{self, SocketFile};
use crate::text::size::Size;
use crate::transfer::Pool;

/// Why a disk could not be started. Its message says what failed and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// The settings of a [`Disk`]. Each has the meaning and default of the flag of the same name.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    socket_path: PathBuf,
    devices: Vec<String>,
    config: DiskConfig,
}

impl Builder {
    /// Sets the size in bytes.
    pub fn size(mut self, bytes: u64) -> Self {
        self.config.size = Some(Size(bytes).into());
        self
    }

    /// Adds a device to stripe over, such as `cuda:0`, `vulkan:1=6G` or `ram`.
    pub fn device(mut self, spec: &str) -> Self {
        self.devices.push(spec.into());
        self
    }

    /// Sets the serial number that the guest sees: up to 20 ASCII characters.
    pub fn serial(mut self, serial: &str) -> Self {
        self.config.serial = Some(serial.into());
        self
    }

    /// Allocates the memory and starts serving, on threads of the disk's own.
    ///
    /// The first front end to connect makes the library install a handler for `SIGBUS`, which
    /// covers guest memory and passes any other fault on.
    ///
    /// # Errors
    /// If a setting is invalid, a device is missing or too small, or the socket is in use.
    pub fn start(mut self) -> Result<Disk, Error> {
        static POOL: LazyLock<Arc<Pool>> = LazyLock::new(Arc::default);
        self.config.device =
            self.devices.iter().map(|it| it.parse()).collect::<Result<_, _>>().map_err(Error)?;
        self.config.socket_path = Some(self.socket_path.clone());
        let start = || {
            self.config.validate()?;
            let (listener, file) = socket::listen(&self.socket_path, None)?;
            let start = Start { socket: Some(listener.try_clone()?), ..Start::default() };
            let resources =
                Resources { pool: &POOL, driver: None, record_store: RecordStore::default() };
            let served = ServedDisk::create(&self.config, start, resources);
            anyhow::Ok(Disk { served: served.inspect_err(|_| file.remove())?, socket: file })
        };
        start().map_err(|error| Error(format!("{error:#}")))
    }
}

/// A disk that is being served. Dropping it hangs up, wipes the memory and removes the socket.
pub struct Disk {
    pub(crate) served: ServedDisk,
    socket: SocketFile,
}

impl Disk {
    /// Begins describing a disk that will listen at `socket_path`.
    pub fn builder(socket_path: impl Into<PathBuf>) -> Builder {
        let socket_path = socket_path.into();
        Builder { socket_path, devices: Vec::new(), config: DiskConfig::default() }
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.served.disk.store.size()
    }

    /// The devices that hold the disk, such as `cuda:0`.
    pub fn devices(&self) -> Vec<String> {
        self.served.disk.store.usage().iter().map(|usage| usage.device.to_string()).collect()
    }
}

impl fmt::Debug for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Disk")
            .field("size", &self.size())
            .field("devices", &self.devices())
            .finish()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.socket.remove();
        self.served.release(None);
    }
}
