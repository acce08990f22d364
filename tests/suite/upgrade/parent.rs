//! Plays the parent process of the last release to a real serving process.
//!
//! The messages are spelled out here and not taken from the daemon's code, because a parent that
//! is already running never learns new ones.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde_json::{Value, json};

use crate::support::PATIENCE;

/// Each record's value and descriptor, by its key.
pub type Records = BTreeMap<String, (Value, Option<OwnedFd>)>;

/// Where the socket that is kept under `key` listens, whatever path was asked for.
pub fn socket_path(folder: &Path, key: &str) -> PathBuf {
    // Format 1 names a disk after its socket.
    folder.join(key.trim_start_matches("disk/").replace("/socket", ".sock"))
}

pub fn listen(folder: &Path, key: &str) -> OwnedFd {
    UnixListener::bind(socket_path(folder, key)).unwrap().into()
}

fn send(socket: &OwnedFd, message: Value, fd: Option<&OwnedFd>) {
    let fd = fd.map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let text = message.to_string();
    // The process may have been killed, which the next `receive` shows.
    let _ = rustix::net::sendmsg(
        socket,
        &[IoSlice::new(text.as_bytes())],
        &mut control,
        SendFlags::NOSIGNAL,
    );
}

/// `None` once the process has gone.
fn receive(socket: &OwnedFd) -> Option<(Value, Option<OwnedFd>)> {
    let mut bytes = vec![0; 128 << 10];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(&mut bytes)];
    let received = rustix::net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
    let len = received.ok().map(|it| it.bytes).filter(|&len| len > 0)?;
    let fd = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut fds)) => fds.next(),
        _ => None,
    };
    Some((serde_json::from_slice(&bytes[..len]).unwrap(), fd))
}

/// Answers calls until the process has gone. What it tells goes to `news`.
fn keep(calls: &OwnedFd, mut records: Records, folder: &Path, news: &Sender<Value>) -> Records {
    let key_of = |call: &Value| call["key"].as_str().unwrap().to_owned();
    while let Some((call, fd)) = receive(calls) {
        let mut answer_fd = None;
        if call == "records" {
            for (key, (value, fd)) in &records {
                send(calls, json!({"record": {"key": key, "value": value}}), fd.as_ref());
            }
        } else if let Some(put) = call.get("put") {
            records.insert(key_of(put), (put["value"].clone(), fd));
        } else if let Some(key) = call.get("delete").map(key_of) {
            records.retain(|other, _| *other != key && !other.starts_with(&format!("{key}/")));
        } else if let Some(key) = call.get("listen").map(key_of) {
            let socket = listen(folder, &key);
            answer_fd = Some(socket.try_clone().unwrap());
            records.insert(key, (Value::Null, Some(socket)));
        } else if call["tell"].get("introducing").is_none() {
            let known = ["ready", "leaving", "staying", "finished"];
            assert!(known.iter().any(|it| call["tell"].get(it).is_some()), "unknown call: {call}");
            let _ = news.send(call["tell"].clone());
        }
        send(calls, json!("done"), answer_fd.as_ref());
    }
    records
}

pub struct ServingProcess {
    process: Child,
    orders: OwnedFd,
    record_thread: JoinHandle<Records>,
}

impl ServingProcess {
    /// Starts `binary` on `records`, and waits until it serves. New sockets go into `folder`.
    pub fn start(binary: &Path, records: Records, folder: &Path) -> Self {
        let pair = || {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            rustix::net::socketpair(family, kind, SocketFlags::CLOEXEC, None).unwrap()
        };
        let (calls, their_calls) = pair();
        let (orders, their_orders) = pair();
        // Standard input and output are the simplest descriptors to pass on.
        let process = Command::new(binary)
            .args(["serving-process", "0", "1"])
            .stdin(their_calls)
            .stdout(their_orders)
            .spawn()
            .unwrap();
        let (news, inbox) = channel();
        let folder = folder.to_owned();
        let record_thread = std::thread::spawn(move || keep(&calls, records, &folder, &news));
        let told = inbox.recv_timeout(PATIENCE).unwrap();
        assert!(told.get("ready").is_some(), "{told}");
        Self { process, orders, record_thread }
    }

    /// Passes a control request on, and returns its result.
    #[track_caller]
    pub fn command(&self, request: Value) -> Value {
        let (client, theirs) = UnixStream::pair().unwrap();
        send(&self.orders, json!({"command": request}), Some(&theirs.into()));
        let last_line = BufReader::new(client).lines().last().unwrap().unwrap();
        let mut reply: Value = serde_json::from_str(&last_line).unwrap();
        assert!(reply.get("ok").is_some(), "{reply}");
        reply["ok"].take()
    }

    /// Returns what it left on record.
    pub fn kill(mut self) -> Records {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.record_thread.join().unwrap()
    }
}
