//! What the control commands do.

use std::cell::Cell;
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::opening::OpenedImage;
use super::park_requests::USER;
use super::served::{ServedDisk, Start};
use super::state::Server;
use super::{broker, membership, own_disks, parking, reload, saving, status};
use crate::api::{
    self, ErrorCode, HandOverAction, HandedOver, Request, Resized, Response, Streamed, invalid,
};
use crate::config::Config;
use crate::device::catalog;
use crate::disk::{Action, Force, Limits, Process, Reservation};
use crate::image::chain::MOST_BACKING_FILES;
use crate::mirror::{MirrorStatus, Pipe, Stage};
use crate::sharing::SharingSettings;
use crate::sys::socket;
use crate::text::amount::Amount;
use crate::text::quote::shown;
use crate::text::size::Size;

/// How long a guest that arrives before its data waits, unless `receive` says otherwise. It is time
/// enough to run `mirror` again, and where Linux begins to report tasks as hung.
const USUAL_WAIT_SECONDS: u32 = 120;

const DONE: Response = Response::Done {};

pub fn execute(server: &Server, request: Request, client: &UnixStream) -> Result<Response> {
    own_disks::check_request(server, &request)?;
    let report = &api::progress_to(client);
    let fetch = |attached: bool| attached.then(|| api::fetch_file(client)).transpose();
    let one = |disk: Option<String>| server.one(disk.as_deref());
    let client_process = || Process::with_id(socket::peer_pid(client));
    match request {
        Request::Status {} => Ok(Response::Status(status::of_daemon(server))),
        Request::List {} => Ok(Response::Disks(status::of_daemon(server).disks)),
        Request::Add { mut disk, owner, attached, note, backing_files, while_client_lives } => {
            let is_exported = disk.socket_path.is_some() || disk.ublk;
            ensure!(is_exported, invalid("the disk needs a socket-path, or ublk"));
            server.changeable.lock().defaults.apply(&mut disk);
            ensure!(backing_files <= MOST_BACKING_FILES, invalid("too many files are attached"));
            let file = fetch(attached)?;
            let backing_files =
                (0..backing_files).map(|_| api::fetch_file(client)).collect::<Result<_>>()?;
            let image = file.map(|file| OpenedImage { file, note, backing_files });
            let ends_with = client_process().filter(|_| while_client_lives);
            let start = Start { owner, ends_with, image, ..Start::default() };
            let served = membership::add(server, &disk, start)?;
            log::info!("{}: added, with {}", served.name(), Size(served.disk.store.size()));
            Ok(Response::Disk(Box::new(status::of_disk(server, &served))))
        }
        Request::Remove { disk, force, owner } => {
            let _membership = server.lock_membership()?;
            let served = one(Some(disk));
            if owner.is_some() && !served.as_ref().is_ok_and(|it| it.spec.owner == owner) {
                return Ok(DONE);
            }
            let action = if owner.is_some() { Action::RemoveByOwner } else { Action::Remove };
            membership::remove(server, &*served?, action, force.into()).map(|()| DONE)
        }
        Request::Move { disk, from, to } => {
            let disks = server.some(disk.as_deref())?;
            parking::move_between(server, &disks, &from, &to, report).map(Response::Moved)
        }
        Request::Park { disk, to, hold, while_client_lives } => {
            let process = client_process().filter(|_| while_client_lives);
            let name = hold.as_deref().unwrap_or(USER);
            parking::park(server, name, disk.as_deref(), to, process, report).map(Response::Moved)
        }
        Request::Unpark { disk, hold } => {
            let name = hold.as_deref().unwrap_or(USER);
            parking::unpark(server, name, disk.as_deref(), report).map(Response::Moved)
        }
        Request::ParkingCost {} => Ok(Response::ParkingCost(parking::cost(server))),
        Request::Save { disk, file, attached } => {
            let ServedDisk { disk, exit_image, .. } = &*one(disk)?;
            saving::save(disk, exit_image, &file, fetch(attached)?, report).map(Response::Saved)
        }
        Request::Mirror { disk, run } => Stream { server, client }.send(&*one(disk)?, run),
        Request::CancelMirror { disk } => one(disk)?.mirroring.cancel().map(|()| DONE),
        Request::Receive { disk, wait, force } => {
            let wait = Duration::from_secs(wait.unwrap_or(USUAL_WAIT_SECONDS).into());
            Stream { server, client }.receive(&*one(disk)?, wait, force.into())
        }
        Request::HandOver { disk, action } => {
            // A disk that is being removed must get no new records, since its name may be reused.
            let _membership = server.lock_membership()?;
            change_reservation(&*one(disk)?, action).map(Response::HandedOver)
        }
        Request::Wipe { disk, force } => {
            let served = one(disk)?;
            served.wipe(force.into())?;
            log::info!("{}: wiped", served.name());
            Ok(DONE)
        }
        Request::Limit { disk, max_iops, max_bandwidth, memory_limit } => {
            let _membership = server.lock_membership()?;
            let served = one(disk)?;
            if let Some(limit) = memory_limit {
                served.disk.store.raise_memory_limit(in_bytes(limit, &served)?.0)?;
            }
            let old = served.disk.limiter.get();
            let bandwidth = max_bandwidth.map_or(old.bandwidth, |it| it.0);
            let limits = Limits { iops: max_iops.unwrap_or(old.iops), bandwidth };
            served.set_limits(limits).map(|()| Response::Limits(limits))
        }
        Request::LimitCards { keep_free, vram_limit, yield_to_compute } => {
            let new = SharingSettings { keep_free, vram_limit, yield_to_compute };
            parking::limit_cards(server, new, report).map(Response::Cards)
        }
        Request::Resize { disk, size } => {
            let served = one(disk)?;
            let size = in_bytes(size, &served)?;
            served.resize(size)?;
            Ok(Response::Resized(Resized { disk: served.name().into(), bytes: size }))
        }
        Request::Reload { config, attached, dry_run } => {
            let Some(path) = config.or(server.at_start.config_file.clone()) else {
                let why = "the daemon knows of no config file: name one with --config";
                bail!(ErrorCode::NoConfigFile.error(why));
            };
            let config = Config::read_from(broker::open_config(&path, attached, client)?, &path)?;
            config.validate_changeable().with_context(|| shown(&path))?;
            Ok(Response::Reloaded(reload::reload(server, &config, dry_run)))
        }
        Request::ExpectStop { manner } => {
            server.stop.lock().expected = Some(manner);
            Ok(DONE)
        }
        Request::Stop { .. } => bail!("a stop is not carried out among other commands"),
        Request::Restart { .. } => bail!("only the parent process can restart"),
    }
}

fn in_bytes(amount: Amount, served: &ServedDisk) -> Result<Size> {
    amount.of(|| catalog::total_memory(&served.spec.layout.devices))
}

/// Reserves a disk's contents for a guest that will be back in another process, or ends that.
fn change_reservation(served: &ServedDisk, action: HandOverAction) -> Result<HandedOver> {
    let disk = &served.disk;
    let mut was_wiped = false;
    match action {
        HandOverAction::Announce => {
            disk.reserve(Reservation::Once)?;
            log::info!("{}: it is reserved for its guest", disk.name());
        }
        HandOverAction::Always => disk.reserve(Reservation::Always)?,
        HandOverAction::Cancel => {
            was_wiped = disk.cancel_reservations()?;
            served.mirroring.stop_unneeded_tracking();
            log::info!("{}: its contents are no longer kept for an absent guest", disk.name());
        }
        HandOverAction::Show => {}
    }
    Ok(HandedOver { claims: disk.ownership_status(), was_wiped })
}

/// One end of a live migration's stream.
struct Stream<'a> {
    server: &'a Server,
    client: &'a UnixStream,
}

impl Stream<'_> {
    fn fetch_pipe(&self) -> Result<Pipe> {
        Pipe::new(api::fetch_file(self.client)?, api::fetch_file(self.client)?)
    }

    /// A stream can last for hours, so it must end for whatever would otherwise wait for it.
    fn check_may_go_on(&self) -> Result<()> {
        ensure!(!self.server.changes.is_closed(), "the serving process is leaving");
        ensure!(!api::is_gone(self.client), "its command has been stopped");
        Ok(())
    }

    /// A stream that ends because this process is leaving has not failed: the next one carries on.
    fn reply(&self, outcome: Result<()>) -> Result<Response> {
        match outcome {
            Err(error) if !self.server.changes.is_closed() => Err(error),
            outcome => Ok(Response::Streamed(Streamed { finished: outcome.is_ok() })),
        }
    }

    fn send(&self, served: &ServedDisk, run: Option<NonZeroU64>) -> Result<Response> {
        let (name, size) = (served.name(), served.disk.store.size());
        let progress = api::progress_to(self.client);
        let (most_done, told) = (Cell::new(0), Cell::new(Stage::Connecting));
        let watcher = |MirrorStatus { stage, bytes_left }| {
            if stage == Stage::Copying {
                // What the guest writes meanwhile does not turn the first copy's progress back.
                most_done.set(most_done.get().max(size.saturating_sub(bytes_left)));
                progress(most_done.get(), size);
            }
            let is_news = stage != told.get() && api::tell_stage(self.client, stage);
            if is_news && told.replace(stage) == Stage::Connecting {
                log::info!("{name}: is being mirrored");
            }
            self.check_may_go_on()
        };
        let sent = served.mirroring.send(self.fetch_pipe()?, run, &watcher);
        self.reply(sent.inspect(|()| log::info!("{name}: its mirror is whole and confirmed")))
            .inspect_err(|error| log::warn!("{name}: its mirror has ended early: {error:#}"))
    }

    fn receive(&self, served: &ServedDisk, wait: Duration, force: Force) -> Result<Response> {
        let (name, mut pipe) = (served.name(), self.fetch_pipe()?);
        let received =
            served.mirroring.receive(&mut pipe, wait, force, &|_| self.check_may_go_on());
        let received = received.inspect(|()| log::info!("{name}: has been received whole"));
        self.reply(received).inspect_err(|error| {
            log::warn!("{name}: cannot receive a mirror: {error:#}");
            pipe.refuse(error);
        })
    }
}
