//! Whether a device may still be used, and how long it may take.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::device::{Device, Error, ErrorKind};

/// A device that makes no progress for this many ticks has hung. Time is counted in ticks rather
/// than read from a clock, so that a process that was stopped or suspended blames no device.
const TICKS_TO_HANG: u32 = 40;
/// Storage gets longer. Linux itself waits 30 s for a disk, and then tries again.
const TICKS_FOR_STORAGE_TO_HANG: u32 = 6 * TICKS_TO_HANG;

pub fn ticks_to_hang(driver: &dyn Device) -> u32 {
    if driver.is_storage() { TICKS_FOR_STORAGE_TO_HANG } else { TICKS_TO_HANG }
}

pub fn tick() -> Duration {
    if crate::sys::test_switch::on("long-timeouts") {
        return Duration::from_secs(3);
    }
    Duration::from_millis(if crate::sys::test_switch::on("short-timeouts") { 40 } else { 250 })
}

/// How long a device may make no progress.
pub fn patience() -> Duration {
    tick() * TICKS_TO_HANG
}

/// What the owner of the devices is told, before any request fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The driver reported an error.
    Reported,
    Hung,
    /// It hangs and its context cannot be destroyed, so the process has to end.
    Unstoppable,
}

/// A device only ever moves down this list.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum State {
    Good,
    /// It gets no new jobs. Those that are running may still finish.
    Failed,
    /// Its context is being destroyed, and nothing may call the driver.
    Halting,
    /// No job can touch memory any more.
    Halted,
}

type FaultHandler = Box<dyn Fn(&Error, Fault) + Send + Sync>;

/// One device's state, its first error, and whom to tell of it.
pub struct Health {
    state: AtomicU8,
    failure: OnceLock<Error>,
    on_fault: FaultHandler,
}

impl Health {
    pub fn new(on_fault: impl Fn(&Error, Fault) + Send + Sync + 'static) -> Self {
        Self {
            state: AtomicU8::new(State::Good as u8),
            failure: OnceLock::new(),
            on_fault: Box::new(on_fault),
        }
    }

    #[inline]
    pub fn state(&self) -> State {
        match self.state.load(SeqCst) {
            0 => State::Good,
            1 => State::Failed,
            2 => State::Halting,
            _ => State::Halted,
        }
    }

    /// Moves on to `state`, unless the device is already beyond it.
    pub fn advance_to(&self, state: State) {
        self.state.fetch_max(state as u8, SeqCst);
    }

    /// The error that took the device out of use.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// The error to give for work that the device has refused or dropped.
    pub fn last_error(&self) -> Error {
        match self.failure() {
            Some(error) => error.clone(),
            None => Error::new(ErrorKind::Lost, "the device is out of use"),
        }
    }

    /// Takes the device out of use. The handler hears of the first error only. Every caller waits
    /// for it, because it may end the process so that a new one retries the requests, and then
    /// none of them must have failed.
    pub fn fail(&self, error: &Error, fault: Fault) {
        self.failure.get_or_init(|| {
            self.report(error, fault);
            error.clone()
        });
        self.advance_to(State::Failed);
    }

    /// Tells the handler, whether or not it has heard of this device before.
    pub fn report(&self, error: &Error, fault: Fault) {
        (self.on_fault)(error, fault);
    }
}
