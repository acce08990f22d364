//! The end of a disk, and of the daemon. Either is undone if an image cannot be saved.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::contents;
use super::served::ServedDisk;
use super::server::Server;
use super::stow::Plan;
use crate::api::link::{DISKS_STOWED, News, STOW_KEY};
use crate::device::Spec;
use crate::disk::{Action, Force, Occupied};
use crate::sys::{process, runtime_folder, state_folder};

/// How often a shutdown cancels the moves and saves that are still running.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// How long clients that are slow to take their answers may hold a shutdown up.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// A front end that has just exited may take this long to be cleaned up after.
const JUST_LEFT: Duration = Duration::from_secs(2);

/// Why the daemon is to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// `stop`, or a signal. It is refused if it would lose data.
    Request,
    /// What would be lost goes to files that the next start finds.
    Stow,
    /// It ends whoever needs the data, and even if a save fails.
    Discard,
    /// The only disk has lost the only front end that it could have, perhaps through this fault.
    ConnectionEnded(Option<&'static str>),
}

/// How far a shutdown has come.
#[derive(Default)]
struct Progress {
    /// The disks that are no longer served, each with what [`ServedDisk::withdraw`] returned.
    withdrawn: Vec<(Arc<ServedDisk>, Option<Occupied>)>,
    /// The disks whose data has gone to the state folder, or is on its way.
    stowed: Vec<Arc<ServedDisk>>,
    /// Those that do not keep the daemon.
    errors: Vec<String>,
}

impl Server {
    /// Saves a disk if it has `--save-on-exit`, wipes it and forgets it. The caller has the
    /// membership lock.
    pub fn remove(&self, served: &ServedDisk, action: Action, force: Force) -> Result<()> {
        // A program that looks after a disk forces a guest off it, but cannot know better than a
        // mirror whether the data is still needed.
        let over_mirrors = if action == Action::RemoveByOwner { Force::No } else { force };
        let turn = served.mirroring.make_way(over_mirrors)?;
        let occupied = served.withdraw(action, force)?;
        served.disk.store.interrupt();
        if let Err(error) = served.save_on_exit(occupied.as_ref()) {
            drop(occupied);
            served.backend.serve()?;
            return Err(error.context("the disk is kept"));
        }
        turn.for_good();
        self.destroy(served, occupied)?;
        log::info!("{}: wiped and removed", served.disk.name());
        Ok(())
    }

    fn destroy(&self, served: &ServedDisk, occupied: Option<Occupied>) -> Result<()> {
        let name = served.disk.name();
        let occupied = occupied.unwrap_or_else(|| served.hang_up());
        self.disks.lock().remove(name);
        served.release(occupied);
        self.delete_records_of(name)?;
        self.change_holds(|holds| {
            holds.forget(name);
            Ok(())
        })
    }

    /// Saves and wipes every disk, calls `farewell`, and ends the daemon. If that would lose data, it
    /// returns why, and every disk is served as before.
    pub fn shut_down(&self, cause: Cause, farewell: impl FnOnce()) -> Result<Infallible> {
        // A second caller would cancel the first one's save.
        static FIRST: Mutex<()> = Mutex::new(());
        let _only = FIRST.lock();
        if cause == Cause::Request {
            // A stop that is going to be refused should cancel no move and no mirror.
            self.await_unneeded(JUST_LEFT)?;
        }
        self.is_stopping.store(true, Relaxed);
        contents::cancel_loads(true);
        let interrupt = || self.all().iter().for_each(|served| served.disk.store.interrupt());
        let _no_restart = loop {
            if let Some(guard) = self.leaving.try_lock_for(INTERRUPT_EVERY) {
                break guard;
            }
            interrupt();
        };
        self.changes.close();
        while !self.changes.wait_for(INTERRUPT_EVERY) {
            interrupt();
        }
        let mut progress = Progress::default();
        match self.secure_all(cause, &mut progress) {
            Ok(()) => self.finish(progress, farewell),
            Err(error) => {
                self.serve_on(progress);
                Err(error)
            }
        }
    }

    /// Sees to it that no data is lost which `cause` does not allow to be.
    fn secure_all(&self, cause: Cause, progress: &mut Progress) -> Result<()> {
        if let Cause::ConnectionEnded(complaint) = cause {
            ensure!(self.all().len() == 1, "a disk has been added");
            progress.errors.extend(complaint.map(String::from));
        }
        let force = if cause == Cause::Request { Force::No } else { Force::Yes };
        for served in self.all().iter().filter(|_| cause == Cause::Discard) {
            if served.backend.vhost().is_some() && served.check_unneeded().is_err() {
                log::warn!(
                    "{}: a guest still needs it, and its data is discarded",
                    served.disk.name()
                );
            }
        }
        // Stowing is slow, and guests run on meanwhile, so it comes before any is paused.
        for served in self.all().into_iter().filter(|_| cause == Cause::Stow) {
            if served.check_unneeded().is_err() {
                self.stow(served, progress)?;
            }
        }
        for served in self.all() {
            let is_stowed = progress.stowed.iter().any(|other| Arc::ptr_eq(other, &served));
            // A disk that neither the gate nor a save can keep is served to the last.
            if !is_stowed && (force == Force::No || served.record.save_on_exit.is_some()) {
                let occupied = served.withdraw(Action::Stop, force)?;
                progress.withdrawn.push((served, occupied));
            }
        }
        for index in 0..progress.withdrawn.len() {
            let (served, occupied) = &progress.withdrawn[index];
            let Err(error) = served.save_on_exit(occupied.as_ref()) else { continue };
            match cause {
                Cause::Discard => progress.errors.push(format!("{error:#}")),
                Cause::Stow => {
                    log::error!("{error:#}");
                    self.stow(served.clone(), progress)?;
                }
                Cause::Request | Cause::ConnectionEnded(_) => bail!(
                    "{error:#}. The daemon serves on, since '{}' is the only copy: mend that and \
                     stop it again, or `save` the disk elsewhere and run `stop --discard`",
                    served.disk.name()
                ),
            }
        }
        Ok(())
    }

    /// Moves a disk's data to the state folder, where it is encrypted.
    fn stow(&self, served: Arc<ServedDisk>, progress: &mut Progress) -> Result<()> {
        let name = served.disk.name();
        let can_come_back = served.record.socket_path.is_some() || served.record.settings.ublk;
        ensure!(can_come_back, "the front end of '{name}' could not connect to the next daemon");
        runtime_folder::check_is_in_memory()?;
        let place = self.pool.open(&Spec::File(state_folder::create()?))?;
        progress.stowed.push(served.clone());
        served.park_until_next_process(&place.spec).with_context(|| format!("'{name}'"))
    }

    fn serve_on(&self, progress: Progress) {
        for (served, occupied) in progress.withdrawn {
            drop(occupied);
            if let Err(error) = served.backend.serve() {
                log::error!("{}: {error:#}", served.disk.name());
            }
        }
        progress.stowed.iter().for_each(|served| self.bring_back(served));
        contents::cancel_loads(false);
        self.is_stopping.store(false, Relaxed);
        self.changes.reopen();
    }

    fn finish(&self, progress: Progress, farewell: impl FnOnce()) -> ! {
        let Progress { withdrawn, stowed, mut errors } = progress;
        let is_stowed =
            |served: &Arc<ServedDisk>| stowed.iter().any(|other| Arc::ptr_eq(other, served));
        // A `status` changes nothing, but its client was promised an answer too.
        self.answers.close();
        self.answers.wait_for(LAST_ANSWERS);
        for (served, occupied) in withdrawn.into_iter().filter(|(served, _)| !is_stowed(served)) {
            let _ = self.destroy(&served, occupied);
        }
        for served in self.all().iter().filter(|served| !is_stowed(served)) {
            let _ = self.destroy(served, None);
        }
        if !stowed.is_empty() {
            self.leave_to_be_stowed(&stowed);
        }
        // The parent reports the last, since a message to it has no room for hundreds.
        let last = errors.pop();
        errors.iter().for_each(|error| log::error!("{error}"));
        self.parent.tell(News::Finished(last));
        farewell();
        process::exit_now(0)
    }

    /// The next process stows the records. They stand still only once this one has ended, and this
    /// one may not open files.
    fn leave_to_be_stowed(&self, disks: &[Arc<ServedDisk>]) -> ! {
        let plan =
            Plan(disks.iter().map(|it| (it.disk.name().into(), it.only_dependent())).collect());
        disks.iter().for_each(|served| served.backend.hang_up());
        let _ = self.record_store.put(STOW_KEY, &plan, None);
        self.parent.tell(News::Leaving(DISKS_STOWED.into()));
        process::exit_now(0)
    }
}
