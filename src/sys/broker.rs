//! Asking the file broker, for a process that has given up file access.
//!
//! `server/broker` is the other end. In any other process there is no broker, and each function
//! that would ask it does the work itself.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::OnceLock;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::socket::Packets;

static BROKER: OnceLock<Packets> = OnceLock::new();

/// What goes over the broker's main socket.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// Comes first, with the file of lasting grants.
    Start,
    /// Comes with a socket for one [`BrokerCall`]. Each gets a thread, since storage may hang.
    Session,
    /// The broker is to look at the parent's next order, and to answer when it has.
    NextOrder,
}

#[derive(Serialize, Deserialize)]
pub enum BrokerCall {
    UnnamedFile(PathBuf),
    MakeStateFolder,
    /// The file that names the guest who depends on the disk at this socket.
    ReadGuestFile(PathBuf),
    WriteGuestFile(PathBuf, serde_json::Value),
    /// Comes with the connection of the client that has sent `reload`.
    OpenConfig,
    OpenImage(PathBuf),
    /// The backing files under a qcow2 image. Each comes in a reply, and a last reply has none.
    OpenBackingFiles(PathBuf),
    OpenForWriting(PathBuf),
    ReadNote(PathBuf),
    ClaimImage(PathBuf),
    SetInUse {
        image: PathBuf,
        is_in_use: bool,
    },
    /// The session's next message is the image's note, and makes the broker commit the image.
    NewImage {
        path: PathBuf,
        is_only_copy: bool,
    },
}

/// An error on its way from the broker.
#[derive(Serialize, Deserialize)]
pub enum BrokerFailure {
    Errno(i32),
    Message(String),
}

/// From now on, files are opened by the broker behind `socket`.
pub fn connect(socket: Packets) {
    let _ = BROKER.set(socket);
}

/// Lets the broker see which files the next order names. Call it before taking that order.
pub fn show_next_order() {
    // Should the broker have gone, the command's own call reports it.
    if let Some(broker) = BROKER.get()
        && broker.send(&Notice::NextOrder, None).is_ok()
    {
        broker.receive_packet::<IgnoredAny>();
    }
}

fn gone() -> io::Error {
    io::Error::other("the daemon's file broker has ended: `restart` starts a new one")
}

pub struct BrokerSession(Packets);

impl BrokerSession {
    /// `None` in a process that opens its own files.
    pub fn open() -> io::Result<Option<Self>> {
        let Some(broker) = BROKER.get() else { return Ok(None) };
        let (ours, theirs) = Packets::pair()?;
        broker.send(&Notice::Session, Some(theirs.0.as_fd())).map_err(|_| gone())?;
        Ok(Some(Self(ours)))
    }

    fn exchange<T: DeserializeOwned>(
        &self,
        message: &impl Serialize,
        fd: Option<BorrowedFd<'_>>,
    ) -> io::Result<(T, Option<OwnedFd>)> {
        self.0.send(message, fd).map_err(|_| gone())?;
        self.next_reply()
    }

    fn next_reply<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        match self.0.receive()?.ok_or_else(gone)? {
            (Ok(value), fd) => Ok((value, fd)),
            (Err(BrokerFailure::Errno(number)), _) => Err(io::Error::from_raw_os_error(number)),
            (Err(BrokerFailure::Message(message)), _) => Err(io::Error::other(message)),
        }
    }

    pub fn ask<T: DeserializeOwned>(&self, message: &impl Serialize) -> io::Result<T> {
        Ok(self.exchange(message, None)?.0)
    }

    pub fn ask_for_file(&self, call: &BrokerCall, fd: Option<BorrowedFd<'_>>) -> io::Result<File> {
        let ((), file) = self.exchange(call, fd)?;
        Ok(file.ok_or_else(gone)?.into())
    }

    pub fn ask_for_files(&self, call: &BrokerCall) -> io::Result<Vec<File>> {
        self.0.send(call, None).map_err(|_| gone())?;
        let mut files = Vec::new();
        while let ((), Some(file)) = self.next_reply()? {
            files.push(file.into());
        }
        Ok(files)
    }
}

impl Drop for BrokerSession {
    /// Waits until the broker has closed its copies of the files, which may hold locks.
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.0.0, rustix::net::Shutdown::Write);
        while self.0.receive_packet::<IgnoredAny>().is_some() {}
    }
}
