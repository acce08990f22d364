//! The end of the daemon, by `stop` or a signal. It is undone if it would lose data that is needed.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::detach::detach;
use super::served::ServedDisk;
use super::state::{Attendance, Server};
use super::{loading, membership, parking, stow};
use crate::api::link::{DEFERRED_STOP_KEY, DISKS_STOWED, Manner, News, RESTART_ASKED, STOW_KEY};
use crate::device::Spec;
use crate::disk::{Action, ExclusiveAccess, Force};
use crate::store::{NO_REPORT, Rule};
use crate::sys::{folders, process};

/// How soon a save that has failed is tried again, where no operator can ask for that.
pub const SAVE_AGAIN: Duration = Duration::from_secs(10);
/// How often a shutdown cancels the moves and saves that are still running.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// How long clients that are slow to take their answers may hold a shutdown up.
const LAST_ANSWERS: Duration = Duration::from_secs(2);
/// A front end that has just exited is noticed within this time.
const EXIT_NOTICED: Duration = Duration::from_millis(200);
/// Cleaning up after that front end may take this long.
const EXIT_CLEANED_UP: Duration = Duration::from_secs(2);

/// Why the daemon is to end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopCause {
    /// `stop`, or a signal. It is refused if it would lose data.
    Request,
    /// What would be lost goes to files that the next start finds: see [`stow`].
    Stow,
    /// It ends whoever needs the data, and even if a save fails.
    Discard,
    /// `run` has started the daemon, and it has no disk.
    Unused,
    /// The only disk has lost the only front end that it could have, perhaps through this fault.
    ConnectionEnded(Option<&'static str>),
}

/// Ends the daemon for a signal, or returns why it serves on.
pub fn for_signal(server: &Server, manner: Manner, attendance: Attendance) -> String {
    match manner {
        Manner::Wait => {
            let Err(need) = await_unneeded(server, EXIT_NOTICED) else {
                return shut_down_or_defer(server, StopCause::Request, attendance);
            };
            defer(server, Some(attendance));
            format!("the daemon serves on, and stops once its guests have gone: {need:#}")
        }
        Manner::Detach => {
            let Err(error) = detach(server, RESTART_ASKED, NO_REPORT);
            log::warn!("{error:#}");
            for_signal(server, Manner::Stow, attendance)
        }
        Manner::Stow => {
            let failure = server.stop.lock().stow_failure.take();
            let why = failure.unwrap_or_else(|| {
                let _ = await_unneeded(server, EXIT_NOTICED);
                let Err(error) = shut_down(server, StopCause::Stow, || ());
                format!("{error:#}")
            });
            let _ = server.record_store.delete(stow::FAILURE_KEY);
            log::error!("cannot put the disks away for their guests: {why}");
            for_signal(server, Manner::Wait, attendance)
        }
        Manner::Discard => shut_down_or_defer(server, StopCause::Discard, attendance),
    }
}

/// Ends the daemon, or returns why it serves on.
fn shut_down_or_defer(server: &Server, cause: StopCause, attendance: Attendance) -> String {
    let Err(error) = shut_down(server, cause, || ());
    if attendance == Attendance::Attended {
        // Each try pauses the guests and may fill a file system, so retrying is left to the user.
        defer(server, None);
        return format!("{error:#}");
    }
    defer(server, Some(attendance));
    server.stop.lock().next_try = Some(Instant::now() + SAVE_AGAIN);
    format!("{error:#}. It tries again by itself")
}

fn defer(server: &Server, deferred: Option<Attendance>) {
    server.stop.lock().deferred = deferred;
    let _ = match deferred {
        Some(attendance) => server.record_store.put(DEFERRED_STOP_KEY, &attendance, None),
        None => server.record_store.delete(DEFERRED_STOP_KEY),
    };
}

/// Ends a daemon whose stop was deferred, if its guests have gone.
pub fn stop_if_due(server: &Server) {
    let stop = server.stop.lock();
    let due = stop.deferred.filter(|_| stop.next_try.is_none_or(|at| Instant::now() >= at));
    drop(stop);
    if let Some(attendance) = due.filter(|_| await_unneeded(server, Duration::ZERO).is_ok()) {
        log::info!("no guest needs the daemon any more, so it stops");
        let why = shut_down_or_defer(server, StopCause::Request, attendance);
        log::warn!("{why}");
    }
}

pub fn is_unused(server: &Server) -> bool {
    server.at_start.is_transient && server.pending.lock().is_empty() && server.all().is_empty()
}

/// Fails if a stop would still lose data after `timeout`.
fn await_unneeded(server: &Server, timeout: Duration) -> Result<()> {
    let began = Instant::now();
    loop {
        match server.all().iter().try_for_each(|served| served.check_unneeded()) {
            Err(_) if began.elapsed() < timeout => std::thread::sleep(Duration::from_millis(5)),
            outcome => return outcome,
        }
    }
}

/// Saves and wipes every disk, calls `before_exit`, and ends the daemon. If that would lose data,
/// it returns why, and every disk is served as before.
pub fn shut_down(
    server: &Server,
    cause: StopCause,
    before_exit: impl FnOnce(),
) -> Result<Infallible> {
    // A second caller would cancel the first one's save.
    static FIRST: Mutex<()> = Mutex::new(());
    let _first = FIRST.lock();
    if cause == StopCause::Request {
        // A stop that is going to be refused should cancel no move and no mirror.
        await_unneeded(server, EXIT_CLEANED_UP)?;
    }
    ensure!(cause != StopCause::Unused || is_unused(server), "the daemon is in use");
    log::debug!("shutting down, with the cause {cause:?}");
    server.stop.lock().is_stopping = true;
    loading::cancel_loads(true);
    let interrupt = || server.all().iter().for_each(|served| served.disk.store.interrupt());
    let _leaving = loop {
        match server.locks.leaving.try_lock_for(INTERRUPT_EVERY) {
            Some(guard) => break guard,
            None => interrupt(),
        }
    };
    server.changes.close();
    while !server.changes.wait_for(INTERRUPT_EVERY) {
        interrupt();
    }
    // The watcher may be in the middle of a step, which it now cancels. It begins no other.
    drop(server.locks.parking.lock());
    let mut shutdown = Shutdown::default();
    match shutdown.secure_data(server, cause) {
        Ok(()) => shutdown.finish(server, before_exit),
        Err(error) => {
            shutdown.undo(server);
            Err(error)
        }
    }
}

/// The disks whose data has gone to the state folder, or is on its way, by name.
type Stowed = BTreeMap<String, Arc<ServedDisk>>;

/// How far a shutdown has come.
#[derive(Default)]
struct Shutdown {
    /// The disks that are not served any more, each with what [`ServedDisk::withdraw`] returned.
    withdrawn: Vec<(Arc<ServedDisk>, Option<ExclusiveAccess>)>,
    stowed: Stowed,
    /// Errors that are reported, but do not prevent the exit.
    errors: Vec<String>,
}

impl Shutdown {
    /// Makes sure that no data is lost unless `cause` allows that.
    fn secure_data(&mut self, server: &Server, cause: StopCause) -> Result<()> {
        ensure!(cause != StopCause::Unused || is_unused(server), "a disk has been added");
        if let StopCause::ConnectionEnded(complaint) = cause {
            ensure!(server.all().len() == 1, "a disk has been added");
            self.errors.extend(complaint.map(String::from));
        }
        for served in server.all() {
            let is_needed = || served.check_unneeded().is_err();
            if cause == StopCause::Discard && served.export.vhost().is_some() && is_needed() {
                log::warn!("{}: a guest still needs it, and its data is discarded", served.name());
            } else if cause == StopCause::Stow && is_needed() {
                // Stowing is slow, and guests run on meanwhile, so it comes before any is paused.
                stow_data(server, &served, &mut self.stowed)?;
            }
        }
        let force = if cause == StopCause::Request { Force::No } else { Force::Yes };
        for served in server.all() {
            // A disk that can neither refuse the stop nor be saved is served to the last.
            let has_a_say = force == Force::No || served.exit_image.is_some();
            if has_a_say && !self.stowed.contains_key(served.name()) {
                self.withdrawn.push((served.clone(), served.withdraw(Action::Stop, force)?));
            }
        }
        for (served, access) in &self.withdrawn {
            let Err(error) = served.save_on_exit(access.as_ref()) else { continue };
            match cause {
                StopCause::Discard => self.errors.push(format!("{error:#}")),
                StopCause::Stow => {
                    log::error!("{error:#}");
                    stow_data(server, served, &mut self.stowed)?;
                }
                StopCause::Request | StopCause::Unused | StopCause::ConnectionEnded(_) => bail!(
                    "{error:#}. The daemon serves on, since '{}' is the only copy: mend that and \
                     stop it again, or `save` the disk elsewhere and run `stop --discard`",
                    served.name()
                ),
            }
        }
        Ok(())
    }

    fn undo(self, server: &Server) {
        for (served, access) in self.withdrawn {
            drop(access);
            if let Err(error) = served.export.serve() {
                log::error!("{}: {error:#}", served.name());
            }
        }
        self.stowed.values().for_each(|served| parking::bring_back(server, served));
        loading::cancel_loads(false);
        server.stop.lock().is_stopping = false;
        server.changes.reopen();
    }

    fn finish(self, server: &Server, before_exit: impl FnOnce()) -> ! {
        let Self { withdrawn, stowed, mut errors } = self;
        // A `status` changes nothing, but its client was promised an answer too.
        server.answers.close();
        server.answers.wait_for(LAST_ANSWERS);
        let destroy = |served: &ServedDisk, access| {
            if !stowed.contains_key(served.name()) {
                let _ = membership::destroy(server, served, access);
            }
        };
        withdrawn.into_iter().for_each(|(served, access)| destroy(&served, access));
        server.all().iter().for_each(|served| destroy(served, None));
        if stowed.is_empty() {
            // The parent reports only the last error, since a message has no room for hundreds.
            let last = errors.pop();
            errors.iter().for_each(|error| log::error!("{error}"));
            server.parent.tell(News::Finished(last));
            before_exit();
        } else {
            // The next process stows the records, since they change until this process has ended,
            // and this process may not open files.
            let plan: stow::Plan =
                stowed.iter().map(|(name, it)| (name.clone(), it.only_dependent())).collect();
            stowed.values().for_each(|served| served.export.hang_up());
            let _ = server.record_store.put(STOW_KEY, &plan, None);
            server.parent.tell(News::Leaving(DISKS_STOWED.into()));
        }
        process::exit_now(0)
    }
}

/// Moves a disk's data to the state folder, where it is encrypted.
fn stow_data(server: &Server, served: &Arc<ServedDisk>, stowed: &mut Stowed) -> Result<()> {
    let name = served.name();
    let can_come_back = served.spec.socket_path.is_some() || served.spec.settings.ublk;
    ensure!(can_come_back, "the front end of '{name}' could not connect to the next daemon");
    folders::check_runtime_is_in_memory()?;
    let place = server.pool.open(&Spec::File(folders::create_state()?))?;
    stowed.insert(name.into(), served.clone());
    let rule: Rule = &|at, _| parking::parked_from_anywhere(at, &place.spec);
    parking::park_for_next_process(served, rule, NO_REPORT).with_context(|| format!("'{name}'"))
}
