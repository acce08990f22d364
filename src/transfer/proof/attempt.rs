//! One run of the proofs on one context. It has a thread of its own, so that whoever waits for it
//! can give up on a driver that never returns.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;

use super::exercise::{Exercise, SCRATCH_LEN, Setback};
use super::ways::{CopyMethod, CopyMethodState, CopyMethods, Verdict};
use crate::device::{Device, DeviceQueue, Error, ErrorKind, Export, Memory, Result};
use crate::transfer::health::tick;

/// The ways that a device has, in the order in which they are proved.
pub fn offered_ways(driver: &dyn Device) -> Vec<CopyMethod> {
    let mut ways = vec![CopyMethod::CopyEngine];
    if driver.has_kernel() {
        ways.push(CopyMethod::Kernel);
    }
    ways.extend([CopyMethod::Staged, CopyMethod::Zeroing]);
    if driver.traits().pin_from.is_some() {
        ways.push(CopyMethod::Pinned);
    }
    ways
}

/// How an attempt ended.
pub enum Ending {
    /// Every way that matters has a verdict. `scratch` is there if the device can export.
    Complete {
        device_queue: Box<dyn DeviceQueue>,
        scratch: Option<Export>,
    },
    /// A way failed with a driver error, so the other ways need a new context.
    ContextSpoiled,
    /// The proofs could not go on, for want of memory above all.
    Impossible {
        device_queue: Option<Box<dyn DeviceQueue>>,
        error: Error,
    },
    NoDeviceQueue(Error),
    /// The wait for the next verdict was given up. The thread is still in the driver.
    TooSlow(JoinHandle<()>),
}

enum Message {
    Verdict(Verdict),
    Ended(Ending),
}

/// Proves the ways on which `ways` has no verdict yet, and adds theirs. It waits `ticks` for each.
/// `reserved` is the scratch memory of an earlier process.
pub fn attempt(
    driver: &Arc<dyn Device>,
    reserved: Option<Export>,
    ways: &mut CopyMethods,
    ticks: u32,
) -> std::io::Result<Ending> {
    let (sender, messages) = channel();
    let abandoned = Arc::new(AtomicBool::new(false));
    let prover = Prover {
        driver: driver.clone(),
        ways: ways.clone(),
        sender: sender.clone(),
        abandoned: abandoned.clone(),
    };
    let thread = crate::sys::spawn("proof", move || {
        let ending = prover.run(reserved);
        let _ = sender.send(Message::Ended(ending));
    })?;
    loop {
        match receive_within(&messages, ticks) {
            Some(Message::Verdict(verdict)) => ways.add(verdict),
            Some(Message::Ended(ending)) => return Ok(ending),
            None => {
                abandoned.store(true, Relaxed);
                return Ok(Ending::TooSlow(thread));
            }
        }
    }
}

/// It waits a tick at a time, so that a pause of the whole process counts as one.
fn receive_within(messages: &Receiver<Message>, ticks: u32) -> Option<Message> {
    for _ in 0..ticks {
        match messages.recv_timeout(tick()) {
            Ok(message) => return Some(message),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    None
}

struct Prover {
    driver: Arc<dyn Device>,
    ways: CopyMethods,
    sender: Sender<Message>,
    abandoned: Arc<AtomicBool>,
}

impl Prover {
    fn run(mut self, reserved: Option<Export>) -> Ending {
        let driver = self.driver.clone();
        let abandoned = self.abandoned.clone();
        let mut device_queue = match driver.open_device_queue() {
            Ok(device_queue) => device_queue,
            Err(error) => return Ending::NoDeviceQueue(error),
        };
        let (memory, scratch) = match obtain_scratch(&*driver, reserved) {
            Ok(obtained) => obtained,
            Err(error) => return Ending::Impossible { device_queue: Some(device_queue), error },
        };
        // SAFETY: the memory has that length, and is dropped after the exercise.
        let mut exercise =
            unsafe { Exercise::new(&*driver, &mut *device_queue, memory.place(), &abandoned) };
        let offered = offered_ways(&*driver);
        for &way in &offered {
            if abandoned.load(Relaxed) || self.ways.why_useless(&offered).is_some() {
                break;
            }
            if self.ways.verdict(way).is_some() {
                continue;
            }
            match exercise.prove(way, &self.ways) {
                Ok(()) => self.announce(Verdict::proved(way)),
                Err(Setback::WrongBytes(why)) => {
                    self.announce(Verdict::against(way, CopyMethodState::Failed, why));
                }
                Err(Setback::Declined(error)) if error.kind != ErrorKind::Lost => {
                    self.announce(Verdict::against(
                        way,
                        CopyMethodState::Unavailable,
                        error.detail(),
                    ));
                }
                Err(Setback::DeviceQueue(error)) if error.kind == ErrorKind::OutOfMemory => {
                    return Ending::Impossible { device_queue: None, error };
                }
                Err(Setback::Declined(error) | Setback::DeviceQueue(error)) => {
                    self.announce(Verdict::against(way, CopyMethodState::Failed, error));
                    return Ending::ContextSpoiled;
                }
            }
        }
        Ending::Complete { device_queue, scratch }
    }

    fn announce(&mut self, verdict: Verdict) {
        self.ways.add(verdict.clone());
        let _ = self.sender.send(Message::Verdict(verdict));
    }
}

/// The scratch memory that was reserved or, failing that, new memory. The export is what reserves
/// it for the next process.
fn obtain_scratch(
    driver: &dyn Device,
    reserved: Option<Export>,
) -> Result<(Box<dyn Memory>, Option<Export>)> {
    if let Some(export) = reserved
        && let Ok(memory) = driver.import(export.try_clone()?, SCRATCH_LEN)
    {
        return Ok((memory, Some(export)));
    }
    let Some(mut memory) = driver.allocate(&[SCRATCH_LEN])?.pop() else {
        return Err(Error::new(ErrorKind::Other, "the device returned no memory"));
    };
    let export = if driver.traits().exports { Some(memory.export()?) } else { None };
    Ok((memory, export))
}
