//! Opens a device, and proves each of its copy methods before that carries any data.
//!
//! A driver that reports success has not shown that it moved the right bytes. So when a device
//! opens, each copy method moves a random pattern to scratch memory and back. That is its *proof*.
//! A method that fails is not used, and a device that is left with none is refused.

mod attempt;
mod methods;
mod scratch;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use self::attempt::{AttemptOutcome, attempt};
use self::scratch::{Scratch, ScratchClaim};
use super::timing::{tick, ticks_to_hang};
use crate::device::{Device, DeviceQueue, Info, catalog};

pub use self::methods::{CopyMethod, CopyMethodState, CopyMethods, MethodVerdict};
pub use self::scratch::ScratchStore;

/// How long guests are kept waiting for a proof that an earlier process has already made.
const TICKS_TO_FALL_BACK: u32 = 4;

/// Why a device is opened.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Without a proof, the device is refused.
    NewData,
    /// It holds data. Only a proof that fails refuses it, never one that is slow or cannot run.
    StoredData,
}

/// What is known of an open device's copy methods. It has none if the CPU does all the copying.
#[derive(Default)]
pub struct Proof {
    pub methods: CopyMethods,
    pub took: Duration,
    /// An attempt that was too slow to wait for, and may still be using the context.
    pub(super) late: Option<JoinHandle<()>>,
    _scratch: Option<ScratchClaim>,
}

impl Proof {
    /// Gives each undecided method the verdict of an earlier process, or calls it unproved.
    fn skip(&mut self, driver: &dyn Device, earlier: Option<&Scratch>, why: &str) {
        for method in self.methods.undecided(driver) {
            let inherited = earlier.and_then(|earlier| earlier.methods.verdict(method)).cloned();
            let unproved = || MethodVerdict::new(method, CopyMethodState::Unproved, why);
            let mut verdict = inherited.unwrap_or_else(unproved);
            if verdict.state == CopyMethodState::Proved {
                let note = format!("by an earlier process; this one's proof was skipped: {why}");
                verdict.why = Some(note);
            }
            self.methods.verdicts.push(verdict);
        }
    }
}

pub struct Proved {
    pub driver: Arc<dyn Device>,
    /// The device queue that the proofs used, if it is free again.
    pub queue: Option<Box<dyn DeviceQueue>>,
    pub proof: Proof,
}

pub fn open_and_prove(info: &Info, purpose: Purpose, store: &Arc<ScratchStore>) -> Result<Proved> {
    let earlier = store.inherited(&info.spec());
    let holds_data = purpose == Purpose::StoredData;
    let can_fall_back = holds_data && earlier.is_some();
    let mut proof = Proof::default();
    // Each round has a new context. One that does not end the loop adds a verdict, so they are few.
    let (driver, (queue, scratch)) = loop {
        let driver: Arc<dyn Device> = catalog::open(info)?.into();
        let capabilities = driver.capabilities();
        if capabilities.cpu_copies {
            return Ok(Proved { driver, queue: None, proof });
        }
        let scratch = earlier.as_ref().and_then(|earlier| earlier.export.try_clone().ok());
        let ticks = if can_fall_back { TICKS_TO_FALL_BACK } else { ticks_to_hang(capabilities) };
        let began = Instant::now();
        let outcome = attempt(&driver, scratch, &mut proof.methods, ticks)?;
        proof.took += began.elapsed();
        let too_slow = format!("it did not finish in {:?}", tick() * ticks);
        // `None` asks for another round.
        let result = match outcome {
            AttemptOutcome::Complete { queue, scratch } => Some((Some(queue), scratch)),
            AttemptOutcome::ContextSpoiled => None,
            AttemptOutcome::Impossible { queue, error } if holds_data => {
                proof.skip(&*driver, earlier.as_ref(), &error.to_string());
                // A device queue that has failed may have spoiled its context for the data too.
                queue.map(|queue| (Some(queue), None))
            }
            AttemptOutcome::Impossible { error, .. } => {
                return Err(error).context("it cannot be tested before use");
            }
            AttemptOutcome::TooSlow(thread) if holds_data => {
                proof.skip(&*driver, earlier.as_ref(), &too_slow);
                proof.late = Some(thread);
                Some((None, None))
            }
            AttemptOutcome::TooSlow(_) => {
                let undecided = proof.methods.undecided(&*driver);
                let &hung = undecided.first().context("its driver hangs")?;
                proof.methods.verdicts.push(MethodVerdict::new(
                    hung,
                    CopyMethodState::Failed,
                    too_slow,
                ));
                None
            }
        };
        if let Some(why) = proof.methods.why_useless(&*driver) {
            bail!("{} has no working copy method ({why})", info.name);
        }
        match result {
            Some(result) => break (driver, result),
            None => log::debug!("{}: the proofs go on in a new context", info.spec()),
        }
    };
    if let Some(export) = scratch.or(earlier.map(|earlier| earlier.export)) {
        match store.persist(&info.spec(), Scratch { export, methods: proof.methods.clone() }) {
            Ok(claim) => proof._scratch = Some(claim),
            Err(error) if !holds_data => return Err(error),
            Err(error) => {
                log::warn!("cannot allocate scratch memory on {}: {error:#}", info.spec())
            }
        }
    }
    Ok(Proved { driver, queue, proof })
}
