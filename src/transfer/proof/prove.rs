//! Opens a device, has its ways proved, and decides what to do when that does not go smoothly.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::attempt::{Ending, attempt, offered_ways};
use super::scratch::{Inheritance, Reservation, ScratchStore};
use super::ways::{CopyMethod, CopyMethodState, CopyMethods, Verdict};
use crate::device::{CpuAccess, Device, DeviceQueue, Info, catalog};
use crate::transfer::health::{tick, ticks_to_hang};

/// How long guests are kept waiting for a proof that an earlier process has already made.
const TICKS_TO_FALL_BACK: u32 = 4;

/// Why a device is opened.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Without a proof, it is refused.
    NewData,
    /// It holds data. Only a proof that fails refuses it, never one that is slow or cannot run.
    StoredData,
}

/// What is known of an open device's ways. It has none if the CPU does all the copying.
#[derive(Default)]
pub struct Proof {
    pub ways: CopyMethods,
    pub took: Duration,
    /// An attempt that was too slow to wait for, and may still be using the context.
    late: Option<JoinHandle<()>>,
    _reservation: Option<Reservation>,
}

impl Proof {
    pub fn is_running(&self) -> bool {
        self.late.as_ref().is_some_and(|thread| !thread.is_finished())
    }
}

pub struct ProvedDevice {
    pub driver: Arc<dyn Device>,
    /// The device queue that the proofs used, if it is free again.
    pub device_queue: Option<Box<dyn DeviceQueue>>,
    pub proof: Proof,
}

pub fn open_and_prove(
    info: &Info,
    purpose: Purpose,
    store: &Arc<ScratchStore>,
) -> Result<ProvedDevice> {
    let earlier = store.inheritance(&info.spec());
    let can_fall_back = purpose == Purpose::StoredData && earlier.is_some();
    let mut proof = Proof::default();
    // Each round that does not end the loop adds a verdict, so there are few.
    let (driver, device_queue, scratch) = loop {
        let driver: Arc<dyn Device> = catalog::open(info)?.into();
        if driver.traits().cpu == CpuAccess::Always {
            return Ok(ProvedDevice { driver, device_queue: None, proof });
        }
        let offered = offered_ways(&*driver);
        let reserved = earlier.as_ref().and_then(|earlier| earlier.scratch.try_clone().ok());
        let ticks = if can_fall_back { TICKS_TO_FALL_BACK } else { ticks_to_hang(&*driver) };
        let began = Instant::now();
        let ending = attempt(&driver, reserved, &mut proof.ways, ticks)?;
        proof.took += began.elapsed();
        let too_slow = format!("it did not finish in {:?}", tick() * ticks);
        // `None` asks for another round, in a new context.
        let result = match (ending, purpose) {
            (Ending::Complete { device_queue, scratch }, _) => Some((Some(device_queue), scratch)),
            (Ending::ContextSpoiled, _) => None,
            (Ending::NoDeviceQueue(error), _) => return Err(error.into()),
            (Ending::Impossible { error, .. }, Purpose::NewData) => {
                return Err(error).context("it cannot be tested before use");
            }
            (Ending::Impossible { device_queue, error }, Purpose::StoredData) => {
                do_without(&mut proof.ways, &offered, earlier.as_ref(), &error.to_string());
                // A device queue that has failed may have spoiled its context for the data too.
                device_queue.map(|device_queue| (Some(device_queue), None))
            }
            (Ending::TooSlow(_), Purpose::NewData) => {
                let Some(&way) = undecided(&proof.ways, &offered).first() else {
                    bail!("its driver hangs");
                };
                proof.ways.add(Verdict::against(way, CopyMethodState::Failed, too_slow));
                None
            }
            (Ending::TooSlow(thread), Purpose::StoredData) => {
                do_without(&mut proof.ways, &offered, earlier.as_ref(), &too_slow);
                proof.late = Some(thread);
                Some((None, None))
            }
        };
        if let Some(why) = proof.ways.why_useless(&offered) {
            bail!("{} has no working way to move data ({why})", info.name);
        }
        if let Some((device_queue, scratch)) = result {
            break (driver, device_queue, scratch);
        }
    };
    if let Some(scratch) = scratch.or(earlier.map(|earlier| earlier.scratch)) {
        match store.reserve(&info.spec(), &scratch, &proof.ways) {
            Ok(reservation) => proof._reservation = Some(reservation),
            Err(error) if purpose == Purpose::NewData => return Err(error),
            Err(error) => log::warn!("cannot reserve scratch memory on {}: {error:#}", info.spec()),
        }
    }
    Ok(ProvedDevice { driver, device_queue, proof })
}

fn undecided(ways: &CopyMethods, offered: &[CopyMethod]) -> Vec<CopyMethod> {
    offered.iter().copied().filter(|&way| ways.verdict(way).is_none()).collect()
}

/// Gives each way that still lacks a verdict the one of an earlier process, or calls it unproved.
fn do_without(
    ways: &mut CopyMethods,
    offered: &[CopyMethod],
    earlier: Option<&Inheritance>,
    why: &str,
) {
    for way in undecided(ways, offered) {
        let verdict = match earlier.and_then(|earlier| earlier.ways.verdict(way)) {
            Some(verdict) if verdict.state == CopyMethodState::Proved => Verdict {
                why: Some(format!("by an earlier process; this one's proof was skipped: {why}")),
                ..verdict.clone()
            },
            Some(verdict) => verdict.clone(),
            None => Verdict::against(way, CopyMethodState::Unproved, why),
        };
        ways.add(verdict);
    }
}
