//! The rule, over random histories: a running guest is served exactly when it may be.
//!
//! The model numbers each state of the contents, and each copy of a guest knows which one it saw.

use super::*;

/// A guest whose rings have stopped, or a snapshot of one.
#[derive(Clone)]
struct Moment {
    evidence: Evidence,
    saw: u32,
}

struct World {
    random: fastrand::Rng,
    privacy: Privacy,
    state: Ownership,
    contents: u32,
    /// The states of the contents that hold a guest's data.
    written: Vec<u32>,
    copies: Vec<Moment>,
    /// The copy that the disk has to serve, if it comes in its own process or as announced.
    entitled: Option<usize>,
    numbers: u32,
}

impl World {
    fn new_number(&mut self) -> u32 {
        self.numbers += 1;
        self.numbers
    }

    fn new_process(&mut self) -> Evidence {
        let number = self.new_number();
        booted(number, file(1000 + u64::from(number), 5))
    }

    /// Each event is followed by a kill, which leaves only the record.
    fn apply(&mut self, event: Event<'_>) {
        let record = serde_json::to_value(self.state.after(event)).unwrap();
        self.state = serde_json::from_value(record).unwrap();
    }

    fn wipe(&mut self) {
        self.apply(Event::WipeBegins);
        self.contents = self.new_number();
        self.entitled = None;
        self.apply(Event::WipeEnds);
    }

    /// Serves a guest for a while, until its rings stop and perhaps its front end leaves.
    fn serve(&mut self, evidence: &Evidence) {
        self.apply(Event::Joins(evidence));
        if self.random.bool() {
            self.apply(Event::Writes(evidence.guest()));
            self.contents = self.new_number();
            self.written.push(self.contents);
        }
        let evidence = at(evidence, &[0, self.new_number()]);
        self.apply(Event::Stops { at: evidence.fingerprint, is_migrating: false });
        self.entitled = Some(self.copies.len());
        self.copies.push(Moment { evidence, saw: self.contents });
        if self.random.bool() {
            self.apply(Event::Announced(Reservation::Once));
        }
        if self.random.bool() {
            self.apply(Event::Leaves);
            if self.state.is_abandoned(self.privacy) {
                self.wipe();
            }
        }
    }

    fn is_claimed(&self) -> bool {
        self.state.is_unconfirmed() || self.state.is_reserved()
    }

    fn boot(&mut self) {
        let evidence = self.new_process();
        match verdict(&self.state, &evidence, self.privacy) {
            Verdict::Newcomer => assert!(!self.is_claimed() || self.entitled.is_none()),
            Verdict::Refused(Refusal::Needed(_)) => return assert!(self.is_claimed()),
            other => panic!("{other:?}"),
        }
        if self.state.needs_wipe(self.privacy) {
            self.wipe();
        }
        let is_anothers = self.written.contains(&self.contents);
        assert!(self.privacy == Shared || !is_anothers, "a private disk shows another's data");
        self.serve(&evidence);
    }

    fn pick(&mut self) -> usize {
        let any = self.random.usize(..self.copies.len());
        self.entitled.filter(|_| self.random.bool()).unwrap_or(any)
    }

    fn come_back(&mut self) {
        let index = self.pick();
        let Moment { mut evidence, saw } = self.copies[index].clone();
        let is_in_new_process = self.random.bool();
        if is_in_new_process {
            evidence = Evidence { fingerprint: evidence.fingerprint, ..self.new_process() };
        }
        if verdict(&self.state, &evidence, self.privacy).serves() {
            assert_eq!(saw, self.contents, "a guest is served by contents that it has not seen");
            self.serve(&evidence);
        } else {
            let is_unannounced = self.privacy == WipedOnDisconnect && !self.state.has_hand_over();
            let may_be_refused = is_in_new_process && is_unannounced && !self.state.awaits_guest();
            assert!(self.entitled != Some(index) || may_be_refused, "a guest has lost its data");
        }
    }

    /// Replaces the contents with some copy's, by an image or a mirror that may break off.
    fn bring(&mut self) {
        let index = self.pick();
        let Moment { evidence: Evidence { fingerprint, .. }, saw } = self.copies[index];
        if self.random.bool() {
            self.state = Ownership::default();
            self.apply(Event::Loaded(Some(ImageGuest {
                is_private: self.privacy != Shared,
                ..image_of(fingerprint)
            })));
        } else {
            self.apply(Event::Receives(Transfer {
                id: 1,
                patience: Duration::ZERO,
                is_private: false,
            }));
            self.contents = self.new_number();
            self.entitled = None;
            if self.random.bool() {
                return;
            }
            self.apply(Event::Sealed(Some(fingerprint)));
        }
        self.contents = saw;
        self.entitled = Some(index);
    }
}

#[test]
fn a_running_guest_is_served_by_what_it_last_saw_and_by_nothing_else() {
    for seed in 0..300 {
        println!("seed {seed}");
        let mut world = World {
            random: fastrand::Rng::with_seed(seed),
            privacy: [Shared, Private, WipedOnDisconnect][seed as usize % 3],
            state: Ownership::default(),
            contents: 0,
            written: Vec::new(),
            copies: Vec::new(),
            entitled: None,
            numbers: 0,
        };
        world.boot();
        for _ in 0..60 {
            match world.random.u8(..12) {
                0 => world.wipe(),
                1 | 2 => world.boot(),
                3 => world.bring(),
                4 if world.state.is_in_use() => world.apply(Event::SendingBegins),
                5 => world.apply(Event::ClaimsGivenUp { is_connected: false }),
                _ => world.come_back(),
            }
        }
    }
}
