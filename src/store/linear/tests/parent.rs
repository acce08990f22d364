//! The stand-in, and whole disks as byte arrays.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde_json::Value;

use crate::records::{Persistence, RecordStore, Records};
use crate::store::linear::{Blueprint, PlainVolume};
use crate::text::size::MIB;

pub fn blueprint(shares: &[&str], thin: bool) -> Blueprint {
    let shares = shares.iter().map(|share| share.parse().unwrap()).collect();
    Blueprint {
        size: None,
        shares,
        block_size: 512,
        stripe_size: MIB,
        thin,
        memory_limit: None,
        spill: None,
        reserves_spill: false,
        compress_with: None,
        parked_on: None,
    }
}

/// Fills the disk with random bytes, and returns them.
pub fn fill(volume: &PlainVolume, seed: u64) -> Vec<u8> {
    let mut contents = vec![0; volume.size() as usize];
    fastrand::Rng::with_seed(seed).fill(&mut contents);
    let mut done = 0;
    while let Some((run, piece, _)) = volume.tiers.locate(done as u64, u64::MAX) {
        volume.grow(run.piece).unwrap();
        let backing = piece.backing.snapshot().unwrap();
        backing.live().unwrap().write(run.offset, &mut contents[done..][..run.len]).unwrap();
        done += run.len;
    }
    contents
}

pub fn read_all(volume: &PlainVolume) -> Vec<u8> {
    let mut contents = vec![0; volume.size() as usize];
    let mut done = 0;
    while let Some((run, piece, _)) = volume.tiers.locate(done as u64, u64::MAX) {
        assert_eq!(volume.tiers.disk_offset(run.piece, run.offset).unwrap().0, done as u64);
        if let Some(backing) = piece.backing.snapshot() {
            backing.live().unwrap().read(run.offset, &mut contents[done..][..run.len]).unwrap();
        }
        done += run.len;
    }
    contents
}

#[derive(Default)]
pub struct Parent {
    records: Mutex<Records>,
    expected: Mutex<Vec<Vec<u8>>>,
    refused: Mutex<Range<usize>>,
}

impl Parent {
    pub fn create(self: &Arc<Self>, blueprint: &Blueprint) -> PlainVolume {
        PlainVolume::create(blueprint, &Arc::default(), RecordStore::new(self.clone())).unwrap()
    }

    /// The volume as a new process would find it now.
    pub fn restore(&self, record_store: RecordStore) -> PlainVolume {
        let mut copy = Records::default();
        for (key, (value, fd)) in &self.records.lock().0 {
            let fd = fd.as_ref().map(|fd| fd.try_clone().unwrap());
            copy.0.insert(key.clone(), (value.clone(), fd));
        }
        PlainVolume::restore(&mut copy, &Arc::default(), record_store).unwrap()
    }

    /// From now on, a kill just before or just after any change must leave one of these contents.
    pub fn expect(&self, contents: &[&[u8]]) {
        *self.expected.lock() = contents.iter().map(|bytes| bytes.to_vec()).collect();
    }

    /// Makes some of the next changes fail, counted from 0.
    pub fn refuse(&self, changes: Range<usize>) {
        *self.refused.lock() = changes;
    }

    /// The records, one a line.
    pub fn text(&self) -> String {
        let records = self.records.lock();
        records.0.iter().map(|(key, (value, _))| format!("{key} {value}\n")).collect()
    }

    fn check(&self) {
        let expected = self.expected.lock();
        assert!(
            expected.is_empty()
                || expected.contains(&read_all(&self.restore(RecordStore::default())))
        );
    }

    fn change(&self, change: impl FnOnce(&mut Records)) -> Result<()> {
        let mut refused = self.refused.lock();
        let refuse = refused.contains(&0);
        *refused = refused.start.saturating_sub(1)..refused.end.saturating_sub(1);
        ensure!(!refuse, "refused");
        self.check();
        change(&mut self.records.lock());
        self.check();
        Ok(())
    }
}

impl Persistence for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let fd = fd.map(|fd| fd.try_clone_to_owned()).transpose()?;
        self.change(|records| _ = records.0.insert(key, (value, fd)))
    }

    fn delete(&self, key: String) -> Result<()> {
        self.change(|records| _ = records.0.remove(&key))
    }
}
