//! How much the disks may hold on one card. It only decides, from figures that it is given.
//!
//! The *room* is what the disks could hold at most: the card's free memory and their own together.
//! Our own moves and growth leave it as it is, so it falls only when another program grows. While
//! it is as large as it has ever been, the disks may fill the card. Below that they leave headroom.

use std::time::{Duration, Instant};

use super::settings::SharingSettings;
use super::status::Reason;
use crate::device::drm::VramUsage;
use crate::text::size::MIB;

/// What is known of a card at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Observation {
    /// `None` if the card is not watched, or is asleep.
    pub vram: Option<VramUsage>,
    pub has_compute_program: bool,
    pub held: u64,
    /// While we have no context on the card, what one would take.
    pub cost_of_opening: Option<u64>,
}

impl Observation {
    /// Whether we have a context on the card.
    pub fn is_open(&self) -> bool {
        self.cost_of_opening.is_none()
    }
}

#[derive(Clone, Copy)]
pub struct Allowance {
    /// The most that other programs leave the disks. `None` while they want nothing.
    pub beside_others: Option<u64>,
    /// The lower of that and the limit, and which of the two it is.
    pub most: Option<(u64, Reason)>,
    /// How much more would fit, with a margin that keeps it from having to leave again at once.
    pub spare: u64,
    /// Even the context is too much.
    pub must_leave: bool,
}

impl Allowance {
    pub const ANY: Self =
        Self { beside_others: None, most: None, spare: u64::MAX, must_leave: false };

    /// How much of `held` has to leave.
    pub fn excess(&self, held: u64) -> u64 {
        self.most.map_or(0, |(most, _)| held.saturating_sub(most))
    }
}

pub struct Policy {
    /// The largest room that has been seen.
    pub most_room: Option<u64>,
    /// No data returns before this.
    returns_from: Instant,
    /// How long the card must have had room to spare.
    delay: Duration,
}

impl Policy {
    pub fn new(most_room: Option<u64>, delay: Duration, now: Instant) -> Self {
        Self { most_room, returns_from: now + delay, delay }
    }

    pub fn may_return(&self, now: Instant) -> bool {
        now >= self.returns_from
    }

    pub fn postpone_return(&mut self, now: Instant) {
        self.returns_from = now + self.delay;
    }

    /// For when the user has asked, and so needs no protection from a program that comes and goes.
    pub fn allow_return(&mut self, now: Instant) {
        self.returns_from = now;
    }

    pub fn decide(
        &mut self,
        settings: SharingSettings,
        seen: Observation,
        now: Instant,
    ) -> Allowance {
        let mut allowance =
            seen.vram.map_or(Allowance::ANY, |vram| self.keep_free(settings, vram, seen));
        if seen.has_compute_program {
            let most = Some((0, Reason::ComputeProgram));
            allowance = Allowance { beside_others: Some(0), most, spare: 0, must_leave: true };
        }
        if allowance.spare == 0 {
            self.postpone_return(now);
        }
        if let Some(limit) = settings.limit() {
            allowance.spare = allowance.spare.min(limit.saturating_sub(seen.held));
            if allowance.most.is_none_or(|(most, _)| limit < most) {
                allowance.most = Some((limit, Reason::VramLimit));
            }
        }
        allowance
    }

    fn keep_free(
        &mut self,
        settings: SharingSettings,
        vram: VramUsage,
        seen: Observation,
    ) -> Allowance {
        let room = (vram.free + seen.held).saturating_sub(seen.cost_of_opening.unwrap_or(0));
        // The cost of opening is a guess, which must not become the measure.
        if seen.is_open() {
            self.most_room = self.most_room.max(Some(room));
        }
        let headroom = settings.headroom(vram.total);
        // A desktop's use drifts, and so does that of our own context.
        let drift = headroom / 8;
        if headroom == 0 || self.most_room.is_none_or(|most| room + drift >= most) {
            return Allowance { spare: room.saturating_sub(seen.held), ..Allowance::ANY };
        }
        let most = room.saturating_sub(headroom);
        // It is at least a piece, since another daemon may bring one back at the same moment.
        let margin = (headroom / 4).max(32 * MIB);
        Allowance {
            beside_others: Some(most),
            most: Some((most, Reason::KeepFree)),
            spare: most.saturating_sub(seen.held + margin),
            must_leave: room < headroom,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::size::{GIB, Size};

    const TOTAL: u64 = 12 * GIB;
    const HEADROOM: u64 = TOTAL / 8;
    const CONTEXT: u64 = 500 * MIB;
    const PIECE: u64 = 32 * MIB;
    const TICK: Duration = Duration::from_millis(100);

    struct Daemon {
        policy: Policy,
        size: u64,
        held: u64,
        is_open: bool,
    }

    /// A card with daemons that all look at the same moment, which is the worst for them.
    struct Card {
        settings: SharingSettings,
        daemons: Vec<Daemon>,
        others: u64,
        now: Instant,
    }

    impl Card {
        fn with(sizes: &[u64], others: u64) -> Self {
            let settings = SharingSettings::default();
            let mut card = Self { settings, daemons: Vec::new(), others, now: Instant::now() };
            for &size in sizes {
                let policy = Policy::new(None, 100 * TICK, card.now);
                card.daemons.push(Daemon { policy, size, held: size, is_open: true });
                card.run(1);
            }
            card
        }

        fn held(&self) -> u64 {
            self.daemons.iter().map(|it| it.held).sum()
        }

        fn free(&self) -> u64 {
            let contexts = self.daemons.iter().filter(|it| it.is_open).count() as u64 * CONTEXT;
            TOTAL.checked_sub(self.others + self.held() + contexts).expect("the card is overfull")
        }

        /// Returns the bytes moved.
        fn run(&mut self, ticks: usize) -> u64 {
            let mut moved = 0;
            for _ in 0..ticks {
                self.now += TICK;
                let vram = Some(VramUsage { total: TOTAL, free: self.free() });
                for Daemon { policy, size, held, is_open } in &mut self.daemons {
                    let cost_of_opening = (!*is_open).then_some(CONTEXT + 100 * MIB);
                    let seen =
                        Observation { vram, held: *held, cost_of_opening, ..Default::default() };
                    let allowance = policy.decide(self.settings, seen, self.now);
                    let before = *held;
                    *held -= allowance.excess(*held).next_multiple_of(PIECE).min(*held);
                    if policy.may_return(self.now) && allowance.spare >= PIECE {
                        *held +=
                            (allowance.spare / 2 / PIECE * PIECE).max(PIECE).min(*size - *held);
                    }
                    *is_open = *held > 0 || (*is_open && !allowance.must_leave);
                    moved += held.abs_diff(before);
                }
            }
            moved
        }

        /// Another program takes what it can get, 200 MiB at a time, up to `most` in all.
        fn grow_to(&mut self, most: u64) {
            while self.others < most && self.free() > 0 {
                self.others += self.free().min(200 * MIB).min(most - self.others);
                self.run(1);
            }
        }
    }

    #[test]
    fn a_disk_that_fills_the_card_stays_until_another_program_grows_and_returns_after_it() {
        let mut card = Card::with(&[11 * GIB], 100 * MIB);
        assert_eq!(card.run(500), 0);
        card.grow_to(TOTAL);
        assert_eq!((card.others, card.daemons[0].is_open), (TOTAL, false));
        card.others = 100 * MIB;
        assert_eq!(card.run(99), 0, "it returned before the card had been free for a while");
        card.run(100);
        assert_eq!(card.held(), 11 * GIB);
    }

    #[test]
    fn two_daemons_come_to_rest_with_the_headroom_free_whatever_another_program_does() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let sizes = [rng.u64(1..160) * PIECE, rng.u64(1..160) * PIECE];
            let mut card = Card::with(&sizes, 0);
            for _ in 0..5 {
                let level = rng.u64(2 * GIB..TOTAL);
                card.others = card.others.min(level);
                card.grow_to(level);
                assert_eq!(card.others, level, "seed {seed}");
                card.run(600);
                assert_eq!(card.run(600), 0, "seed {seed}: it oscillates");
                assert!(card.free() >= HEADROOM.min(TOTAL - level), "seed {seed}");
                let is_all_back = card.held() == sizes.iter().sum::<u64>();
                assert!(is_all_back || card.free() < 2 * HEADROOM, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_program_whose_use_wavers_moves_nothing_back_and_forth() {
        let mut card = Card::with(&[8 * GIB], 0);
        card.grow_to(6 * GIB);
        let held = card.held();
        for round in 0..20 {
            card.others = 6 * GIB - [300 * MIB, 0][round % 2];
            card.run(300);
        }
        assert_eq!(card.held(), held);
    }

    #[test]
    fn with_no_headroom_only_the_limit_moves_data_and_raising_it_needs_no_wait() {
        let mut card = Card::with(&[8 * GIB], 0);
        card.settings.keep_free = Some(Size(0));
        card.grow_to(3 * GIB);
        assert_eq!(card.run(200), 0);
        card.settings.vram_limit = Some(Size(GIB));
        assert_eq!(card.run(200), 7 * GIB);
        card.settings.vram_limit = Some(Size(2 * GIB));
        assert_eq!(card.run(10), GIB);
    }
}
