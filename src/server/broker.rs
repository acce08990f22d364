//! The file broker: a process that opens files for a serving process that has given up file access.
//!
//! It opens only what the operator has named, which is called a *grant*, and does not take the
//! serving process's word for that. It reads each command from the parent's socket itself, before
//! the serving process takes it. Grants that must outlast a serving process are in a memory file,
//! which the parent gives to each new serving process once, before that has heard from any guest.
//!
//! The parent could not do this job: an upgrade may leave it old, and disks are saved when it dies.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::fs::{OFlags, fstat};
use rustix::process::{Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};

use super::opening;
use super::saving::{self, NewImage};
use crate::api::link::Order;
use crate::api::{self, GuestNote, Request};
use crate::config::{Config, DiskConfig};
use crate::disk::DependentGuest;
use crate::sys::broker::{BrokerCall, BrokerFailure, BrokerSession, Notice};
use crate::sys::file::unnamed_file;
use crate::sys::socket::{Packet, Packets};
use crate::sys::{self, folders, memory_file, open_without_waiting, process, spawn};
use crate::text::quote::shown;

/// A broker that is waiting to hear whether it is needed.
pub struct Broker {
    pid: Pid,
    socket: Packets,
}

impl Broker {
    /// Forks, before this process holds any disk's memory. `calls` comes back, since the broker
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

    /// Has the broker open this process's files.
    pub fn employ(self, lasting_grants: File) -> io::Result<()> {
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
    // A save that the broker finished alone could replace a newer one by the next serving process.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::harden()?;
    let Some((Notice::Start, Some(file))) = socket.receive()? else { return Ok(()) };
    let grants = Arc::new(Mutex::new(Grants::read(&file.into())?));
    while let Some(Packet { message, fd, .. }) = socket.receive_packet() {
        match (message, fd) {
            (Ok(Notice::NextOrder), _) => {
                grants.lock().note_next_order(orders);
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

fn serve(session: &Packets, grants: &Mutex<Grants>) {
    let Err(error) = answer(session, grants) else { return };
    let errno = error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
    let failure = match errno {
        Some(number) if error.chain().count() == 1 => BrokerFailure::Errno(number),
        _ => BrokerFailure::Message(format!("{error:#}")),
    };
    let _ = session.send(&Err::<(), _>(failure), None);
}

fn reply(session: &Packets, value: impl Serialize, file: Option<&File>) -> Result<()> {
    Ok(session.send(&Ok::<_, BrokerFailure>(value), file.map(File::as_fd))?)
}

fn answer(session: &Packets, grants: &Mutex<Grants>) -> Result<()> {
    let Some((call, fd)) = session.receive()? else { return Ok(()) };
    let send_file = |file: &File| reply(session, (), Some(file));
    match call {
        // Such a file reveals nothing and cannot be given a name, so any folder will do.
        BrokerCall::UnnamedFile(folder) => send_file(&unnamed_file(&folder)?),
        BrokerCall::MakeStateFolder => reply(session, folders::create_state()?, None),
        BrokerCall::ReadGuestFile(socket) => reply(session, DependentGuest::read(&socket)?, None),
        BrokerCall::WriteGuestFile(socket, guest) => {
            reply(session, DependentGuest::write(&socket, serde_json::from_value(guest)?)?, None)
        }
        BrokerCall::OpenConfig => {
            send_file(&open_and_grant_config(&fd.context("no client came")?.into(), grants)?)
        }
        BrokerCall::OpenImage(path) => {
            grants.lock().check_read(&path)?;
            send_file(&saving::open_image(&path)?)
        }
        BrokerCall::OpenBackingFiles(image) => {
            grants.lock().check_read(&image)?;
            let trusts_names = grants.lock().has(&Grant::TrustNames(image.clone()));
            opening::backing_files_of(&image, trusts_names)?.iter().try_for_each(send_file)?;
            reply(session, (), None)
        }
        BrokerCall::OpenForWriting(path) => {
            ensure!(grants.lock().has(&Grant::Backing(path.clone())), not_named(&path));
            send_file(&opening::open_for_writing(&path)?)
        }
        BrokerCall::ReadNote(image) => {
            grants.lock().check_read(&image)?;
            reply(session, GuestNote::beside(&image)?, None)
        }
        BrokerCall::ClaimImage(path) => {
            grants.lock().check_replace(&path)?;
            send_file(&saving::claim(&path)?)
        }
        BrokerCall::SetInUse { image, is_in_use } => {
            grants.lock().check_replace(&image)?;
            saving::set_in_use(&image, is_in_use)?;
            reply(session, (), None)
        }
        BrokerCall::NewImage { path, is_only_copy } => {
            grants.lock().check_replace(&path)?;
            let image = NewImage::create(&path, is_only_copy)?;
            send_file(image.file())?;
            let Some((description, _)) = session.receive()? else { return Ok(()) };
            image.commit(description)?;
            reply(session, (), None)
        }
    }
}

/// Opens the file at `path` for a `reload`, or gets it from `client` if that has `attached` it.
pub fn open_config(path: &Path, attached: bool, client: &UnixStream) -> Result<File> {
    if let Some(broker) = BrokerSession::open()? {
        return Ok(broker.ask_for_file(&BrokerCall::OpenConfig, Some(client.as_fd()))?);
    }
    let open = || open_without_waiting(path).with_context(|| shown(path));
    let file = if attached { api::fetch_file(client)? } else { open()? };
    // Reading a pipe could take for ever, and a shutdown waits for this command.
    ensure!(file.metadata()?.is_file(), "{} is not an ordinary file", shown(path));
    Ok(file)
}

/// Opens the file of the `reload` that `client` has sent, and grants the images that it names.
fn open_and_grant_config(client: &UnixStream, grants: &Mutex<Grants>) -> Result<File> {
    let reload = grants.lock().command_of(client).and_then(|command| command.reload.clone());
    let Reload { path, attached, dry_run } = reload.context("no `reload` is running")?;
    let mut file = open_config(&path, attached, client)?;
    // The serving process reads the file too, and reports what is wrong with it.
    if !dry_run
        && let Ok(config) = Config::read_from(file.try_clone()?, &path)
        && let Some(command) = grants.lock().command_of(client)
    {
        command.grants = config.disk.iter().flat_map(grants_for).collect();
    }
    file.rewind()?;
    Ok(file)
}

/// A right to a file. Later releases read the lasting grants, so no variant may change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grant {
    /// The file that the daemon was started with.
    Config(PathBuf),
    Load(PathBuf),
    /// The backing files of this image may be in any folder.
    TrustNames(PathBuf),
    /// The file of `--backing`, which a guest writes to.
    Backing(PathBuf),
    Save(PathBuf),
    /// This grant becomes lasting when it is first used, since the disk is saved at any later time.
    SaveOnExit(PathBuf),
}

fn grants_for(disk: &DiskConfig) -> impl Iterator<Item = Grant> + use<> {
    let image = disk.image().map(Path::to_owned);
    let grants = [
        image.clone().map(Grant::Load),
        image.filter(|_| disk.trust_backing_names).map(Grant::TrustNames),
        disk.backing.clone().filter(|_| disk.writes_backing_file()).map(Grant::Backing),
        disk.save_on_exit.clone().map(Grant::SaveOnExit),
    ];
    grants.into_iter().flatten()
}

fn not_named(image: &Path) -> String {
    format!("neither the settings nor a running command name {}", shown(image))
}

/// Makes the memory file of the grants that outlast a serving process, with one on each line.
pub fn new_lasting_grants() -> Result<File> {
    let file = memory_file::create("vram-grants", 0)?;
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

/// Grants the files that a start has named, in the memory file of lasting grants.
pub fn add_lasting_grants(file: &File, disks: &[DiskConfig], config: Option<&Path>) -> Result<()> {
    let mut known = Grants::read(file)?;
    let config = config.map(|path| Grant::Config(path.into()));
    disks.iter().flat_map(grants_for).chain(config).try_for_each(|grant| known.make_lasting(grant))
}

/// A `reload` that is running.
#[derive(Clone)]
struct Reload {
    path: PathBuf,
    attached: bool,
    dry_run: bool,
}

/// A command that names files. Its grants end with its connection.
struct Command {
    client: UnixStream,
    grants: Vec<Grant>,
    reload: Option<Reload>,
}

pub struct Grants {
    file: File,
    lasting: Vec<Grant>,
    commands: Vec<Command>,
}

impl Grants {
    pub fn read(file: &File) -> Result<Self> {
        let mut text = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut text, 0)?;
        let lines = text.split(|&byte| byte == b'\n');
        let lasting = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        Ok(Self { file: file.try_clone()?, lasting, commands: Vec::new() })
    }

    pub fn is_lasting(&self, grant: &Grant) -> bool {
        self.lasting.contains(grant)
    }

    pub fn make_lasting(&mut self, grant: Grant) -> Result<()> {
        if !self.is_lasting(&grant) {
            self.file.write_all((serde_json::to_string(&grant)? + "\n").as_bytes())?;
            self.lasting.push(grant);
        }
        Ok(())
    }

    /// Forgets the commands that have ended, and grants what the unread order names.
    fn note_next_order(&mut self, orders: &Packets) {
        self.commands.retain(|command| !api::is_gone(&command.client));
        if let Some(Packet { message, fd: Some(client), .. }) = orders.peek()
            && let Ok(Order::Command(request)) = message
            && let Ok(request) = api::parse(request)
        {
            self.note_command(request, client.into());
        }
    }

    fn note_command(&mut self, request: Request, client: UnixStream) {
        let (grants, reload) = match request {
            Request::Add { mut disk, attached, .. } => {
                if attached {
                    (disk.load, disk.base, disk.backing) = (None, None, None);
                }
                (grants_for(&disk).collect(), None)
            }
            Request::Save { file, attached: false, .. } => (vec![Grant::Save(file)], None),
            Request::Reload { config, attached, dry_run, .. } => {
                let own = self.lasting.iter().rev().find_map(|grant| match grant {
                    Grant::Config(path) => Some(path.clone()),
                    _ => None,
                });
                (Vec::new(), config.or(own).map(|path| Reload { path, attached, dry_run }))
            }
            _ => return,
        };
        self.commands.push(Command { client, grants, reload });
    }

    fn command_of(&mut self, client: &UnixStream) -> Option<&mut Command> {
        let identity = |it: &UnixStream| fstat(it).ok().map(|it| (it.st_dev, it.st_ino));
        let wanted = identity(client)?;
        self.commands.iter_mut().find(|command| identity(&command.client) == Some(wanted))
    }

    fn has(&self, grant: &Grant) -> bool {
        let grants_it = |it: &Command| it.grants.contains(grant) && !api::is_gone(&it.client);
        self.is_lasting(grant) || self.commands.iter().any(grants_it)
    }

    fn check_read(&mut self, image: &Path) -> Result<()> {
        if self.has(&Grant::Load(image.into())) { Ok(()) } else { self.check_replace(image) }
    }

    fn check_replace(&mut self, image: &Path) -> Result<()> {
        let on_exit = Grant::SaveOnExit(image.into());
        if self.has(&on_exit) {
            return self.make_lasting(on_exit);
        }
        ensure!(self.has(&Grant::Save(image.into())), not_named(image));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_grant_is_for_its_purpose_and_only_that_of_save_on_exit_outlasts_its_command() {
        let file = new_lasting_grants().unwrap();
        let mut grants = Grants::read(&file).unwrap();
        let mut begin = |request| {
            let (client, connection) = UnixStream::pair().unwrap();
            grants.note_command(api::parse(request).unwrap(), connection);
            client
        };
        let clients = [
            begin(json!({"command": "add", "disk": {"load": "base", "save-on-exit": "own"}})),
            begin(json!({"command": "save", "file": "copy"})),
            begin(json!({"command": "save", "file": "attached", "attached": true})),
        ];
        let rights = |grants: &mut Grants| {
            ["base", "own", "copy", "attached"]
                .map(Path::new)
                .map(|path| (grants.check_read(path).is_ok(), grants.check_replace(path).is_ok()))
        };
        let (none, all) = ((false, false), (true, true));
        assert_eq!(rights(&mut grants), [(true, false), all, all, none]);
        clients.iter().for_each(|client| client.shutdown(std::net::Shutdown::Both).unwrap());
        assert_eq!(rights(&mut grants), [none, all, none, none]);
        assert_eq!(rights(&mut Grants::read(&file).unwrap()), [none, all, none, none]);
    }
}
