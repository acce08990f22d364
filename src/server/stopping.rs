//! What the serving process does about a signal: it ends, puts the data away, or waits for its guests.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::ending::Cause;
use super::server::Server;
use super::stow;
use crate::api::link::{DEFERRED_STOP_KEY, Manner, News};
use crate::records::Records;

/// How soon a save that has failed is tried again, where no operator can ask for that.
pub const SAVE_AGAIN: Duration = Duration::from_secs(10);
/// A front end that has exited just before the signal is noticed within this time.
const JUST_LEFT: Duration = Duration::from_millis(200);

/// Whether the operator can still reach the daemon, once it has been told to stop.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attendance {
    Attended,
    /// systemd is waiting, or the parent is too old to take another command, or has gone.
    Unattended,
}

pub struct StopState {
    /// What the service's unit has announced, under a parent that does not take that itself.
    pub expected: Option<Manner>,
    /// Set while the daemon waits for its guests to go.
    deferred: Option<Attendance>,
    next_try: Instant,
    /// Why the last process could not stow the records.
    stow_failure: Option<String>,
}

impl StopState {
    pub fn read(records: &mut Records) -> Result<Self> {
        Ok(Self {
            expected: None,
            deferred: records.take_value(DEFERRED_STOP_KEY)?,
            next_try: Instant::now(),
            stow_failure: records.take_value(stow::FAILURE_KEY)?,
        })
    }

    pub fn is_deferred(&self) -> bool {
        self.deferred.is_some()
    }
}

impl Server {
    /// Obeys a parent that has had a signal. Returns only if the daemon serves on.
    pub fn obey_stop(&self, manner: Manner) {
        let attendance =
            if manner == Manner::Wait { Attendance::Attended } else { Attendance::Unattended };
        let message = self.try_to_stop(manner, attendance);
        // The parent hears first, so that it heeds a signal that follows this message.
        self.parent.tell(News::NotStopped);
        log::warn!("{message}");
    }

    /// The same, for a parent of format 1 or 2, which takes no command from now on.
    pub fn obey_old_parents_stop(&self) {
        let usual = Manner::of_a_signal_to(std::os::unix::process::parent_id());
        let manner = match self.stop.lock().expected.unwrap_or(usual) {
            // That parent has nothing in systemd's descriptor store.
            Manner::Detach => Manner::Stow,
            manner => manner,
        };
        let message = self.try_to_stop(manner, Attendance::Unattended);
        log::warn!("{message}. Its parent is of an earlier version, and takes no more commands");
    }

    /// Serves on for as long as a guest needs this process, which nothing can reach any more.
    pub fn outlast_the_parent(&self) -> ! {
        let message = self.try_to_stop(Manner::Wait, Attendance::Unattended);
        log::warn!("the parent process has gone, and no command reaches the daemon: {message}");
        loop {
            std::thread::park();
        }
    }

    /// Returns why the daemon serves on.
    fn try_to_stop(&self, manner: Manner, attendance: Attendance) -> String {
        match manner {
            Manner::Wait => {
                if let Err(need) = self.await_unneeded(JUST_LEFT) {
                    self.defer_stop(Some(attendance));
                    return format!(
                        "the daemon serves on, and stops once its guests have gone: {need:#}"
                    );
                }
                let Err(error) = self.shut_down(Cause::Request, || ());
                self.note_failed_stop(attendance, &error)
            }
            Manner::Detach => {
                let Err(error) = self.retire(&|_, _| true);
                log::warn!("{error:#}");
                self.try_to_stop(Manner::Stow, attendance)
            }
            Manner::Stow => {
                let failure = self.stop.lock().stow_failure.take();
                let why = failure.unwrap_or_else(|| {
                    let _ = self.await_unneeded(JUST_LEFT);
                    let Err(error) = self.shut_down(Cause::Stow, || ());
                    format!("{error:#}")
                });
                let _ = self.record_store.delete(stow::FAILURE_KEY);
                log::error!("cannot put the disks away for their guests: {why}");
                self.try_to_stop(Manner::Wait, attendance)
            }
            Manner::Discard => {
                let Err(error) = self.shut_down(Cause::Discard, || ());
                self.note_failed_stop(attendance, &error)
            }
        }
    }

    fn note_failed_stop(&self, attendance: Attendance, error: &anyhow::Error) -> String {
        if attendance == Attendance::Attended {
            // Each try pauses the guests, and may fill a file system.
            self.defer_stop(None);
            return format!("{error:#}");
        }
        self.defer_stop(Some(attendance));
        self.stop.lock().next_try = Instant::now() + SAVE_AGAIN;
        format!("{error:#}. It tries again by itself")
    }

    fn defer_stop(&self, deferred: Option<Attendance>) {
        self.stop.lock().deferred = deferred;
        let _ = match deferred {
            Some(attendance) => self.record_store.put(DEFERRED_STOP_KEY, &attendance, None),
            None => self.record_store.delete(DEFERRED_STOP_KEY),
        };
    }

    /// Ends a daemon that was told to stop, if its guests have gone by now.
    pub fn stop_if_due(&self) {
        let due = {
            let stop = self.stop.lock();
            stop.deferred.filter(|_| Instant::now() >= stop.next_try)
        };
        if let Some(attendance) = due
            && self.await_unneeded(Duration::ZERO).is_ok()
        {
            log::info!("no guest needs the daemon any more, so it stops");
            let Err(error) = self.shut_down(Cause::Request, || ());
            log::warn!("{}", self.note_failed_stop(attendance, &error));
        }
    }

    /// Fails if a stop would lose data, even after waiting for `patience`.
    pub fn await_unneeded(&self, patience: Duration) -> Result<()> {
        let began = Instant::now();
        loop {
            match self.all().iter().try_for_each(|served| served.check_unneeded()) {
                Err(_) if began.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                outcome => return outcome,
            }
        }
    }
}
