//! Giving the pieces of format 1 their tokens.

use std::sync::Arc;

use super::parent::{Parent, blueprint, fill};
use crate::records::{Persistence, RecordStore};
use crate::store::linear::records::Format;

/// A thin disk that has grown to its full size while in format 1, and its contents. It has two
/// whole pieces, and one that is all tail.
fn old_volume() -> (Arc<Parent>, Vec<u8>) {
    let parent = Arc::new(Parent::default());
    let volume = parent.create(&blueprint(&["sim:0=8193K"], true));
    volume.record(&volume.targets.lock(), Format::One).unwrap();
    parent.delete("journal".into()).unwrap();
    let contents = fill(&volume, 1);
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
    parent.restore(RecordStore::new(parent.clone()));
    assert_eq!(parent.text(), before);
}

#[test]
fn pieces_get_their_tokens_and_a_kill_at_any_step_leaves_them_whole() {
    let (parent, contents) = old_volume();
    parent.expect(&[&contents]);
    parent.restore(RecordStore::new(parent.clone())).finish_takeover().unwrap();
    let after = parent.text();
    assert_eq!(after.matches("\"token\"").count(), 3, "{after}");
    assert!(!after.contains("seal/"));
    parent.restore(RecordStore::new(parent.clone())).finish_takeover().unwrap();
    assert_eq!(parent.text(), after);
}

#[test]
fn a_conversion_that_was_cut_short_is_finished_by_the_next_process() {
    let (parent, contents) = old_volume();
    let volume = parent.restore(RecordStore::new(parent.clone()));
    volume.record(&volume.targets.lock(), Format::Two).unwrap();
    let first = volume.tiers.piece(0).backing.snapshot().unwrap();
    volume.move_tail(0, &first).unwrap();
    first.live().unwrap().write_token().unwrap();
    parent.expect(&[&contents]);
    parent.restore(RecordStore::new(parent.clone())).finish_takeover().unwrap();
    assert_eq!(parent.text().matches("\"token\"").count(), 3);
}
