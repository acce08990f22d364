//! The protocol target: a real back end gets messages over a socket.
//!
//! The input describes a conversation that is mostly sensible, since one bad message ends it. The
//! back end must answer or hang up, and keep nothing afterwards. The conversation is held twice,
//! the second time with the connection handed over between messages, and the answers must match.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::Value;
use vhost::vhost_user::message::FrontendReq::{self, *};

use super::input::Input;
use crate::disk::Disk;
use crate::export::vhost::backend::Backend;
use crate::export::vhost::kept::{LastProcess, PersistedConnection};
use crate::records::{Persistence, RecordStore, Records};

/// Guest memory is one file, of which each region is a part.
const REGION: u64 = 0x8000;
const MEMORY: u64 = 4 * REGION;
const RINGS: u64 = 3;
/// The flags of a header.
const VERSION: u32 = 1;
const IS_REPLY: u32 = 4;
const NEEDS_REPLY: u32 = 8;
/// This follows every message. Its reply shows that the message has been dealt with.
const MARKER: FrontendReq = GET_QUEUE_NUM;
const HANG: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Descriptor {
    Memory,
    Event,
    /// Neither memory nor an event.
    Socket,
}

struct Step {
    code: u32,
    flags: u32,
    body: Vec<u8>,
    descriptors: Vec<Descriptor>,
    /// In the second run, another back end takes the connection over before this message.
    hand_over: bool,
}

struct Script {
    /// Every byte of guest memory. Either way no request is waiting, but 1 makes rings look used.
    memory_byte: u8,
    steps: Vec<Step>,
    /// What the front end sends last, without waiting for an answer.
    junk: Vec<u8>,
    /// A corrupt address can lay one ring over another, and then answers depend on timing.
    is_corrupt: bool,
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

/// Nearly always `usual`, and otherwise a value at some edge.
fn mostly(input: &mut Input<'_>, usual: u64) -> u64 {
    let edges = [0, 1, 64, 0x100, 0x8000, 0x10000, 1 << 32, 1 << 63, u64::MAX - 0xfff, u64::MAX];
    if input.once_in(128) { input.one_of(&edges) } else { usual }
}

fn region(input: &mut Input<'_>, number: u64) -> [u64; 4] {
    let start = number * REGION;
    [start, REGION, start, start].map(|field| mostly(input, field))
}

/// The body and descriptors that `request` calls for, about one ring or one region.
fn contents(
    input: &mut Input<'_>,
    request: FrontendReq,
    number: u64,
) -> (Vec<u8>, Vec<Descriptor>) {
    let ring = mostly(input, number % RINGS) & 0xffff_ffff;
    let ring_state = |value: u64| (words(&[ring | value << 32]), Vec::new());
    match request {
        SET_FEATURES => {
            let optional = input.one_of(&[1 << 30 | 1 << 29, 1 << 30, 1 << 29, 1 << 30 | 1 << 26]);
            (words(&[mostly(input, 1 << 32 | optional)]), Vec::new())
        }
        SET_PROTOCOL_FEATURES => (words(&[input.one_of(&[0x8209, 0x8201, 0, !0])]), Vec::new()),
        SET_LOG_BASE => (words(&[0]), Vec::new()),
        GET_CONFIG | SET_CONFIG => {
            let fields = [input.below(0x140) as u32, 1 + input.below(100) as u32, 0];
            let payload = vec![0; fields[1] as usize];
            ([fields.map(u32::to_ne_bytes).concat(), payload].concat(), Vec::new())
        }
        SET_MEM_TABLE => {
            let count = 1 + input.below(3);
            let regions: Vec<_> = (0..count).flat_map(|number| region(input, number)).collect();
            ([words(&[count]), words(&regions)].concat(), vec![Descriptor::Memory; count as usize])
        }
        ADD_MEM_REG | REM_MEM_REG => {
            // The first region is in every table and the last in none, so these mostly succeed.
            let likely = if request == ADD_MEM_REG { 3 } else { 0 };
            let number = if input.once_in(4) { number } else { likely };
            let body = [words(&[0]), words(&region(input, number))].concat();
            (body, vec![Descriptor::Memory; usize::from(request == ADD_MEM_REG)])
        }
        SET_VRING_NUM => {
            let size = input.one_of(&[128, 1, 256, 32768]);
            ring_state(mostly(input, size))
        }
        SET_VRING_BASE => ring_state(input.below(0x10000)),
        GET_VRING_BASE => ring_state(0),
        SET_VRING_ENABLE => {
            let enable = u64::from(!input.once_in(4));
            ring_state(mostly(input, enable))
        }
        SET_VRING_ADDR => {
            // All addresses that pass are multiples of 16, so no ring's flags are another's index.
            let base = input.below(4) * REGION + number * 0x2000;
            let [descriptors, used, available] =
                [0, 0x1000, 0x1c00].map(|part| mostly(input, base + part));
            (words(&[ring, descriptors, used, available, 0]), Vec::new())
        }
        SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR if input.once_in(8) => {
            (words(&[ring | 0x100]), Vec::new())
        }
        SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR => {
            (words(&[ring]), vec![Descriptor::Event])
        }
        _ => (Vec::new(), Vec::new()),
    }
}

impl Script {
    fn read(input: &mut Input<'_>) -> Self {
        const START_RING: &[FrontendReq] = &[
            SET_VRING_NUM,
            SET_VRING_BASE,
            SET_VRING_ADDR,
            SET_VRING_CALL,
            SET_VRING_KICK,
            SET_VRING_ENABLE,
        ];
        #[rustfmt::skip]
        const SINGLE: &[FrontendReq] = &[
            GET_FEATURES, SET_FEATURES, SET_OWNER, RESET_OWNER, RESET_DEVICE, SET_MEM_TABLE,
            SET_LOG_BASE, SET_VRING_NUM, SET_VRING_ADDR, SET_VRING_BASE, GET_VRING_BASE,
            SET_VRING_KICK, SET_VRING_CALL, SET_VRING_ERR, GET_PROTOCOL_FEATURES,
            SET_PROTOCOL_FEATURES, SET_VRING_ENABLE, GET_CONFIG, SET_CONFIG, GET_MAX_MEM_SLOTS,
            ADD_MEM_REG, REM_MEM_REG,
        ];
        let mut script = Self {
            memory_byte: input.below(2) as u8,
            junk: (0..input.below(16)).map(|_| input.below(256) as u8).collect(),
            steps: Vec::new(),
            is_corrupt: false,
        };
        if !input.once_in(8) {
            script.add(input, &[SET_PROTOCOL_FEATURES, SET_FEATURES, SET_MEM_TABLE], 0);
        }
        while !input.is_empty() && script.steps.len() < 100 {
            let number = input.below(4);
            let single = [input.one_of(SINGLE)];
            let requests = if input.once_in(4) { START_RING } else { &single };
            script.add(input, requests, number);
        }
        // Where each ring has stopped shows much of the connection's state.
        for ring in 0..RINGS {
            script.add(&mut Input(&[]), &[GET_VRING_BASE], ring);
        }
        script
    }

    fn add(&mut self, input: &mut Input<'_>, requests: &[FrontendReq], number: u64) {
        for &request in requests {
            let (body, descriptors) = contents(input, request, number);
            let manner = input.below(8);
            let flags = if manner & 1 == 0 { VERSION } else { VERSION | NEEDS_REPLY };
            let mut step =
                Step { code: request.into(), flags, body, descriptors, hand_over: manner >= 6 };
            if input.once_in(64) {
                step.corrupt(input);
                self.is_corrupt = true;
            }
            self.steps.push(step);
        }
    }
}

impl Step {
    fn corrupt(&mut self, input: &mut Input<'_>) {
        match input.below(6) {
            0 => self.code = input.below(64) as u32,
            1 => self.flags ^= 1 << input.below(32),
            2 => self.body.resize(input.one_of(&[0, 1, 7, 8, 9, 40, 4096, 4097]), 0),
            3 => {
                let kind =
                    input.one_of(&[Descriptor::Memory, Descriptor::Event, Descriptor::Socket]);
                self.descriptors = vec![kind; input.one_of(&[0, 1, 1, 2, 40])];
            }
            _ if self.body.is_empty() => {}
            _ => {
                let at = input.below(self.body.len() as u64) as usize;
                self.body[at] = input.below(256) as u8;
            }
        }
    }
}

/// Keeps records as the parent process does.
#[derive(Default)]
struct Parent(Mutex<BTreeMap<String, (Value, Option<OwnedFd>)>>);

impl Persistence for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        let fd = fd.map(|fd| fd.try_clone_to_owned()).transpose()?;
        self.0.lock().insert(key, (value, fd));
        Ok(())
    }

    fn delete(&self, key: String) -> Result<()> {
        let folder = format!("{key}/");
        self.0.lock().retain(|other, _| *other != key && !other.starts_with(&folder));
        Ok(())
    }
}

impl Parent {
    fn kept_connection(&self) -> Result<PersistedConnection> {
        let mut records = Records::default();
        for (key, (value, fd)) in self.0.lock().iter() {
            let fd = fd.as_ref().map(OwnedFd::try_clone).transpose()?;
            records.0.insert(key.clone(), (value.clone(), fd));
        }
        Ok(PersistedConnection::take(&mut records).expect("an open connection is on record"))
    }
}

struct FrontEnd {
    stream: UnixStream,
    memory: File,
}

impl FrontEnd {
    /// A back end that has hung up is noticed by the next [`Self::receive`].
    fn send(&self, bytes: &[u8], descriptors: &[Descriptor]) -> Result<()> {
        let mut fds: Vec<OwnedFd> = Vec::new();
        for descriptor in descriptors {
            fds.push(match descriptor {
                Descriptor::Memory => self.memory.try_clone()?.into(),
                Descriptor::Event => {
                    rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?
                }
                Descriptor::Socket => UnixStream::pair()?.0.into(),
            });
        }
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&fds));
        }
        let data = [IoSlice::new(bytes)];
        let _ = rustix::net::sendmsg(&self.stream, &data, &mut control, SendFlags::NOSIGNAL);
        Ok(())
    }

    fn receive_bytes(&self, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        match (&self.stream).read_exact(&mut bytes) {
            Ok(()) => Some(bytes),
            Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("the back end hangs"),
            Err(_) => None,
        }
    }

    /// A reply's code and body, or `None` if the back end has hung up.
    fn receive(&self) -> Option<(u32, Vec<u8>)> {
        let header = self.receive_bytes(12)?;
        let [code, flags, len] = [0, 1, 2].map(|at| u32::from_ne_bytes(header.as_chunks().0[at]));
        assert_eq!(flags, VERSION | IS_REPLY);
        Some((code, self.receive_bytes(len as usize).expect("a reply is whole")))
    }

    /// Sends a message, and returns its reply and whether the back end is still there.
    fn exchange(&self, step: &Step) -> Result<(Option<Vec<u8>>, bool)> {
        let header = |fields: [u32; 3]| fields.map(u32::to_ne_bytes).concat();
        let message = [header([step.code, step.flags, step.body.len() as u32]), step.body.clone()];
        self.send(&message.concat(), &step.descriptors)?;
        self.send(&header([MARKER.into(), VERSION, 0]), &[])?;
        let Some((code, body)) = self.receive() else { return Ok((None, false)) };
        if code != step.code {
            assert_eq!(code, u32::from(MARKER), "a reply answers its message");
            return Ok((None, true));
        }
        let marker = self.receive().map(|(code, _)| code);
        assert!(marker.is_none_or(|code| code == u32::from(MARKER)), "a message has one reply");
        Ok((Some(body), marker.is_some()))
    }
}

/// Returns the reply to each message, up to the one at which the back end hung up.
fn converse(disk: &Arc<Disk>, script: &Script, hand_overs: bool) -> Result<Vec<Option<Vec<u8>>>> {
    let (stream, theirs) = UnixStream::pair()?;
    stream.set_read_timeout(Some(HANG))?;
    let memory = File::from(rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::CLOEXEC)?);
    memory.write_all_at(&vec![script.memory_byte; MEMORY as usize], 0)?;
    let front_end = FrontEnd { stream, memory };
    let parent = Arc::new(Parent::default());
    let new_backend = || Backend::new(disk.clone(), None, RecordStore::new(parent.clone()));
    let mut backend = new_backend();
    backend.start(Some(theirs))?;

    let mut replies = Vec::new();
    for step in &script.steps {
        if hand_overs && step.hand_over {
            Backend::detach_all([&backend].into_iter());
            backend = new_backend();
            backend.resume(parent.kept_connection()?, LastProcess::Killed)?;
            assert!(
                backend.client().is_some(),
                "a connection can be resumed between any two messages"
            );
        }
        let (reply, is_open) = front_end.exchange(step)?;
        replies.push(reply);
        if !is_open {
            break;
        }
    }
    front_end.send(&script.junk, &[])?;
    drop(front_end);
    backend.hang_up();
    let left: Vec<_> = parent.0.lock().keys().cloned().collect();
    assert!(left.is_empty(), "these records outlive their connection: {left:?}");
    Ok(replies)
}

/// Protocol messages: each is answered or ends the connection, and a hand-over changes no answer.
pub fn messages(input: &[u8]) {
    static DISK: LazyLock<Mutex<crate::Disk>> = LazyLock::new(|| {
        let folder = tempfile::tempdir().expect("a folder");
        let builder = crate::Disk::builder(folder.path().join("socket")).size(64 << 10);
        Mutex::new(builder.device("ram").start().expect("the disk"))
    });
    let embedded = DISK.lock();
    let script = Script::read(&mut Input(input));
    let [undisturbed, handed_over] = [false, true]
        .map(|hand_overs| converse(&embedded.served.disk, &script, hand_overs).expect("the host"));
    assert!(script.is_corrupt || undisturbed == handed_over, "{undisturbed:?}\n{handed_over:?}");
}
