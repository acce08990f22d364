//! One connection's pins, and the rules by which they come and go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::allowance::Pinning;
use super::pacing::Pacing;
use super::refusals::Refusals;
use crate::transfer::grace::Grace;
use crate::transfer::open_device::OpenDevice;
use crate::transfer::pin::{GuestPin, WINDOW, Window};
use crate::transfer::region::Region;

/// A pin that no transfer has used for this many sweeps is let go.
const IDLE_SWEEPS: u32 = 8;

/// One window of one region.
pub struct WindowRef {
    pub region: Arc<Region>,
    pub index: usize,
}

impl WindowRef {
    fn get(&self) -> &Window {
        self.region.windows.get(self.index)
    }

    /// Lets it ask for a pin again, once it has grown hot again.
    pub fn cool(&self) {
        self.get().heat.store(0, Relaxed);
    }

    fn is_gone(&self) -> bool {
        self.region.removed.load(Relaxed)
    }
}

struct Held {
    pin: Arc<GuestPin>,
    window: WindowRef,
    idle_sweeps: u32,
}

/// When a window that has asked for a pin may ask again. Until then it stays hot, and so silent.
enum AskAgain {
    Now,
    AfterTheSweep,
    OnceThereIsRoom,
}

pub struct Holdings {
    pinning: Arc<Pinning>,
    grace: Arc<Grace>,
    held: Vec<Held>,
    refusals: Refusals,
    pacing: Pacing,
    waiting_for_sweep: Vec<WindowRef>,
    waiting_for_room: Vec<WindowRef>,
    pub keeps_idle_pins: bool,
}

impl Holdings {
    pub fn new(pinning: &Arc<Pinning>, grace: &Arc<Grace>) -> Self {
        Self {
            pinning: pinning.clone(),
            grace: grace.clone(),
            held: Vec::new(),
            refusals: Refusals::default(),
            pacing: Pacing::new(),
            waiting_for_sweep: Vec::new(),
            waiting_for_room: Vec::new(),
            keeps_idle_pins: false,
        }
    }

    /// Answers a window that has grown hot.
    pub fn consider(&mut self, window: WindowRef, device: &Arc<OpenDevice>) {
        match self.try_pin(&window, device) {
            AskAgain::Now => window.cool(),
            AskAgain::AfterTheSweep => self.waiting_for_sweep.push(window),
            AskAgain::OnceThereIsRoom => self.waiting_for_room.push(window),
        }
    }

    fn try_pin(&mut self, window: &WindowRef, device: &Arc<OpenDevice>) -> AskAgain {
        let region = &window.region;
        let old_len = window.get().pinned_len(device);
        if old_len == WINDOW || window.is_gone() || !self.refusals.may_ask(device, region) {
            return AskAgain::AfterTheSweep;
        }
        // At the limit thousands of windows ask, so they are turned away before any system call.
        if old_len == 0 && self.lacks_room(1, device) {
            return AskAgain::OnceThereIsRoom;
        }
        let range = match region.pinnable(window.index) {
            Ok(range) => range,
            Err(error) => {
                self.refusals.failed(device, region, &error);
                self.pinning.note_refusal(error.detail().into());
                return AskAgain::AfterTheSweep;
            }
        };
        // A stale pin stays until the sweep, which bounds how often a guest can make us unpin.
        if range.len() <= old_len {
            return AskAgain::AfterTheSweep;
        }
        if old_len > 0 {
            self.unpin(|held| {
                std::ptr::eq(held.window.get(), window.get())
                    && Arc::ptr_eq(&held.pin.device, device)
            });
        }
        if self.lacks_room(range.len(), device) {
            return AskAgain::OnceThereIsRoom;
        }
        match region.pin(range, device) {
            // A punch during the pinning may have been refilled by it, which would later look like
            // the driver's fault. The check also lets queues go by the stamp from the start.
            Ok((pin, _)) if !pin.canary.is_whole(region.stamp()) => {
                device.under_watchdog(|| drop(pin));
                AskAgain::AfterTheSweep
            }
            Ok((pin, driver_time)) => {
                self.refusals.succeeded(device);
                self.hold(pin, window);
                self.pacing.rest_after_pin(device, driver_time);
                // A window that is filling up would otherwise be pinned anew for every few pages.
                if old_len == 0 { AskAgain::Now } else { AskAgain::AfterTheSweep }
            }
            Err(error) => {
                self.refusals.failed(device, region, &error);
                self.pinning.note_refusal(format!("{}: {error}", device.spec));
                AskAgain::AfterTheSweep
            }
        }
    }

    fn lacks_room(&self, len: usize, device: &OpenDevice) -> bool {
        let Some(why) = self.pinning.shortage(len, device.traits.max_pins) else { return false };
        self.pinning.note_refusal(why);
        true
    }

    fn hold(&mut self, pin: GuestPin, window: &WindowRef) {
        let pin = Arc::new(pin);
        self.grace.reclaim([window.get().publish(&pin.device, Some(pin.clone()))]);
        self.pinning.add_pin(pin.range.len());
        let window = WindowRef { region: window.region.clone(), index: window.index };
        self.held.push(Held { pin, window, idle_sweeps: 0 });
    }

    /// Lets go of pins that are punched, idle or of no more use, and lets waiting windows ask again.
    pub fn sweep(&mut self) {
        let mut unwanted = Vec::with_capacity(self.held.len());
        for held in &mut self.held {
            let pin = &held.pin;
            held.window.region.windows.set_restless(false);
            let is_wanted = pin.used.swap(false, Relaxed) || self.keeps_idle_pins;
            held.idle_sweeps = if is_wanted { 0 } else { held.idle_sweeps + 1 };
            let punched = !pin.canary.is_whole(held.window.region.stamp());
            if punched && pin.was_refilled() {
                self.refusals.ban(&pin.device);
                self.pinning.note_refusal(format!(
                    "{}: its driver faults back in the pages that the guest's balloon frees",
                    pin.device.spec
                ));
            }
            unwanted.push(punched || held.idle_sweeps >= IDLE_SWEEPS || !pin.device.holds_data());
        }
        for (unwanted, held) in unwanted.iter_mut().zip(&self.held) {
            *unwanted |= self.refusals.is_banned(&held.pin.device);
        }
        let mut unwanted = unwanted.into_iter();
        self.unpin(|_| unwanted.next().unwrap_or(false));
        self.forget_removed_regions();

        for window in self.waiting_for_sweep.drain(..) {
            window.cool();
        }
        // Other disks share the limit on the number of pins, so room can come without our doing.
        let room = self.pinning.limit.saturating_sub(self.pinning.pinned());
        let count = self.waiting_for_room.len().min(2 * room.div_ceil(WINDOW as u64) as usize);
        for window in self.waiting_for_room.drain(..count) {
            window.cool();
        }
    }

    pub fn forget_removed_regions(&mut self) {
        self.unpin(|held| held.window.is_gone());
        self.waiting_for_sweep.retain(|window| !window.is_gone());
        self.waiting_for_room.retain(|window| !window.is_gone());
    }

    /// Asks `unwanted` about each pin once, in order.
    fn unpin(&mut self, mut unwanted: impl FnMut(&Held) -> bool) {
        let gone: Vec<_> = self.held.extract_if(.., |held| unwanted(held)).collect();
        let unpublish = |held: &Held| held.window.get().publish(&held.pin.device, None);
        self.grace.reclaim(gone.iter().map(unpublish));
        for held in gone {
            let len = held.pin.range.len();
            held.pin.device.clone().under_watchdog(|| drop(held));
            self.pinning.remove_pin(len);
        }
    }
}

impl Drop for Holdings {
    fn drop(&mut self) {
        self.unpin(|_| true);
    }
}
