//! How a file's bytes are encrypted, and where the key is kept.
//!
//! Every later release must read this format: AES-128-XTS over sectors of 512 bytes. A sector's
//! tweak is its number in the low half and its file's random nonce in the high half, so that equal
//! data looks different everywhere.
//!
//! XTS encrypts each 16-byte block of a sector independently of the others. So a part of a sector
//! is read or written without touching the rest, and a write cut short by a kill damages nothing.
//!
//! A stored block of zeros stands for zeros, which is what a file holds where it was never written
//! or has been zeroed. Data encrypts to such a block with a chance of one in 2^128.
//!
//! All files have one random key, which is made at the first need and is never on any storage. The
//! supervisor passes it to the next serving process as unread bytes in a socket, which each process
//! peeks at. Unlike a memory file, a socket's buffer is the kernel's own memory: it is never
//! swapped, is in no core dump, and cannot be opened through `/proc`.

use std::io::Write;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use aes::Aes128;
use aes::cipher::consts::{U16, U32};
use aes::cipher::{Array, KeyInit};
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use rustix::rand::{GetRandomFlags, getrandom};
use xts_mode::{Xts128, get_tweak_default};

use crate::device::{self, ALIGNMENT, Error};
use crate::records::{RecordStore, Records};
use crate::sys::mapping::Mapping;

const SECTOR: usize = 512;
const BLOCK: usize = 16;
const _: () = assert!(ALIGNMENT.is_multiple_of(BLOCK));

/// The cipher of one file. Offsets and lengths are whole blocks.
pub struct Cipher {
    xts: &'static Xts,
    pub nonce: NonZeroU64,
}

impl Cipher {
    pub fn for_new_file() -> device::Result<Self> {
        Self::with_nonce(NonZeroU64::MIN.saturating_add(fastrand::u64(..)))
    }

    pub fn with_nonce(nonce: NonZeroU64) -> device::Result<Self> {
        Ok(Self { xts: xts().map_err(|why| Error::other(format!("{why:#}")))?, nonce })
    }

    /// Encrypts `bytes` in place, for `offset` of the file.
    pub fn encrypt(&self, offset: u64, bytes: &mut [u8]) {
        self.for_each_sector(offset, bytes, |sector, tweak| {
            self.xts.encrypt_sector(sector, get_tweak_default(tweak));
        });
    }

    /// Decrypts `bytes` in place, which were read at `offset` of the file.
    pub fn decrypt(&self, offset: u64, bytes: &mut [u8]) {
        self.for_each_sector(offset, bytes, |sector, tweak| {
            let mut is_blank = [false; SECTOR / BLOCK];
            for (is_blank, block) in is_blank.iter_mut().zip(sector.as_chunks::<BLOCK>().0) {
                *is_blank = u128::from_ne_bytes(*block) == 0;
            }
            if !is_blank.contains(&false) {
                return;
            }
            self.xts.decrypt_sector(sector, get_tweak_default(tweak));
            for (is_blank, block) in is_blank.into_iter().zip(sector.as_chunks_mut::<BLOCK>().0) {
                if is_blank {
                    block.fill(0);
                }
            }
        });
    }

    /// Calls `transform` with each sector that `bytes` touch, and its tweak. A sector that they
    /// cover only in part is padded with zeros.
    fn for_each_sector(
        &self,
        mut offset: u64,
        mut bytes: &mut [u8],
        transform: impl Fn(&mut [u8], u128),
    ) {
        leaving_no_key(move || {
            while !bytes.is_empty() {
                let tweak = u128::from(self.nonce.get()) << 64 | u128::from(offset / SECTOR as u64);
                let start = offset as usize % SECTOR;
                let len = bytes.len().min(SECTOR - start);
                let (part, rest) = std::mem::take(&mut bytes).split_at_mut(len);
                if part.len() == SECTOR {
                    transform(part, tweak);
                } else {
                    let mut sector = [0; SECTOR];
                    sector[start..][..part.len()].copy_from_slice(part);
                    transform(&mut sector, tweak);
                    part.copy_from_slice(&sector[start..][..part.len()]);
                }
                offset += part.len() as u64;
                bytes = rest;
            }
        });
    }
}

const RECORD: &str = "file-key";

type Xts = Xts128<Aes128>;
/// XTS takes two AES keys.
type Key = Array<u8, U32>;

struct Keyring {
    /// `None` in a program that embeds a disk, where no process comes after this one.
    record_store: Option<RecordStore>,
    socket: Option<OwnedFd>,
    expanded: Option<&'static Xts>,
}

static KEYRING: Mutex<Keyring> =
    Mutex::new(Keyring { record_store: None, socket: None, expanded: None });

/// Takes over the key of an earlier process. If there is none, a new key is put in `record_store`
/// when needed. Call it before a `file:` device is opened.
pub fn inherit_key(records: &mut Records, record_store: &RecordStore) -> Result<()> {
    let mut keyring = KEYRING.lock();
    keyring.record_store = Some(record_store.clone());
    keyring.socket = records.take(RECORD)?.and_then(|((), socket)| socket);
    Ok(())
}

/// The cipher with this daemon's key. Use it only inside [`leaving_no_key`].
fn xts() -> Result<&'static Xts> {
    let mut keyring = KEYRING.lock();
    if let Some(xts) = keyring.expanded {
        return Ok(xts);
    }
    if keyring.socket.is_none() {
        let socket = leaving_no_key(generate).context("cannot make a key for the files")?;
        if let Some(record_store) = &keyring.record_store {
            record_store.put(RECORD, &(), Some(socket.as_fd()))?;
        }
        keyring.socket = Some(socket);
    }
    let socket = keyring.socket.as_ref().context("there is no key")?;
    let xts = leaving_no_key(|| expand(socket)).context("cannot read the key of the files")?;
    keyring.expanded = Some(xts);
    keyring.socket = None;
    Ok(xts)
}

/// A socket in which a new key waits.
fn generate() -> Result<OwnedFd> {
    let mut key = Key::default();
    ensure!(getrandom(&mut key[..], GetRandomFlags::empty())? == key.len(), "too few random bytes");
    let (mut sender, socket) = UnixStream::pair()?;
    sender.write_all(&key)?;
    Ok(socket.into())
}

/// Puts the key's schedule in memory that is locked and left out of core dumps, for good.
fn expand(socket: &OwnedFd) -> Result<&'static Xts> {
    let mut key = Key::default();
    let (len, _) = rustix::net::recv(socket, &mut key[..], RecvFlags::PEEK | RecvFlags::DONTWAIT)?;
    ensure!(len == key.len(), "it has {len} bytes instead of {}", key.len());
    let page = Box::leak(Box::new(Mapping::anonymous(size_of::<Xts>())?));
    // SAFETY: the range is the mapping just made.
    if let Err(error) = unsafe { rustix::mm::mlock(page.as_ptr().cast(), page.len()) } {
        log::warn!(
            "cannot lock the key of the files in memory, so the host may swap it out: {error}; \
             raise the limit (ulimit -l, or LimitMEMLOCK=)"
        );
    }
    let (data_key, tweak_key) = key.split::<U16>();
    let xts = page.as_ptr().cast::<Xts>();
    // SAFETY: the mapping is large enough, page-aligned, never unmapped and has no other use.
    unsafe {
        xts.write(Xts::new(Aes128::new(&data_key), Aes128::new(&tweak_key)));
        Ok(&*xts)
    }
}

/// Runs `work`, and then blanks the stack that it has used. The cipher leaves copies of its round
/// keys there, and a stack can be swapped out.
fn leaving_no_key<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn call<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    #[inline(never)]
    fn blank_stack() {
        std::hint::black_box(&mut [0u8; 32 << 10]);
    }
    let outcome = call(work);
    blank_stack();
    outcome
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn any_run_of_blocks_reads_back_whatever_was_written_or_zeroed_around_it() {
        let cipher = Cipher::for_new_file().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut stored = [0; 4 * SECTOR];
        let mut model = stored;
        let any_run = |rng: &mut fastrand::Rng| {
            let start = rng.usize(..128);
            start * BLOCK..rng.usize(start..=128) * BLOCK
        };
        for round in 0..300 {
            let run = any_run(&mut rng);
            if round % 3 == 0 {
                model[run.clone()].fill(0);
                stored[run].fill(0);
            } else {
                rng.fill(&mut model[run.clone()]);
                stored[run.clone()].copy_from_slice(&model[run.clone()]);
                cipher.encrypt(run.start as u64, &mut stored[run]);
            }
            let run = any_run(&mut rng);
            let mut found = stored[run.clone()].to_vec();
            cipher.decrypt(run.start as u64, &mut found);
            assert_eq!(found, model[run], "round {round}");
        }
    }

    #[test]
    fn equal_data_looks_different_in_each_block_and_each_file() {
        let mut blocks = HashSet::from([[7; BLOCK]]);
        for _ in 0..2 {
            let mut bytes = [7; 2 * SECTOR];
            Cipher::for_new_file().unwrap().encrypt(0, &mut bytes);
            assert!(bytes.as_chunks().0.iter().all(|&block| blocks.insert(block)));
        }
    }

    #[test]
    fn the_stored_form_is_that_of_the_standard() {
        let xts = Xts::new(Aes128::new(&[1; 16].into()), Aes128::new(&[2; 16].into()));
        let cipher = Cipher { xts: Box::leak(Box::new(xts)), nonce: NonZeroU64::new(5).unwrap() };
        let mut block = [7; BLOCK];
        cipher.encrypt(3 * 512 + 32, &mut block);
        // From OpenSSL's XTS, as the third block under the tweak 5 << 64 | 3.
        assert_eq!(u128::from_be_bytes(block), 0xbaa2583e5d7de6a7cfe41895b639da32);
    }
}
