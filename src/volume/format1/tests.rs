//! Converts volumes under a stand-in for the parent, which looks at every state on the way.

use std::os::fd::BorrowedFd;

use parking_lot::Mutex;
use serde_json::Value;

use super::*;
use crate::ledger::{Keeper, Ledger, Records};
use crate::size::MIB;
use crate::volume::blueprint::Blueprint;

/// Two whole pieces, and one that is all tail.
const SIZE: u64 = 8 * MIB + 1024;

/// Plays the parent. Once `contents` is set, it tries at each change what a kill just before
/// and just after would leave.
#[derive(Default)]
struct Parent {
    records: Mutex<Records>,
    contents: Mutex<Option<Vec<u8>>>,
}

impl Parent {
    fn copy_of_records(&self) -> Records {
        let mut copy = Records::default();
        for (key, (value, fd)) in &self.records.lock().0 {
            let fd = fd.as_ref().map(|fd| fd.try_clone().unwrap());
            copy.0.insert(key.clone(), (value.clone(), fd));
        }
        copy
    }

    fn restore(&self, ledger: Ledger) -> Volume {
        Volume::restore(&mut self.copy_of_records(), &Arc::default(), ledger).unwrap()
    }

    fn check(&self) {
        let Some(contents) = &*self.contents.lock() else { return };
        let mut found = Vec::new();
        for (_, backing) in self.restore(Ledger::default()).backings() {
            let memory = backing.live().unwrap();
            let mut bytes = vec![0; memory.len()];
            memory.read(0, &mut bytes).unwrap();
            found.extend(bytes);
        }
        assert!(found == *contents);
    }

    fn change(&self, change: impl FnOnce(&mut Records)) -> Result<()> {
        self.check();
        change(&mut self.records.lock());
        self.check();
        Ok(())
    }

    fn text(&self) -> String {
        let records = self.records.lock();
        records.0.iter().map(|(key, (value, _))| format!("{key} {value}\n")).collect()
    }
}

impl Keeper for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let fd = fd.map(|fd| fd.try_clone_to_owned()).transpose()?;
        self.change(|records| _ = records.0.insert(key, (value, fd)))
    }

    fn delete(&self, key: String) -> Result<()> {
        self.change(|records| _ = records.0.remove(&key))
    }
}

/// A thin disk that has grown to its full size while in format 1, and its contents.
fn old_volume() -> (Arc<Parent>, Vec<u8>) {
    let parent = Arc::new(Parent::default());
    let blueprint = Blueprint {
        size: Some(SIZE),
        shares: vec!["sim:0".parse().unwrap()],
        block_size: 512,
        stripe_size: MIB,
        thin: true,
        spill: None,
        parked_on: None,
    };
    let volume = Volume::create(&blueprint, &Arc::default(), Ledger::new(parent.clone())).unwrap();
    volume.record(&volume.targets.lock(), Format::One).unwrap();
    let mut contents = vec![0; SIZE as usize];
    fastrand::Rng::with_seed(1).fill(&mut contents);
    for (index, bytes) in contents.chunks_mut(4 << 20).enumerate() {
        volume.grow(index).unwrap();
        let backing = volume.tiers.piece(index).backing.snapshot().unwrap();
        backing.live().unwrap().write(0, bytes).unwrap();
    }
    (parent, contents)
}

#[test]
fn until_the_takeover_is_finished_only_format_1_is_written() {
    let (parent, _) = old_volume();
    let piece = r#"{"detail":0,"placement":{"device":"sim:0","parked_from":null}}"#;
    let before = parent.text();
    assert_eq!(before.matches(piece).count(), 3, "{before}");
    assert!(
        before.contains("seal/sim:0") && !before.contains("tails") && !before.contains("format")
    );
    parent.restore(Ledger::new(parent.clone()));
    assert_eq!(parent.text(), before);
}

#[test]
fn pieces_get_their_tokens_and_a_kill_at_any_step_leaves_them_whole() {
    let (parent, contents) = old_volume();
    *parent.contents.lock() = Some(contents);
    parent.restore(Ledger::new(parent.clone())).finish_takeover().unwrap();
    let after = parent.text();
    assert_eq!(after.matches("\"token\"").count(), 3, "{after}");
    assert!(!after.contains("seal/"));
    parent.restore(Ledger::new(parent.clone())).finish_takeover().unwrap();
    assert_eq!(parent.text(), after);
}

#[test]
fn a_conversion_that_was_cut_short_is_finished_by_the_next_process() {
    let (parent, contents) = old_volume();
    let volume = parent.restore(Ledger::new(parent.clone()));
    volume.record(&volume.targets.lock(), Format::Two).unwrap();
    let first = volume.tiers.piece(0).backing.snapshot().unwrap();
    volume.move_tail(0, &first).unwrap();
    first.live().unwrap().write_token().unwrap();
    *parent.contents.lock() = Some(contents);
    parent.restore(Ledger::new(parent.clone())).finish_takeover().unwrap();
    assert_eq!(parent.text().matches("\"token\"").count(), 3);
}
