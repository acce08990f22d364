//! Closing the GPUs' device nodes once the disks are parked.
//!
//! A driver's library keeps its nodes open until the process ends, even with no context left. The
//! card cannot be unbound from its driver, reset or passed to a VM meanwhile. So a serving process
//! that needs no GPU any more makes way for a new one, which loads no driver until `unpark`.

use std::time::{Duration, Instant};

use super::holds::Holds;
use super::served::ServedDisk;
use super::server::Server;
use crate::api::link::DISKS_PARKED;
use crate::device::drm;

/// How long commands that only look, such as `status`, may take to finish.
const OTHER_ANSWERS: Duration = Duration::from_secs(1);

/// Why a new serving process would cost this disk something, if it would.
fn cost_of_a_new_process(served: &ServedDisk) -> Option<&'static str> {
    let is_kept = served.backend.client().is_none_or(|client| client.kept);
    if !is_kept || !served.backend.outlives_the_process() {
        return Some("its front end would lose the connection");
    }
    let mut devices = served.disk.store.usage().into_iter().filter_map(|usage| usage.open);
    devices.any(|device| !device.traits.exports).then_some("its data would be lost")
}

impl Server {
    /// Has `answer` end a command that has changed something. If that command has left the disks
    /// parked with a GPU's node open, the process then ends. The client's next request goes to the
    /// new process, so the answer to that request shows that the nodes are closed.
    pub fn answer_and_close_device_nodes(&self, answer: impl FnOnce()) {
        let alone = if self.needs_no_gpu() { self.leaving.try_lock() } else { None };
        let is_leaving = alone.is_some() && drm::has_gpu_node_open() && self.stop_taking_orders();
        answer();
        if is_leaving {
            self.make_way(DISKS_PARKED);
        }
    }

    /// Whether disks are parked, and none has anything on a GPU.
    fn needs_no_gpu(&self) -> bool {
        let is_off_gpus =
            |served: &ServedDisk| served.disk.store.usage().iter().all(|it| !it.device.is_gpu());
        self.holds() != Holds::default() && self.all().iter().all(|served| is_off_gpus(served))
    }

    /// Why a new process would cost something now, if it would.
    fn reason_to_stay(&self) -> Option<String> {
        if self.host.is_some() && self.at_start.lock_memory {
            return Some(
                "it needs memory to start, while the host may be swapping to a disk".into(),
            );
        }
        self.all().iter().find_map(|served| {
            Some(format!("on '{}', {}", served.disk.name(), cost_of_a_new_process(served)?))
        })
    }

    /// Leaves all further orders to the next process, unless a new process would cost something.
    fn stop_taking_orders(&self) -> bool {
        if let Some(reason) = self.reason_to_stay() {
            log::warn!(
                "the GPU's memory is free, but its device nodes stay open until a `restart`, since \
                 a new serving process is not safe now: {reason}"
            );
            return false;
        }
        let began = Instant::now();
        // Any other command that changes something, such as a mirror, gets here at its own end.
        while self.changes.count() == 0 && began.elapsed() < OTHER_ANSWERS {
            // One may also have run from start to end meanwhile, so this looks again.
            let is_still_wanted = || self.changes.count() == 0 && self.needs_no_gpu();
            if self.answers.close_if(|running| running == 1 && is_still_wanted()) {
                self.changes.close();
                return true;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        false
    }
}
