//! The file broker: a process that opens files for a serving process that has given up file access.
//!
//! It opens only what the operator has named, and does not take the serving process's word for
//! that. It reads each command from the parent's socket itself, before the serving process takes it.
//! Grants that must outlast a serving process are in a memory file, which the parent hands to each
//! new serving process once, before that process has heard from any guest.
//!
//! The parent could not do this job: an upgrade leaves it old, and the disks are saved when it dies.

mod grants;

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions};
use serde::Serialize;

use self::grants::Grants;
use super::contents::GuestNote;
use super::contents::files::{self, NewImage};
use super::reload;
use crate::api;
use crate::api::link::Order;
use crate::config::Config;
use crate::disk::Mark;
use crate::sys::broker::{Call, Failure, Notice};
use crate::sys::new_file::unnamed_file;
use crate::sys::packet::{Packet, Packets};
use crate::sys::{self, process, spawn, state_folder};

pub use self::grants::{add_lasting_grants, is_exit_image_granted, new_lasting_grants};

/// A broker that is waiting to hear whether it is needed.
pub struct Broker {
    pid: Pid,
    socket: Packets,
}

impl Broker {
    /// Forks it, before this process holds any disk's memory. `calls` comes back, since the broker
    /// must close it: the parent learns from that socket that the serving process has ended.
    ///
    /// # Safety
    /// The process has only one thread.
    pub unsafe fn fork(calls: Packets, orders: &Packets) -> io::Result<(Self, Packets)> {
        let (ours, theirs) = Packets::pair()?;
        // SAFETY: the caller's promise is the one that this needs.
        if let Some(pid) = unsafe { process::fork() }? {
            return Ok((Self { pid, socket: ours }, calls));
        }
        drop((calls, ours));
        if let Err(error) = run(&theirs, orders) {
            log::error!("the file broker has failed: {error:#}");
        }
        process::exit_now(0)
    }

    /// From now on it opens this process's files.
    pub fn employ(self, lasting_grants: OwnedFd) -> io::Result<()> {
        self.socket.send(&Notice::Start, Some(lasting_grants.as_fd()))?;
        sys::broker::connect(self.socket);
        Ok(())
    }

    pub fn dismiss(self) {
        drop(self.socket);
        let _ = rustix::process::waitpid(Some(self.pid), WaitOptions::empty());
    }
}

fn run(socket: &Packets, orders: &Packets) -> Result<()> {
    let _ = rustix::thread::set_name(c"vram-files");
    // A save that it finished on its own could replace a newer one by the next serving process.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::harden()?;
    let Some((Notice::Start, Some(file))) = socket.receive()? else { return Ok(()) };
    let grants = Arc::new(Mutex::new(Grants::read(file.into())?));
    while let Some(Packet { message, fd, .. }) = socket.receive_packet() {
        match (message, fd) {
            (Ok(Notice::NextOrder), _) => {
                note_next_order(orders, &mut grants.lock());
                let _ = socket.send(&(), None);
            }
            (Ok(Notice::Session), Some(session)) => {
                let grants = grants.clone();
                // Without a thread the session is closed, which its caller reports.
                let _ = spawn("session", move || serve(&Packets(session), &grants));
            }
            _ => {}
        }
    }
    Ok(())
}

fn note_next_order(orders: &Packets, grants: &mut Grants) {
    grants.forget_ended_commands();
    if let Some(Packet { message: Ok(Order::Command(request)), fd: Some(client), .. }) =
        orders.peek()
        && let Ok(request) = api::parse(request)
    {
        grants.note_command(request, client.into());
    }
}

fn serve(session: &Packets, grants: &Mutex<Grants>) {
    let Err(error) = answer(session, grants) else { return };
    let errno = error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    let failure = match errno {
        Some(number) if error.chain().count() == 1 => Failure::Errno(number),
        _ => Failure::Message(format!("{error:#}")),
    };
    let _ = session.send(&Err::<(), _>(failure), None);
}

fn reply(session: &Packets, value: impl Serialize, file: Option<&File>) -> Result<()> {
    Ok(session.send(&Ok::<_, Failure>(value), file.map(File::as_fd))?)
}

fn answer(session: &Packets, grants: &Mutex<Grants>) -> Result<()> {
    let Some((call, fd)) = session.receive()? else { return Ok(()) };
    let hand_over = |file: &File| reply(session, (), Some(file));
    match call {
        // Such a file shows nothing, and the serving process cannot name it there, so any folder will do.
        Call::UnnamedFile(folder) => hand_over(&unnamed_file(&folder)?),
        Call::MakeStateFolder => reply(session, state_folder::create()?, None),
        Call::ReadMark(socket) => reply(session, Mark::read(&socket)?, None),
        Call::WriteMark(socket, mark) => {
            reply(session, Mark::write(&socket, serde_json::from_value(mark)?)?, None)
        }
        Call::OpenConfig => hand_over(&open_config(&fd.context("no client came")?.into(), grants)?),
        Call::OpenImage(path) => {
            grants.lock().check_read(&path)?;
            hand_over(&files::open(&path)?)
        }
        Call::ReadNote(image) => {
            grants.lock().check_read(&image)?;
            reply(session, GuestNote::beside(&image)?, None)
        }
        Call::ClaimImage(path) => {
            grants.lock().check_replace(&path)?;
            hand_over(&files::claim(&path)?)
        }
        Call::MarkInUse { image, is_in_use } => {
            grants.lock().check_replace(&image)?;
            files::mark_in_use(&image, is_in_use)?;
            reply(session, (), None)
        }
        Call::NewImage { path, is_only_copy } => {
            grants.lock().check_replace(&path)?;
            let image = NewImage::create(&path, is_only_copy)?;
            hand_over(image.file())?;
            let Some((description, _)) = session.receive()? else { return Ok(()) };
            image.commit(description)?;
            reply(session, (), None)
        }
    }
}

/// Opens the file of the `reload` that `client` has sent, and grants the images that the file names.
fn open_config(client: &UnixStream, grants: &Mutex<Grants>) -> Result<File> {
    let command = grants.lock().reload_of(client)?;
    let mut file = reload::open_config(&command.path, command.attached, client)?;
    // The serving process reads the file too, and reports what is wrong with it.
    if let Ok(config) = Config::read_from(file.try_clone()?, &command.path) {
        grants.lock().note_config(client, &config);
    }
    file.rewind()?;
    Ok(file)
}
