//! The protocol target: a real back end gets messages over a socket.
//!
//! The input describes a conversation that is mostly sensible, since one bad message ends it. The
//! back end must answer or hang up, and keep nothing afterwards. The conversation is held twice,
//! the second time with new back ends that resume it between messages. The answers must match.

use std::io::{ErrorKind, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::Value;
use vhost::vhost_user::message::FrontendReq::{self, *};

use super::{Input, MemoryFile, start_disk};
use crate::disk::Disk;
use crate::export::vhost::message::{IS_REPLY, NEEDS_REPLY, VERSION, encode};
use crate::export::vhost::{Backend, LastProcess, PersistedConnection};
use crate::records::{Persistence, RecordStore, Records};

/// Guest memory is one file, of four regions.
const REGION: u64 = 0x8000;
const RINGS: u64 = 3;
/// This follows every message. Its reply shows that the message has been dealt with.
const BARRIER: u32 = GET_QUEUE_NUM as u32;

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
    restart: bool,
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

fn region(input: &mut Input<'_>, number: u64) -> Vec<u8> {
    let start = number * REGION;
    words(&[start, REGION, start, start].map(|field| mostly(input, field)))
}

/// The body and descriptors that `request` calls for, about the ring or region with this `number`.
fn contents(input: &mut Input, request: FrontendReq, number: u64) -> (Vec<u8>, Vec<Descriptor>) {
    let ring = mostly(input, number % RINGS) & 0xffff_ffff;
    let ring_state = |value: u64| words(&[ring | value << 32]);
    let mut descriptors = Vec::new();
    let body = match request {
        SET_FEATURES => {
            let optional = input.one_of(&[1 << 30 | 1 << 29, 1 << 30, 1 << 29, 1 << 30 | 1 << 26]);
            words(&[mostly(input, 1 << 32 | optional)])
        }
        SET_PROTOCOL_FEATURES => words(&[input.one_of(&[0x8209, 0x8201, 0, !0])]),
        SET_LOG_BASE => words(&[0]),
        GET_CONFIG | SET_CONFIG => {
            let fields = [input.below(0x140) as u32, 1 + input.below(100) as u32, 0];
            [fields.map(u32::to_ne_bytes).concat(), vec![0; fields[1] as usize]].concat()
        }
        SET_MEM_TABLE => {
            let count = 1 + input.below(3);
            descriptors = vec![Descriptor::Memory; count as usize];
            let regions = (0..count).flat_map(|number| region(input, number));
            [words(&[count]), regions.collect()].concat()
        }
        ADD_MEM_REG | REM_MEM_REG => {
            // The first region is in every table and the last in none, so these mostly succeed.
            let likely = if request == ADD_MEM_REG { 3 } else { 0 };
            let number = if input.once_in(4) { number } else { likely };
            descriptors.extend((request == ADD_MEM_REG).then_some(Descriptor::Memory));
            [words(&[0]), region(input, number)].concat()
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
            let [table, used, available] = [0, 0x1000, 0x1c00].map(|at| mostly(input, base + at));
            words(&[ring, table, used, available, 0])
        }
        SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR => {
            descriptors.extend((!input.once_in(8)).then_some(Descriptor::Event));
            words(&[if descriptors.is_empty() { ring | 0x100 } else { ring }])
        }
        _ => Vec::new(),
    };
    (body, descriptors)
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
        let memory_byte = input.below(2) as u8;
        let junk = (0..input.below(16)).map(|_| input.byte()).collect();
        let mut script = Self { memory_byte, junk, steps: Vec::new(), is_corrupt: false };
        if !input.once_in(8) {
            script.add(input, &[SET_PROTOCOL_FEATURES, SET_FEATURES, SET_MEM_TABLE], 0);
        }
        while !input.0.is_empty() && script.steps.len() < 100 {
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
            let (code, restart) = (request.into(), manner >= 6);
            let mut step = Step { code, flags, body, descriptors, restart };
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
                let kinds = [Descriptor::Memory, Descriptor::Event, Descriptor::Socket];
                self.descriptors = vec![input.one_of(&kinds); input.one_of(&[0, 1, 1, 2, 40])];
            }
            _ if self.body.is_empty() => {}
            _ => {
                let at = input.below(self.body.len() as u64) as usize;
                self.body[at] = input.byte();
            }
        }
    }
}

/// Holds records as the parent process does.
#[derive(Default)]
struct Parent(Mutex<Records>);

impl Persistence for Parent {
    fn put(&self, key: String, value: Value, fd: Option<BorrowedFd<'_>>) -> Result<()> {
        self.0.lock().0.insert(key, (value, fd.map(|fd| fd.try_clone_to_owned().unwrap())));
        Ok(())
    }

    fn delete(&self, key: String) -> Result<()> {
        self.0.lock().0.retain(|other, _| !Path::new(other).starts_with(&key));
        Ok(())
    }
}

impl Parent {
    fn connection(&self) -> PersistedConnection {
        let mut copy = Records::default();
        for (key, (value, fd)) in &self.0.lock().0 {
            let fd = fd.as_ref().map(|fd| fd.try_clone().unwrap());
            copy.0.insert(key.clone(), (value.clone(), fd));
        }
        PersistedConnection::take(&mut copy).expect("an open connection is on record")
    }
}

struct FrontEnd {
    stream: UnixStream,
    memory: MemoryFile,
}

impl FrontEnd {
    /// A back end that has hung up is noticed by the next [`Self::receive`].
    fn send(&self, bytes: &[u8], descriptors: &[Descriptor]) {
        let open = |descriptor: &Descriptor| match descriptor {
            Descriptor::Memory => self.memory.0.try_clone().unwrap().into(),
            Descriptor::Event => eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
            Descriptor::Socket => UnixStream::pair().unwrap().0.into(),
        };
        let fds: Vec<OwnedFd> = descriptors.iter().map(open).collect();
        let fds: Vec<_> = fds.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&fds));
        }
        let _ = sendmsg(&self.stream, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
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
    fn exchange(&self, step: &Step) -> (Option<Vec<u8>>, bool) {
        self.send(&encode(step.code, step.flags, &step.body), &step.descriptors);
        self.send(&encode(BARRIER, VERSION, &[]), &[]);
        let Some((code, body)) = self.receive() else { return (None, false) };
        if code != step.code {
            assert_eq!(code, BARRIER, "a reply answers its message");
            return (None, true);
        }
        let next = self.receive().map(|(code, _)| code);
        assert!(next.is_none_or(|code| code == BARRIER), "a message has one reply");
        (Some(body), next.is_some())
    }
}

/// Returns the reply to each message, up to the one at which the back end hung up.
fn run_script(disk: &Arc<Disk>, script: &Script, with_restarts: bool) -> Vec<Option<Vec<u8>>> {
    let (stream, theirs) = UnixStream::pair().unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let memory = MemoryFile::new(&[script.memory_byte; 4 * REGION as usize]);
    let (front_end, parent) = (FrontEnd { stream, memory }, Arc::new(Parent::default()));
    let new_backend = || {
        Backend::new(disk.clone(), None, &mut Records::default(), RecordStore::new(parent.clone()))
            .unwrap()
    };
    let mut backend = new_backend();
    backend.start(Some(theirs)).unwrap();
    let mut replies = Vec::new();
    for step in &script.steps {
        if with_restarts && step.restart {
            Backend::detach_all([&backend].into_iter());
            backend = new_backend();
            backend.resume(parent.connection(), LastProcess::Killed).unwrap();
            assert!(backend.client().is_some(), "a connection resumes between any two messages");
        }
        let (reply, is_open) = front_end.exchange(step);
        replies.push(reply);
        if !is_open {
            break;
        }
    }
    front_end.send(&script.junk, &[]);
    drop(front_end);
    backend.hang_up();
    assert_eq!(parent.0.lock().0.keys().next(), None, "a record outlives its connection");
    replies
}

/// Protocol messages: each is answered or ends the connection, and a restart changes no answer.
pub fn messages(input: &[u8]) {
    static DISK: LazyLock<Mutex<Arc<Disk>>> = LazyLock::new(|| Mutex::new(start_disk(&["ram"])));
    let (disk, script) = (DISK.lock(), Script::read(&mut Input(input)));
    let [undisturbed, restarted] =
        [false, true].map(|restarts| run_script(&disk, &script, restarts));
    assert!(script.is_corrupt || undisturbed == restarted, "{undisturbed:?}\n{restarted:?}");
}
