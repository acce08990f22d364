//! The ways of moving data, what became of their proofs, and which may therefore be used.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::zero_by_copy::ZeroByCopy;
use crate::device::{DeviceQueue, Mover};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyMethod {
    CopyEngine,
    Kernel,
    /// Through a device queue's staging buffer, as the device queue itself chooses among the movers that work.
    /// Nothing can replace it, since guests make requests that are not aligned.
    Staged,
    Zeroing,
    /// Straight to and from guest memory.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyMethodState {
    Proved,
    /// It moved wrong bytes, gave an error or hung.
    Failed,
    /// The driver declines it, which is no fault.
    Unavailable,
    /// The proof was too slow, or could not run.
    Unproved,
}

impl fmt::Display for CopyMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CopyMethod::CopyEngine => "copy-engine",
            CopyMethod::Kernel => "kernel",
            CopyMethod::Staged => "staged",
            CopyMethod::Zeroing => "zeroing",
            CopyMethod::Pinned => "pinned",
        })
    }
}

impl fmt::Display for CopyMethodState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            CopyMethodState::Proved => "proved",
            CopyMethodState::Failed => "failed",
            CopyMethodState::Unavailable => "unavailable",
            CopyMethodState::Unproved => "unproved",
        })
    }
}

/// What became of one way's proof.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub way: CopyMethod,
    pub state: CopyMethodState,
    pub why: Option<String>,
}

impl Verdict {
    pub(super) fn proved(way: CopyMethod) -> Self {
        Self { way, state: CopyMethodState::Proved, why: None }
    }

    pub(super) fn against(way: CopyMethod, state: CopyMethodState, why: impl fmt::Display) -> Self {
        Self { way, state, why: Some(why.to_string()) }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the way '{}' ", self.way)?;
        match self.state {
            CopyMethodState::Failed => write!(f, "failed its proof and is not used")?,
            state => write!(f, "is {state}")?,
        }
        match &self.why {
            Some(why) => write!(f, " ({why})"),
            None => Ok(()),
        }
    }
}

/// The verdicts on the ways that one device has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CopyMethods(Vec<Verdict>);

impl CopyMethods {
    pub fn verdicts(&self) -> &[Verdict] {
        &self.0
    }

    pub fn verdict(&self, way: CopyMethod) -> Option<&Verdict> {
        self.0.iter().find(|verdict| verdict.way == way)
    }

    pub(super) fn add(&mut self, verdict: Verdict) {
        self.0.push(verdict);
    }

    fn state(&self, way: CopyMethod) -> Option<CopyMethodState> {
        self.verdict(way).map(|verdict| verdict.state)
    }

    /// Whether `way` may carry data. Without a proof, stored data is still served, in the
    /// plainest way that has not failed.
    pub fn allows(&self, way: CopyMethod) -> bool {
        match (self.state(way), way) {
            (Some(CopyMethodState::Proved), _) => true,
            (Some(CopyMethodState::Unproved), CopyMethod::Staged | CopyMethod::CopyEngine) => true,
            (Some(CopyMethodState::Unproved), CopyMethod::Kernel) => {
                !self.allows(CopyMethod::CopyEngine)
            }
            _ => false,
        }
    }

    /// The one mover that device queues must keep to, if the device has two and the other is ruled out.
    pub fn only_mover(&self) -> Option<Mover> {
        self.verdict(CopyMethod::Kernel)?;
        match (self.allows(CopyMethod::Kernel), self.allows(CopyMethod::CopyEngine)) {
            (true, true) => None,
            (true, false) => Some(Mover::Kernel),
            (false, _) => Some(Mover::CopyEngine),
        }
    }

    /// Why a device that has the ways `offered` can carry no data, if that is already certain.
    pub(super) fn why_useless(&self, offered: &[CopyMethod]) -> Option<String> {
        let failed = |way| self.state(way) == Some(CopyMethodState::Failed);
        let has_a_mover = |way| offered.contains(&way) && !failed(way);
        if !failed(CopyMethod::Staged)
            && (has_a_mover(CopyMethod::CopyEngine) || has_a_mover(CopyMethod::Kernel))
        {
            return None;
        }
        let reason = |it: &Verdict| Some(format!("{}: {}", it.way, it.why.as_ref()?));
        Some(self.0.iter().filter_map(reason).collect::<Vec<_>>().join("; "))
    }

    /// Keeps a new device queue to the ways that are allowed.
    pub fn confine(&self, mut device_queue: Box<dyn DeviceQueue>) -> Box<dyn DeviceQueue> {
        if self.verdict(CopyMethod::Kernel).is_some() {
            device_queue.restrict(self.only_mover());
        }
        if self.allows(CopyMethod::Zeroing) {
            device_queue
        } else {
            Box::new(ZeroByCopy::new(device_queue))
        }
    }
}
