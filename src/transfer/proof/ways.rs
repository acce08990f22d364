//! The ways of moving data, what became of their proofs, and which may therefore be used.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::zero_by_copy::ZeroByCopy;
use crate::device::{Lane, Mover};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Way {
    CopyEngine,
    Kernel,
    /// Through a lane's staging buffer, as the lane itself chooses among the movers that work.
    /// Nothing can replace it, since guests make requests that are not aligned.
    Staged,
    Zeroing,
    /// Straight to and from guest memory.
    Pinned,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WayState {
    Proved,
    /// It moved wrong bytes, gave an error or hung.
    Failed,
    /// The driver declines it, which is no fault.
    Unavailable,
    /// The proof was too slow, or could not run.
    Unproved,
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Way::CopyEngine => "copy-engine",
            Way::Kernel => "kernel",
            Way::Staged => "staged",
            Way::Zeroing => "zeroing",
            Way::Pinned => "pinned",
        })
    }
}

impl fmt::Display for WayState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            WayState::Proved => "proved",
            WayState::Failed => "failed",
            WayState::Unavailable => "unavailable",
            WayState::Unproved => "unproved",
        })
    }
}

/// What became of one way's proof.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub way: Way,
    pub state: WayState,
    pub why: Option<String>,
}

impl Verdict {
    pub(super) fn proved(way: Way) -> Self {
        Self { way, state: WayState::Proved, why: None }
    }

    pub(super) fn against(way: Way, state: WayState, why: impl fmt::Display) -> Self {
        Self { way, state, why: Some(why.to_string()) }
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the way '{}' ", self.way)?;
        match self.state {
            WayState::Failed => write!(f, "failed its proof and is not used")?,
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
pub struct Ways(Vec<Verdict>);

impl Ways {
    pub fn verdicts(&self) -> &[Verdict] {
        &self.0
    }

    pub fn verdict(&self, way: Way) -> Option<&Verdict> {
        self.0.iter().find(|verdict| verdict.way == way)
    }

    pub(super) fn add(&mut self, verdict: Verdict) {
        self.0.push(verdict);
    }

    fn state(&self, way: Way) -> Option<WayState> {
        self.verdict(way).map(|verdict| verdict.state)
    }

    /// Whether `way` may carry data. Without a proof, stored data is still served, in the
    /// plainest way that has not failed.
    pub fn allows(&self, way: Way) -> bool {
        match (self.state(way), way) {
            (Some(WayState::Proved), _) => true,
            (Some(WayState::Unproved), Way::Staged | Way::CopyEngine) => true,
            (Some(WayState::Unproved), Way::Kernel) => !self.allows(Way::CopyEngine),
            _ => false,
        }
    }

    /// The one mover that lanes must keep to, if the device has two and the other is ruled out.
    pub fn only_mover(&self) -> Option<Mover> {
        self.verdict(Way::Kernel)?;
        match (self.allows(Way::Kernel), self.allows(Way::CopyEngine)) {
            (true, true) => None,
            (true, false) => Some(Mover::Kernel),
            (false, _) => Some(Mover::CopyEngine),
        }
    }

    /// Why a device that has the ways `offered` can carry no data, if that is already certain.
    pub(super) fn why_useless(&self, offered: &[Way]) -> Option<String> {
        let failed = |way| self.state(way) == Some(WayState::Failed);
        let has_a_mover = |way| offered.contains(&way) && !failed(way);
        if !failed(Way::Staged) && (has_a_mover(Way::CopyEngine) || has_a_mover(Way::Kernel)) {
            return None;
        }
        let reason = |it: &Verdict| Some(format!("{}: {}", it.way, it.why.as_ref()?));
        Some(self.0.iter().filter_map(reason).collect::<Vec<_>>().join("; "))
    }

    /// Keeps a new lane to the ways that are allowed.
    pub fn confine(&self, mut lane: Box<dyn Lane>) -> Box<dyn Lane> {
        if self.verdict(Way::Kernel).is_some() {
            lane.restrict(self.only_mover());
        }
        if self.allows(Way::Zeroing) { lane } else { Box::new(ZeroByCopy::new(lane)) }
    }
}
