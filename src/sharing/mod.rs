//! Sharing the cards: the disks use only the VRAM that nobody else wants.
//!
//! Each `card` is read through its gauge, and its `policy` turns the reading into an allowance.
//! What exceeds that is parked, coldest first, and returns hottest first. The `survey` chooses the
//! pieces. Allocations for a disk obey the allowance too, through the pool's budget.
//!
//! Nothing records which pieces have given way. A parked piece whose disk has no park request is
//! simply one that returns when it can, so a kill at any moment leaves nothing to tidy up.

mod card;
mod policy;
mod settings;
mod status;
mod survey;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use self::card::Card;
use self::survey::Survey;
use crate::device::Spec;
use crate::records::{RecordStore, Records};
use crate::store::Report;
use crate::text::size::MIB;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::Pool;

pub use self::settings::SharingSettings;
pub use self::status::{CardStatus, Reason};
pub use self::survey::Tenant;

/// The record that maps each card to its `Policy::most_room`. Without it, a process that started
/// during a game would take the game's memory for the usual.
const KEY: &str = "most-room";
/// Smaller changes of that figure are not recorded.
const WORTH_RECORDING: u64 = 4 * MIB;
/// How long a command waits for the cards' lock. A driver may hang in a reading.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Cards {
    /// The cards that hold data, or that data may return to.
    watched: BTreeMap<String, Card>,
    /// The most room that each card has had, as on record, also if it is not watched now.
    most_room: BTreeMap<String, u64>,
}

impl Cards {
    /// Watches exactly the cards of the survey.
    fn follow(&mut self, survey: &Survey) {
        self.watched.retain(|name, _| survey.cards.contains_key(name));
        for (name, holdings) in &survey.cards {
            let new = || Card::new(name, &holdings.devices[0], self.most_room.get(name).copied());
            self.watched.entry(name.clone()).or_insert_with(new);
        }
    }
}

pub struct Sharing {
    pool: Arc<Pool>,
    records: RecordStore,
    settings: Mutex<SharingSettings>,
    cards: Mutex<Cards>,
    /// Apart from `cards`, so that `status` waits for no move and no driver.
    statuses: Mutex<Vec<CardStatus>>,
    /// A command has changed the disks since the last survey.
    is_stale: AtomicBool,
}

impl Sharing {
    pub fn restore(earlier: &mut Records, pool: Arc<Pool>, records: RecordStore) -> Result<Self> {
        let most_room = earlier.take_value(KEY)?.unwrap_or_default();
        let cards = Mutex::new(Cards { most_room, ..Cards::default() });
        let (settings, statuses) = Default::default();
        Ok(Self { pool, records, settings, cards, statuses, is_stale: true.into() })
    }

    /// New allocations follow the settings at once, and the data at the next step.
    pub fn configure(&self, settings: SharingSettings, park_to: Option<Spec>) {
        *self.settings.lock() = settings;
        *self.pool.budget.vram_limit.lock() = settings.limit();
        *self.pool.budget.park_to.lock() = park_to;
        self.for_each_card(Card::hurry);
    }

    pub fn statuses(&self) -> Vec<CardStatus> {
        self.statuses.lock().clone()
    }

    /// Has the next step come soon.
    pub fn note_change(&self) {
        self.is_stale.store(true, Relaxed);
    }

    /// Lets a new disk fill the cards on which nothing has had to give way, as a daemon's first disk
    /// may. What other programs use there now becomes the usual.
    pub fn prepare_for_new_disk(&self) {
        let Some(mut cards) = self.cards.try_lock_for(LOCK_TIMEOUT) else { return };
        for status in self.statuses().iter().filter(|it| it.reason.is_none()) {
            if let Some(card) = cards.watched.get_mut(&status.card) {
                card.policy.most_room = None;
                card.hurry();
            }
        }
        self.observe(&mut cards);
    }

    /// Keeps parked data where it is for a while, as if the card had just been full.
    pub fn postpone_returns(&self) {
        self.for_each_card(|card| card.policy.postpone_return(Instant::now()));
    }

    fn for_each_card(&self, change: impl FnMut(&mut Card)) {
        if let Some(mut cards) = self.cards.try_lock_for(LOCK_TIMEOUT) {
            cards.watched.values_mut().for_each(change);
        }
    }

    /// Reads the gauges, which is cheap. True if [`Self::step`] should follow at once.
    pub fn watch(&self) -> bool {
        let mut cards = self.cards.lock();
        self.observe(&mut cards);
        cards.watched.values().any(Card::is_urgent) || self.is_stale.load(Relaxed)
    }

    fn observe(&self, Cards { watched, most_room }: &mut Cards) {
        let settings = *self.settings.lock();
        let mut is_worth_recording = false;
        for (name, card) in watched.iter_mut() {
            card.observe(&self.pool, settings);
            if let Some(new) = card.policy.most_room
                && most_room.get(name).is_none_or(|old| old.abs_diff(new) >= WORTH_RECORDING)
            {
                most_room.insert(name.clone(), new);
                is_worth_recording = true;
            }
        }
        let allowance =
            |(name, card): (&String, &Card)| Some((name.clone(), card.allowance.beside_others?));
        *self.pool.budget.allowances.lock() = watched.iter().filter_map(allowance).collect();
        if is_worth_recording && let Err(error) = self.records.put(KEY, &*most_room, None) {
            warn_throttled!("cannot record how much room the cards have had: {error:#}");
        }
    }

    fn publish(&self, cards: &Cards, survey: &Survey) {
        let settings = *self.settings.lock();
        let status = |(name, card): (&String, &Card)| card.status(&survey.cards[name], settings);
        *self.statuses.lock() = cards.watched.iter().map(status).collect();
    }

    /// Does one batch of moves for each card. Returns the bytes moved, or `None` if all is as it
    /// should be. Exchanges of hot for cold data may never end, so the caller sets their pace.
    ///
    /// The caller keeps every `park` and `unpark` out.
    pub fn step(&self, tenants: &[Tenant], may_exchange: bool, report: Report) -> Option<u64> {
        self.is_stale.store(false, Relaxed);
        let survey = Survey::of(tenants);
        let mut cards = self.cards.try_lock_for(LOCK_TIMEOUT)?;
        cards.follow(&survey);
        self.observe(&mut cards);
        self.publish(&cards, &survey);
        let step = |card: &mut Card| card.step(&survey, may_exchange, report);
        let moved = cards.watched.values_mut().filter_map(step).reduce(|one, other| one + other);
        if moved.is_none() {
            self.publish(&cards, &survey);
            // The figures of a card that is at rest are worth a line in the log.
            for (card, status) in cards.watched.values_mut().zip(self.statuses()) {
                card.log(&status);
            }
        }
        drop(cards);
        moved.or_else(|| self.balance_ram(&survey, report).inspect_err(warn).ok()?)
    }

    /// Keeps the default parking place from straining the host, and busy pieces out of its files.
    fn balance_ram(&self, survey: &Survey, report: Report) -> Result<Option<u64>> {
        if self.pool.budget.park_to.lock().is_some() {
            return Ok(None);
        }
        let cold = survey.to_demote();
        if !cold.is_empty() {
            let (folder, len) = (self.pool.state_folder()?, survey::bytes(cold.iter().copied()));
            ensure!(self.pool.spare_room_in_state_folder() >= len, "{folder} has no room to spare");
            return survey.move_to(&cold, Some(&folder), report).map(Some);
        }
        let hot = survey.to_promote();
        (!hot.is_empty()).then(|| survey.move_to(&hot, Some(&Spec::RAM), report)).transpose()
    }

    /// The cards that have no room now for all that is parked from them. It ends every wait, so the
    /// next steps bring back what fits.
    pub fn crowded_cards(&self, tenants: &[Tenant]) -> Vec<String> {
        let survey = Survey::of(tenants);
        let Some(mut cards) = self.cards.try_lock_for(LOCK_TIMEOUT) else { return Vec::new() };
        cards.follow(&survey);
        cards.watched.values_mut().for_each(Card::hurry);
        self.observe(&mut cards);
        self.publish(&cards, &survey);
        // The caller itself brings data back to the cards that have room. If the caller is
        // cancelled, that data stays parked for a while.
        let mut crowded = Vec::new();
        for ((name, card), status) in cards.watched.iter_mut().zip(self.statuses()) {
            if status.reason.is_none_or(|reason| reason == Reason::Returning) {
                card.policy.postpone_return(Instant::now());
            } else {
                crowded.push(name.clone());
            }
        }
        crowded
    }
}

fn warn(error: &anyhow::Error) {
    warn_throttled!("parked data cannot move between RAM and the state folder: {error:#}");
}
