//! The thread that notices a device that has stopped, and makes sure that it copies nothing late.

use std::sync::{Arc, Weak};

use super::health::{Fault, State, tick, ticks_to_hang};
use super::open_device::OpenDevice;
use crate::device::{Error, ErrorKind};

/// How long destroying a context may take.
const TICKS_TO_HALT: u32 = 20;

/// Watches `device` until it is closed or has hung.
pub fn start(device: &Arc<OpenDevice>) -> std::io::Result<()> {
    let device = Arc::downgrade(device);
    crate::sys::spawn("watchdog", move || watch(&device))?;
    Ok(())
}

fn watch(device: &Weak<OpenDevice>) {
    let tick = tick();
    loop {
        std::thread::sleep(tick);
        let Some(device) = device.upgrade() else { return };
        device.driver.tick();
        if device.monitors.tick() >= ticks_to_hang(&*device.driver) {
            return halt(&device);
        }
    }
}

/// A hung job could still land in guest memory after its request has failed. So the requests wait
/// until the context is destroyed or, if it cannot be, until the process has ended and the next one
/// has waited for the jobs that outlive it.
fn halt(device: &Arc<OpenDevice>) {
    let waited = tick() * ticks_to_hang(&*device.driver);
    let error = Error::new(ErrorKind::Lost, format!("no copy finished in {waited:?}"));
    device.health.fail(&error, Fault::Hung);
    device.health.advance_to(State::Halting);
    // This gets a thread of its own, since a driver in this state may never return.
    let doomed = device.clone();
    if let Ok(halting) = crate::sys::spawn("halt", move || destroy_context(&doomed)) {
        for _ in 0..TICKS_TO_HALT {
            if halting.is_finished() {
                break;
            }
            std::thread::sleep(tick());
        }
    }
    if device.health.state() != State::Halted {
        device.health.report(&error, Fault::Unstoppable);
    }
}

fn destroy_context(device: &OpenDevice) {
    // A call to storage may never return, and must not cost the other disks their process.
    while !device.driver.is_storage() && device.is_in_call() {
        std::thread::sleep(tick() / 8);
    }
    // SAFETY: no call is in progress where that matters, `DeviceQueueMonitor::call` starts none in this
    // state, and device queues are leaked from now on.
    if unsafe { device.driver.halt() } {
        device.health.advance_to(State::Halted);
    }
}
