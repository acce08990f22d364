//! The end of a disk, and of the daemon. Either is undone if an image cannot be saved.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;

use super::contents;
use super::link::News;
use super::served::Served;
use super::server::Server;
use crate::disk::{Action, Force, Occupied};
use crate::sys::process;

/// How often a shutdown cancels the moves and saves that are still running.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// How long clients that are slow to take their answers may hold a shutdown up.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

/// Why the daemon is to end.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// It does not wait for guests, but does for a save that fails.
    Signal,
    /// `stop`. With force it ends even if a save fails.
    Command(Force),
    /// The only disk has lost the only front end that it could have, perhaps through this fault.
    ConnectionEnded(Option<&'static str>),
}

/// The disks that a shutdown has stopped serving, each with what [`Served::withdraw`] returned.
type Withdrawn = Vec<(Arc<Served>, Option<Occupied>)>;

impl Server {
    /// Saves a disk if it has `--save-on-exit`, wipes it and forgets it. The caller has the
    /// membership lock.
    pub fn remove(&self, served: &Served, action: Action, force: Force) -> Result<()> {
        // A program that looks after a disk forces a guest off it, but cannot know better than a
        // mirror whether the data is still needed.
        let over_mirrors = if action == Action::RemoveByOwner { Force::No } else { force };
        let turn = served.mirroring.make_way(over_mirrors)?;
        let occupied = served.withdraw(action, force)?;
        served.disk.volume.interrupt();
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

    fn destroy(&self, served: &Served, occupied: Option<Occupied>) -> Result<()> {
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
        if cause == Cause::Command(Force::No) {
            // A stop that is going to be refused should cancel no move and no mirror.
            self.all().iter().try_for_each(|served| check_stoppable(served))?;
        }
        self.is_stopping.store(true, Relaxed);
        contents::cancel_loads(true);
        let interrupt = || self.all().iter().for_each(|served| served.disk.volume.interrupt());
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
        let mut withdrawn = Withdrawn::new();
        match self.save_all(cause, &mut withdrawn) {
            Ok(errors) => self.finish(withdrawn, errors, farewell),
            Err(error) => {
                self.serve_on(withdrawn);
                Err(error)
            }
        }
    }

    /// Stops serving the disks, and saves them. Returns the errors that do not keep the daemon.
    fn save_all(&self, cause: Cause, withdrawn: &mut Withdrawn) -> Result<Vec<String>> {
        let mut errors = Vec::new();
        if let Cause::ConnectionEnded(complaint) = cause {
            ensure!(self.all().len() == 1, "a disk has been added");
            errors.extend(complaint.map(String::from));
        }
        let force = if cause == Cause::Command(Force::No) { Force::No } else { Force::Yes };
        for served in self.all() {
            // A disk that neither the gate nor a save can keep is served to the last.
            if force == Force::No || served.record.save_on_exit.is_some() {
                let occupied = served.withdraw(Action::Stop, force)?;
                withdrawn.push((served, occupied));
            }
        }
        for (served, occupied) in withdrawn {
            match served.save_on_exit(occupied.as_ref()) {
                Ok(()) => {}
                Err(error) if cause == Cause::Command(Force::Yes) => {
                    errors.push(format!("{error:#}"))
                }
                Err(error) => bail!(
                    "{error:#}. The daemon serves on, since '{}' is the only copy: mend that and \
                     stop it again, or `save` the disk elsewhere and run `stop --discard`",
                    served.disk.name()
                ),
            }
        }
        Ok(errors)
    }

    fn serve_on(&self, withdrawn: Withdrawn) {
        for (served, occupied) in withdrawn {
            drop(occupied);
            if let Err(error) = served.backend.serve() {
                log::error!("{}: {error:#}", served.disk.name());
            }
        }
        contents::cancel_loads(false);
        self.is_stopping.store(false, Relaxed);
        self.changes.reopen();
    }

    fn finish(&self, withdrawn: Withdrawn, mut errors: Vec<String>, farewell: impl FnOnce()) -> ! {
        // A `status` changes nothing, but its client was promised an answer too.
        self.answers.close();
        self.answers.wait_for(LAST_ANSWERS);
        for (served, occupied) in withdrawn {
            let _ = self.destroy(&served, occupied);
        }
        for served in self.all() {
            let _ = self.destroy(&served, None);
        }
        // The parent reports the last, since a message to it has no room for hundreds.
        let last = errors.pop();
        errors.iter().for_each(|error| log::error!("{error}"));
        self.parent.tell(News::Finished(last));
        farewell();
        process::exit_now(0)
    }
}

fn check_stoppable(served: &Served) -> Result<()> {
    if served.backend.vhost().is_some() && served.record.save_on_exit.is_none() {
        // This gives a front end that has just exited the time to be noticed.
        served.disk.vacate_for(Action::Stop).map(drop)
    } else {
        served.disk.may(Action::Stop, Force::No)
    }
}
