//! The key of all the files: random, made at the first need, and never on any storage.
//!
//! The parent keeps it for the next serving process as bytes that wait in a socket, where each
//! process peeks at them. Unlike a memory file, a socket's buffer is the kernel's own memory: it is
//! never swapped, is in no core dump, and cannot be opened through `/proc`.

use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use aes::Aes128;
use aes::cipher::consts::{U16, U32};
use aes::cipher::{Array, KeyInit};
use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::net::RecvFlags;
use rustix::rand::{GetRandomFlags, getrandom};
use xts_mode::Xts128;

use crate::records::{RecordStore, Records};
use crate::sys::mapping::Mapping;

const RECORD: &str = "file-key";

pub type Xts = Xts128<Aes128>;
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

/// Takes over the key of an earlier process, or else has a new key recorded in `record_store` once one is
/// needed. Call it before a `file:` device is opened.
pub fn inherit_key(records: &mut Records, record_store: &RecordStore) -> Result<()> {
    let mut keyring = KEYRING.lock();
    keyring.record_store = Some(record_store.clone());
    keyring.socket = records.take(RECORD)?.and_then(|((), socket)| socket);
    Ok(())
}

/// The cipher with this daemon's key. Use it only inside [`leaving_no_key`].
pub fn xts() -> Result<&'static Xts> {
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
    // SAFETY: the mapping is large enough, starts on a page, is never unmapped and has no other use.
    unsafe {
        xts.write(Xts::new(Aes128::new(&data_key), Aes128::new(&tweak_key)));
        Ok(&*xts)
    }
}

/// Runs `work`, and then blanks the stack that it has used. The cipher leaves copies of its round
/// keys there, and a stack can be swapped out.
pub fn leaving_no_key<T>(work: impl FnOnce() -> T) -> T {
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
