//! The thread that watches the cards, and has the disks give way to other programs.

use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::state::Server;
use super::{detach, parking};
use crate::api::status::Landlock;
use crate::store::NO_REPORT;

/// A program that takes 2 GiB a second gets through 200 MiB of headroom in this time.
const READING_EVERY: Duration = Duration::from_millis(100);
/// Listing all pieces costs more than a reading, and only what is not urgent waits for it.
const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub fn watch_cards(server: &Server) {
    let mut last_survey = Instant::now();
    loop {
        let is_urgent = server.sharing.watch();
        let is_due = last_survey.elapsed() >= SURVEY_EVERY;
        if is_urgent || is_due {
            let had_left = has_left_all_cards(server);
            let mut may_exchange = is_due;
            while step(server, may_exchange) {
                may_exchange = false;
            }
            if is_due {
                last_survey = Instant::now();
            }
            if has_left_all_cards(server) {
                attend_to_device_nodes(server, had_left);
            }
        }
        std::thread::sleep(READING_EVERY);
    }
}

/// True if there may be more to do. A command that waits for the lock gets it between two steps.
fn step(server: &Server, may_exchange: bool) -> bool {
    let Some(lock) = server.locks.parking.try_lock() else { return false };
    let moved = parking::step(server, may_exchange, NO_REPORT);
    if moved.is_some() {
        let _ = server.record_needs();
    }
    MutexGuard::unlock_fair(lock);
    moved.is_some()
}

fn has_left_all_cards(server: &Server) -> bool {
    let cards = server.sharing.statuses();
    !cards.is_empty() && cards.iter().all(|card| card.has_left)
}

fn attend_to_device_nodes(server: &Server, had_left_before: bool) {
    if !had_left_before && server.pool.has_opened_a_gpu() {
        // A context takes long to destroy. Now guests are served meanwhile, and in an exit they
        // wait.
        let devices = server.sharing.statuses().into_iter().flat_map(|card| card.devices);
        parking::await_release(server, devices.collect());
        if let Some(_answering) = server.answers.begin() {
            detach::answer_and_close_device_nodes(server, || ());
        }
    } else if server.landlock == Landlock::On {
        detach::for_new_device_nodes(server);
    }
}
