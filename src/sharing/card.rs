//! One card: when it is looked at, and the next move that it needs.

use std::time::{Duration, Instant};

use anyhow::Result;
use itertools::Itertools;

use super::policy::{Allowance, Observation, Policy};
use super::settings::SharingSettings;
use super::status::{CardStatus, Reason};
use super::survey::{Holdings, Survey, TenantPiece, bytes};
use crate::device::gauge::Gauge;
use crate::device::{Api, Class, Spec, catalog};
use crate::store::Report;
use crate::sys::test_switch;
use crate::text::size::MIB;
use crate::transfer::{OpenDevice, Pool};

/// How long a card must have had room before data returns. A game that loads its next level, or a
/// server that swaps one model for another, frees its memory for less than this.
const RETURN_DELAY: Duration = Duration::from_secs(10);
/// Between readings of a card that we have left. Each opens and closes its nodes, for about 10 ms.
const PAUSE_WHILE_AWAY: Duration = Duration::from_secs(3);
/// A card that can power down is left alone for longer than its driver waits to do so, once its
/// figures have stood still for [`QUIET`]. A program that wakes the card ends this pause.
const PAUSE_FOR_SLEEP: Duration = Duration::from_secs(20);
const QUIET: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(3);

fn shortened_in_tests(time: Duration) -> Duration {
    if test_switch::on("quick-sharing") { time / 20 } else { time }
}

/// A cautious guess at the VRAM that a context takes.
fn cost_of_opening(device: &Spec) -> u64 {
    let Spec::Index(api, _) = device else { return 0 };
    match api {
        Api::Cuda | Api::OpenCl | Api::OpenClSvm | Api::OpenClMap => 600 * MIB,
        Api::Vulkan | Api::Hsa => 64 * MIB,
        Api::Ram | Api::File => 0,
        #[cfg(feature = "test-hooks")]
        Api::Sim => 0,
    }
}

pub struct Card {
    name: String,
    cost_of_opening: u64,
    gauge: Gauge,
    pub policy: Policy,
    seen: Observation,
    pub allowance: Allowance,
    changed_at: Instant,
    next_reading: Instant,
    /// After a move has failed.
    next_attempt: Instant,
    has_failed_to_leave: bool,
    why_unwatched: Option<String>,
    why_stuck: Option<String>,
    /// What the log has last said.
    logged: Option<CardStatus>,
}

impl Card {
    pub fn new(name: &str, device: &Spec, most_room: Option<u64>) -> Self {
        let now = Instant::now();
        Self {
            name: name.into(),
            cost_of_opening: cost_of_opening(device),
            gauge: Gauge::new(device),
            policy: Policy::new(most_room, shortened_in_tests(RETURN_DELAY), now),
            seen: Observation::default(),
            allowance: Allowance::ANY,
            changed_at: now,
            next_reading: now,
            next_attempt: now,
            has_failed_to_leave: false,
            why_unwatched: None,
            why_stuck: None,
            logged: None,
        }
    }

    /// Drops every wait, since the user has asked for something.
    pub fn hurry(&mut self) {
        let now = Instant::now();
        (self.next_reading, self.next_attempt) = (now, now);
        self.policy.allow_return(now);
    }

    /// Whether data has to leave, or the context has to be closed.
    fn is_over_allowance(&self) -> bool {
        let Self { allowance, seen, .. } = self;
        allowance.excess(seen.held) > 0 || (allowance.must_leave && seen.is_open())
    }

    /// A return fails just when another program takes the memory, which must not delay leaving.
    fn may_try(&self) -> bool {
        Instant::now() >= self.next_attempt
            || (self.is_over_allowance() && !self.has_failed_to_leave)
    }

    pub fn is_urgent(&self) -> bool {
        self.is_over_allowance() && self.may_try()
    }

    /// Renews the allowance, if a reading is due.
    pub fn observe(&mut self, pool: &Pool, settings: SharingSettings) {
        let (now, is_asleep) = (Instant::now(), self.gauge.is_asleep());
        let (held, open) = (pool.held_on(&self.name), pool.devices_of(&self.name).pop());
        let cost_of_opening = open.is_none().then_some(self.cost_of_opening);
        let mut seen = Observation { held, cost_of_opening, ..Observation::default() };
        let is_as_before = (held, cost_of_opening) == (self.seen.held, self.seen.cost_of_opening);
        if now < self.next_reading && is_as_before && !is_asleep {
            return;
        }
        let is_read = settings.needs_gauge() && !is_asleep && self.has_own_memory(open.as_deref());
        if is_read {
            let outcome = self.read(settings, &mut seen);
            // A piece that came or went meanwhile would be counted twice, or not at all.
            seen.held = held.min(pool.held_on(&self.name));
            self.note_gauge_error(outcome.err());
        } else if !settings.needs_gauge() {
            self.why_unwatched = None;
        }
        if seen != self.seen {
            (self.seen, self.changed_at) = (seen, now);
        }
        let before =
            std::mem::replace(&mut self.allowance, self.policy.decide(settings, seen, now));
        if self.allowance.most != before.most {
            log::debug!(
                "{}: the disks may take {:?}, since {seen:?}",
                self.name,
                self.allowance.most
            );
        }
        let pause = if is_read { self.pause(open.as_deref()) } else { Duration::ZERO };
        if !is_read || !pause.is_zero() {
            self.gauge.close();
        }
        self.next_reading = now + shortened_in_tests(pause);
    }

    /// Only a card with memory of its own is watched. One that is not open has shown that before.
    fn has_own_memory(&self, open: Option<&OpenDevice>) -> bool {
        match open {
            Some(device) => device.info.class == Class::Discrete || self.gauge.is_simulated(),
            None => self.policy.most_room.is_some(),
        }
    }

    fn read(&mut self, settings: SharingSettings, seen: &mut Observation) -> Result<()> {
        seen.vram = Some(self.gauge.vram()?);
        seen.has_compute_program =
            settings.yields_to_compute() && self.gauge.has_compute_program(seen.is_open())?;
        Ok(())
    }

    fn note_gauge_error(&mut self, error: Option<anyhow::Error>) {
        let why = error.map(|error| format!("{error:#}"));
        if let Some(why) = why.as_ref().filter(|_| self.why_unwatched.is_none()) {
            log::warn!("cannot tell what other programs use of the card {}: {why}", self.name);
        }
        self.why_unwatched = why;
    }

    /// How long the card is left alone after a reading.
    fn pause(&self, open: Option<&OpenDevice>) -> Duration {
        let is_kept_awake = open.is_some_and(|device| device.idle_cost().is_some());
        if !is_kept_awake && self.changed_at.elapsed() >= QUIET && self.gauge.disturbs_sleep() {
            PAUSE_FOR_SLEEP
        } else if open.is_none() || self.why_unwatched.is_some() {
            PAUSE_WHILE_AWAY
        } else {
            Duration::ZERO
        }
    }

    /// Does the next batch of moves. Returns their bytes, or `None` if nothing has changed.
    pub fn step(&mut self, survey: &Survey, may_exchange: bool, report: Report) -> Option<u64> {
        if !self.may_try() {
            return None;
        }
        let outcome = self.try_step(survey, may_exchange, report);
        // A move that was cancelled says nothing about the card.
        let why = outcome.as_ref().err().filter(|_| report(0, 0)).map(|error| format!("{error:#}"));
        if let Some(why) = &why {
            self.next_attempt = Instant::now() + shortened_in_tests(RETRY);
            self.has_failed_to_leave = self.is_over_allowance();
            if self.why_stuck.is_none() {
                log::warn!("card {}: data stays where it is for now: {why}", self.name);
            }
        }
        self.why_stuck = why;
        outcome.ok().flatten()
    }

    fn try_step(&self, survey: &Survey, may_exchange: bool, report: Report) -> Result<Option<u64>> {
        let holdings = &survey.cards[&self.name];
        let is_ours = |device: &Spec| device.is_gpu() && catalog::card_of(device) == self.name;
        let park =
            |entries: &[&TenantPiece]| survey.move_to(entries, Some(&Spec::PARKING_PLACE), report);
        let bring_back = |entries: &[&TenantPiece]| survey.move_to(entries, None, report);
        let Allowance { spare, must_leave, .. } = self.allowance;
        let leaving = holdings.to_park(self.allowance.excess(self.seen.held));
        if !leaving.is_empty() {
            return park(&leaving).map(Some);
        }
        if must_leave {
            return Ok((holdings.has_target && survey.park_targets(is_ours)?).then_some(0));
        }
        let in_the_way = holdings.to_drop(bytes(&holdings.parked).saturating_sub(spare));
        if !in_the_way.is_empty() {
            return park(&in_the_way).map(Some);
        }
        // A card that could be read before, and now cannot, may have been given to a VM.
        let is_unreadable = self.policy.most_room.is_some() && self.why_unwatched.is_some();
        let is_gone = holdings.has_left() && is_unreadable;
        if self.policy.may_return(Instant::now()) && spare > 0 && !is_gone {
            if holdings.has_parked_target {
                survey.unpark_targets(is_ours)?;
            }
            let arriving = holdings.to_return(spare);
            if !arriving.is_empty() {
                return bring_back(&arriving).map(Some);
            }
        }
        if !may_exchange {
            return Ok(None);
        }
        let (leaving, arriving) = holdings.to_exchange();
        if arriving.is_empty() {
            return Ok(None);
        }
        Ok(Some(park(&leaving)? + bring_back(&arriving)?))
    }

    pub fn status(&self, holdings: &Holdings, settings: SharingSettings) -> CardStatus {
        let (parked_bytes, has_left) = (bytes(&holdings.parked), holdings.has_left());
        let would_fit = self.allowance.spare >= parked_bytes.max(1);
        let cause = self.allowance.most.filter(|_| !would_fit).map_or(Reason::Returning, |it| it.1);
        CardStatus {
            card: self.name.clone(),
            devices: holdings.devices.clone(),
            held_bytes: bytes(&holdings.on_card),
            parked_bytes,
            reason: (parked_bytes > 0 || has_left).then_some(cause),
            has_left,
            keep_free: self.seen.vram.map(|vram| settings.headroom(vram.total)),
            vram_limit: settings.limit(),
            yield_to_compute: settings.yields_to_compute(),
            why_unwatched: self.why_unwatched.clone(),
            why_stuck: self.why_stuck.clone(),
        }
    }

    /// Logs `status` if it is news: another reason, or twice or half as much parked.
    pub fn log(&mut self, status: &CardStatus) {
        let gist = |it: &CardStatus| (it.reason, it.has_left, it.parked_bytes.checked_ilog2());
        if gist(status) != self.logged.as_ref().map_or((None, false, None), gist) {
            log::info!("{}: {status}", status.devices.iter().join(" and "));
            self.logged = Some(status.clone());
        }
    }
}
