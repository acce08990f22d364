//! A count of running work that another thread can wait for, and can close to new work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct State {
    running: usize,
    closed: bool,
}

#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    ended: Condvar,
}

/// Counts as running until it is dropped, on whatever thread.
pub struct Running(Arc<Activity>);

impl Activity {
    /// `None` while it is closed.
    pub fn begin(self: &Arc<Self>) -> Option<Running> {
        let mut state = self.state.lock();
        if state.closed {
            return None;
        }
        state.running += 1;
        Some(Running(self.clone()))
    }

    pub fn count(&self) -> usize {
        self.state.lock().running
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
    }

    /// Closes it if `condition` holds of the running count. Nothing can begin in between.
    pub fn close_if(&self, condition: impl FnOnce(usize) -> bool) -> bool {
        let mut state = self.state.lock();
        let holds = condition(state.running);
        state.closed |= holds;
        holds
    }

    pub fn reopen(&self) {
        self.state.lock().closed = false;
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// Whether nothing is running, after waiting up to `patience` for that.
    pub fn wait_for(&self, patience: Duration) -> bool {
        let mut state = self.state.lock();
        let deadline = Instant::now() + patience;
        self.ended.wait_while_until(&mut state, |state| state.running > 0, deadline);
        state.running == 0
    }

    pub fn wait(&self) {
        self.ended.wait_while(&mut self.state.lock(), |state| state.running > 0);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.state.lock().running -= 1;
        self.0.ended.notify_all();
    }
}
