//! Stores under a stand-in for the parent, which looks at every state that a kill could leave.

use std::io::Write;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde_json::Value;

use super::*;
use crate::device::{Op, Spec};
use crate::records::{Persistence, RecordStore, Records};
use crate::store::NO_REPORT;
use crate::sys::direct_file::DirectFile;
use crate::text::size::{GIB, MIB};
use crate::transfer::Pool;

fn config(shares: &[&str], thin: bool) -> StoreConfig {
    let shares = shares.iter().map(|share| share.parse().unwrap()).collect();
    StoreConfig { shares, block_size: 512, stripe_size: MIB, thin, ..Default::default() }
}

fn run(store: &Store, op: Op, offset: usize, bytes: &mut [u8]) {
    let range = Range { offset: offset as u64, len: bytes.len() as u64 };
    assert!(store.transfer([(op, range, bytes)], &|_| Ok(())).unwrap(), "{range:?}");
}

/// Fills the disk with random bytes, and returns them.
fn fill(store: &Store, seed: u64) -> Vec<u8> {
    let mut contents = vec![0; store.size() as usize];
    fastrand::Rng::with_seed(seed).fill(&mut contents);
    run(store, Op::Write, 0, &mut contents);
    contents
}

/// The whole disk. Reads and a snapshot must agree on it.
fn read_all(store: &Store) -> Vec<u8> {
    let mut contents = vec![0; store.size() as usize];
    let mut saved = contents.clone();
    run(store, Op::Read, 0, &mut contents);
    if store.is_backed() {
        return contents;
    }
    let mut snapshot = store.snapshot().unwrap();
    while snapshot.left > 0 {
        let sink = |at, bytes: &mut [u8]| Ok((&mut saved[at as usize..]).write_all(bytes)?);
        snapshot.read_next(&mut Vec::new(), &|_| Ok(()), sink).unwrap();
    }
    assert!(saved == contents);
    contents
}

type Restore = fn(&mut Records, &Arc<Pool>, RecordStore) -> Result<Store>;

fn restore(records: &mut Records, pool: &Arc<Pool>, record_store: RecordStore) -> Result<Store> {
    Store::restore(records, None, pool, record_store, &mut |_, _, _| Ok(None))
}

pub struct Parent {
    restore: Restore,
    records: Mutex<Records>,
    expected: Mutex<Vec<Vec<u8>>>,
    refused: Mutex<std::ops::Range<usize>>,
}

impl Parent {
    pub fn new(restore: Restore) -> Arc<Self> {
        let (records, expected, refused) = Default::default();
        Arc::new(Self { restore, records, expected, refused })
    }

    fn create(self: &Arc<Self>, config: &StoreConfig) -> Store {
        Store::create(config, None, &Arc::default(), RecordStore::new(self.clone())).unwrap()
    }

    fn copy_records(&self) -> Records {
        let records = self.records.lock();
        let copies = records.0.iter().map(|(key, (value, fd))| {
            (key.clone(), (value.clone(), fd.as_ref().map(|fd| fd.try_clone().unwrap())))
        });
        Records(copies.collect())
    }

    /// The store as a new process would find it. It changes no record.
    fn look(&self) -> Store {
        (self.restore)(&mut self.copy_records(), &Arc::default(), RecordStore::default()).unwrap()
    }

    /// Like [`Self::look`], but the store goes on writing its records here.
    pub fn take_over(self: &Arc<Self>) -> Store {
        let record_store = RecordStore::new(self.clone());
        (self.restore)(&mut self.copy_records(), &Arc::default(), record_store).unwrap()
    }

    /// From now on, a kill just before or just after any change must leave one of these contents.
    pub fn expect(&self, contents: &[&[u8]]) {
        *self.expected.lock() = contents.iter().map(|bytes| bytes.to_vec()).collect();
    }

    /// Makes some of the next changes fail, counted from 0.
    fn refuse(&self, changes: std::ops::Range<usize>) {
        *self.refused.lock() = changes;
    }

    /// The records, one a line.
    pub fn text(&self) -> String {
        let records = self.records.lock();
        records.0.iter().map(|(key, (value, _))| format!("{key} {value}\n")).collect()
    }

    fn check(&self) {
        let expected = self.expected.lock();
        assert!(expected.is_empty() || expected.contains(&read_all(&self.look())));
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

/// The MiB on each device, and how many of them are parked.
fn held(store: &Store) -> Vec<(String, u64, u64)> {
    let usage = store.usage().into_iter();
    usage.map(|it| (it.device.to_string(), it.bytes / MIB, it.parked_bytes / MIB)).collect()
}

#[test]
fn a_kill_at_any_step_of_a_resize_leaves_the_old_disk_or_the_new() {
    for thin in [false, true] {
        let parent = Parent::new(restore);
        let store = parent.create(&config(&["sim:0=1049088", "ram=2M"], thin));
        let mut contents = fill(&store, 1);
        for more in [512, 5 * MIB + 1024] {
            let mut longer = contents.clone();
            longer.resize(contents.len() + more as usize, 0);
            parent.expect(&[&contents, &longer]);
            store.resize(longer.len() as u64).unwrap();
            parent.expect(&[]);
            assert!(read_all(&store) == longer);
            contents = fill(&store, more);
            assert!(read_all(&parent.look()) == contents);
        }
    }
}

#[test]
fn a_resize_that_fails_or_is_killed_leaves_no_memory_behind() {
    let parent = Parent::new(restore);
    let store = parent.create(&config(&["sim:0=4M"], false));
    let before = parent.text();
    for (size, why) in [(MIB, "cannot shrink"), (5 * GIB, "is needed"), (5 * MIB + 1, "512-byte")] {
        assert!(format!("{:#}", store.resize(size).unwrap_err()).contains(why));
    }
    store.resize(4 * MIB).unwrap();

    // The parent refuses the second of the new pieces, and then goes on.
    parent.refuse(1..2);
    assert!(store.resize(16 * MIB).is_err());
    assert_eq!((store.size(), parent.text()), (4 * MIB, before.clone()));

    // It hears nothing more after two of them.
    parent.refuse(2..usize::MAX);
    assert!(store.resize(16 * MIB).is_err());
    assert!(parent.text().contains("piece/2"));
    parent.refuse(0..0);
    parent.take_over().finish_takeover().unwrap();
    assert_eq!(parent.text(), before);
}

#[test]
fn a_disk_that_starts_and_grows_parked_opens_no_gpu_until_it_is_unparked() {
    let pool = Arc::new(Pool::default());
    let mut config = config(&["sim:0=4M", "ram=2M"], false);
    config.parked_on = Some(Spec::RAM);
    *pool.budget.park_to.lock() = Some(Spec::RAM);
    let store = Store::create(&config, None, &pool, RecordStore::default()).unwrap();
    store.resize(18 * MIB).unwrap();
    let contents = fill(&store, 1);
    assert_eq!(held(&store), [("ram".into(), 18, 12)]);
    assert!(!pool.is_open(&"sim:0".parse().unwrap()));

    let unpark = |at: &Placement, _: &_| at.parked_from.clone().map(Placement::from);
    assert_eq!(Store::check_relocation([&store], &unpark).unwrap().bytes, 12 * MIB);
    store.relocate(&unpark, NO_REPORT).unwrap();
    assert_eq!(held(&store), [("sim:0".into(), 12, 0), ("ram".into(), 6, 0)]);
    assert!(read_all(&store) == contents);
}

#[test]
fn displaced_pages_keep_their_bytes_when_their_file_grows() {
    let parent = Parent::new(restore);
    let store = parent.create(&config(&["sim:0=4M"], true));
    store.resize(64 * GIB).unwrap();
    let pieces = [0, 2000, 300];
    let end_of = |store: &Store, index: usize, bytes: &mut [u8], write: bool| {
        let location = store.pieces().location(index).unwrap();
        let memory = location.live().unwrap();
        let offset = memory.allocation.len - bytes.len();
        if write { memory.write(offset, bytes) } else { memory.read(offset, bytes) }.unwrap();
    };
    for (value, index) in (1..).zip(pieces) {
        store.pieces().grow(index).unwrap();
        end_of(&store, index, &mut [value; 8192], true);
    }
    for store in [&store, &parent.look()] {
        for (value, index) in (1..).zip(pieces) {
            let mut found = [0; 8192];
            end_of(store, index, &mut found, false);
            assert!(found == [value; 8192]);
        }
    }
}

#[test]
fn a_released_store_writes_no_record_and_gives_no_snapshot() {
    let parent = Parent::new(restore);
    let store = parent.create(&config(&["sim:0=4M"], true));
    store.release();
    store.interrupt();
    let before = parent.text();
    assert_eq!(store.relocate(&|_, _| Some(Spec::RAM.into()), NO_REPORT).unwrap(), 0);
    assert!(store.resize(8 * MIB).is_err() && store.wipe().is_err());
    assert!(store.snapshot().is_err());
    assert_eq!(parent.text(), before);
}

/// Does random writes, discards and reads of whole blocks, on a store and on its model.
fn exercise(store: &Store, model: &mut [u8], block: usize, rng: &mut fastrand::Rng) {
    for _ in 0..60 {
        let offset = rng.usize(..model.len() / block) * block;
        let len = (rng.usize(1..40) * block).min(model.len() - offset);
        let part = &mut model[offset..offset + len];
        let op = [Op::Write, Op::Write, Op::Zero, Op::Read][rng.usize(..4)];
        match (op, rng.u8(..4)) {
            (Op::Read, _) => {}
            (Op::Zero, _) | (_, 0) => part.fill(0),
            (_, 1) => part.fill_with(|| u8::from(rng.u8(..) == 0)),
            _ => rng.fill(part),
        }
        let mut bytes = if op == Op::Write { part.to_vec() } else { vec![1; len] };
        run(store, op, offset, &mut bytes);
        assert!(op != Op::Read || bytes == part, "{len} bytes at {offset}");
    }
    assert!(read_all(store) == model);
}

#[test]
fn a_store_matches_its_model_over_any_file_and_after_a_takeover() {
    for (kind, compresses) in itertools::iproduct!(["none", "base", "backing"], [false, true]) {
        // The file ends in the middle of a page, before an overlay does, and exceeds the cache.
        let mut rng = fastrand::Rng::with_seed(1);
        let mut blank = vec![0; if kind == "none" { 0 } else { 6 * MIB as usize + 1536 }];
        rng.fill(&mut blank);
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&blank).unwrap();
        let direct = Arc::new(DirectFile::new(file).unwrap());
        let file = match kind {
            "base" => Some(HostFile::Base(direct.clone(), Vec::new())),
            _ => (kind == "backing").then(|| HostFile::Backing(direct.clone())),
        };
        if kind != "backing" {
            blank.resize(7 * MIB as usize + 512, 0);
        }
        let (size, memory_limit) =
            (Some(blank.len() as u64), (kind == "backing").then_some(4 * MIB));
        let config = StoreConfig { size, memory_limit, compresses, ..config(&["sim:0"], true) };
        let (parent, pool, mut model) = (Parent::new(restore), Arc::default(), blank.clone());
        let records = RecordStore::new(parent.clone());
        let store = Store::create(&config, file.clone(), &pool, records.clone()).unwrap();
        exercise(&store, &mut model, 512, &mut rng);
        drop(store);

        let mut left = parent.copy_records();
        let store =
            Store::restore(&mut left, file, &pool, records, &mut |_, _, _| Ok(None)).unwrap();
        store.finish_takeover().unwrap();
        assert!(read_all(&store) == model);
        exercise(&store, &mut model, 512, &mut rng);
        store.wipe().unwrap();
        assert!(read_all(&store) == if kind == "backing" { model } else { blank });
    }
}

#[test]
fn a_move_does_not_wait_for_a_save_and_the_save_is_whole() {
    for compresses in [false, true] {
        let config = StoreConfig { compresses, ..config(&["sim:0=12M"], false) };
        let store = Store::create(&config, None, &Arc::default(), RecordStore::default()).unwrap();
        let contents = fill(&store, 1);
        let mut saved = vec![0; contents.len()];
        let mut snapshot = store.snapshot().unwrap();
        for device in ["ram", "sim:1"].into_iter().cycle() {
            let to = Placement::from(device.parse::<Spec>().unwrap());
            assert!(store.relocate(&|_, _| Some(to.clone()), NO_REPORT).unwrap() >= 12 * MIB);
            if snapshot.left == 0 {
                break;
            }
            if !store.is_compressed() {
                // The move has frozen and thawed the piece, which must leave it frozen for the
                // save.
                assert!(!store.pieces().piece(2).gate.admits(|| 0));
            }
            let sink = |at, bytes: &mut [u8]| Ok((&mut saved[at as usize..]).write_all(bytes)?);
            snapshot.read_next(&mut Vec::new(), &|_| Ok(()), sink).unwrap();
        }
        assert!(saved == contents);
    }
}
