//! One disk in a serving process, from its settings to its end.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;

use super::contents::new_volume;
use crate::blk::{self, Limiter, Limits};
use crate::config::{DiskConfig, PinMode};
use crate::ledger::{Ledger, Records};
use crate::size::Size;
use crate::transfer::{Pinning, Pool};
use crate::vhost::{Backend, Guests, Listening, Socket};
use crate::volume::Volume;

/// Written last and deleted first. A disk without it was being made or removed.
const CONFIG: &str = "config";
pub const SOCKET: &str = "socket";
/// Front ends retry a lost connection at least this often.
const RECONNECT: Duration = Duration::from_secs(3);

pub struct Served {
    pub backend: Arc<Backend>,
    pub config: DiskConfig,
    pub ledger: Ledger,
    /// Its socket was passed in connected, so no front end can come after this one.
    pub connected: bool,
    listening: Mutex<Option<Listening>>,
}

impl Served {
    pub fn create(
        config: DiskConfig,
        socket: OwnedFd,
        pool: &Arc<Pool>,
        ledger: Ledger,
    ) -> Result<Self> {
        let (socket, guests) =
            (Socket::new(socket)?, Guests::new(&mut Records::default(), ledger.clone())?);
        let volume = new_volume(&config, pool, ledger.clone())?;
        let served = Self::new(config, volume, guests, &socket, ledger);
        // Were the parent to keep a connected socket, the front end would never see it close.
        let recorded =
            if served.connected { served.ledger.delete(SOCKET) } else { served.record() };
        recorded.and_then(|()| served.listen(socket)).inspect_err(|_| served.release())?;
        Ok(served)
    }

    /// `None` if the records are of a disk that was being made or removed. That is wiped.
    pub fn restore(mut records: Records, pool: &Arc<Pool>, ledger: Ledger) -> Result<Option<Self>> {
        let volume = Volume::restore(&mut records, pool, ledger.clone());
        let Some(config) = records.take_value(CONFIG)? else {
            volume.iter().for_each(Volume::release);
            return Ok(None);
        };
        let socket =
            records.take::<()>(SOCKET)?.and_then(|((), fd)| fd).context("its socket is missing")?;
        let (socket, guests) = (Socket::new(socket)?, Guests::new(&mut records, ledger.clone())?);
        let served = Self::new(config, volume?, guests, &socket, ledger);
        served.listen(socket)?;
        Ok(Some(served))
    }

    fn new(
        config: DiskConfig,
        volume: Volume,
        guests: Guests,
        socket: &Socket,
        ledger: Ledger,
    ) -> Self {
        let disk = blk::Disk {
            volume,
            serial: config.serial(),
            block_size: config.block_size.0 as u32,
            read_only: config.read_only,
            limiter: Limiter::default(),
            queues: (0..config.num_queues).map(|_| Default::default()).collect(),
        };
        disk.limiter.set(config.limits());
        let backend = Arc::new(Backend {
            name: config.name(),
            disk,
            engine: config.engine,
            pinning: Pinning::new(if config.pin == PinMode::Never {
                0
            } else {
                config.pin_limit.0
            }),
            cpus: config.cpus.clone(),
            poll: config.poll,
            wipe_on_disconnect: config.wipe_on_disconnect,
            returning_until: Instant::now() + if guests.any() { RECONNECT } else { Duration::ZERO },
            guests,
            client: Mutex::default(),
            occupied: Mutex::default(),
        });
        Self {
            backend,
            config,
            ledger,
            connected: matches!(socket, Socket::Connected(_)),
            listening: Mutex::default(),
        }
    }

    fn listen(&self, socket: Socket) -> Result<()> {
        *self.listening.lock() = Some(Listening::start(&self.backend, socket)?);
        Ok(())
    }

    fn record(&self) -> Result<()> {
        let Limits { iops, bandwidth } = self.backend.disk.limiter.get();
        self.ledger.put(
            CONFIG,
            &DiskConfig { max_iops: iops, max_bandwidth: Size(bandwidth), ..self.config.clone() },
            None,
        )
    }

    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        self.backend.disk.limiter.set(limits);
        if self.connected { Ok(()) } else { self.record() }
    }

    pub fn has_ended(&self) -> bool {
        self.listening.lock().as_ref().is_some_and(Listening::has_ended)
    }

    /// Finishes the requests in flight and stops serving. Returns the socket, if it listens.
    pub fn hang_up(&self) -> Option<Socket> {
        let listening = self.listening.lock().take();
        listening?.stop()
    }

    /// Hangs up and saves, if the disk is to be saved. If that fails, `keep` has it serve on.
    pub fn close(&self, keep: bool) -> Result<()> {
        let socket = self.hang_up();
        let Some(path) = &self.config.save_on_exit else { return Ok(()) };
        let saved = self.backend.disk.volume.save(path, &|_, _| true);
        if let Some(socket) = socket.filter(|_| keep && saved.is_err()) {
            self.listen(socket)?;
        }
        saved.inspect(|()| log::info!("{}: saved to {}", self.backend.name, path.display()))
    }

    /// Hangs up, wipes and frees the disk.
    pub fn release(&self) {
        self.hang_up();
        // From here on no process may serve it, or save it over a good image.
        let _ = self.ledger.delete(CONFIG);
        self.backend.disk.volume.release();
    }
}
