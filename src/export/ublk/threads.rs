//! The threads of a device's queues, from their start to their end.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle, scope};

use anyhow::{Context, Result};

use super::abi::*;
use super::command_ring::CommandRing;
use super::control::DEPTH;
use super::nodes;
use super::worker::{Setup, Worker};
use crate::sys::{spawn, test_switch};

/// Dropping it makes the threads leave, after which the kernel holds the device's requests.
pub struct Threads {
    pub setup: Arc<Setup>,
    handles: Vec<JoinHandle<()>>,
    /// Until these are dropped, the threads wait for the device to start.
    gates: Vec<mpsc::Sender<()>>,
}

impl Threads {
    /// Gives each queue a thread, and then has the kernel start the device, or end its recovery.
    pub fn start(setup: Setup, device: File, is_recovery: bool) -> Result<Self> {
        let rings = setup.driver.take_rings(setup.info.nr_hw_queues)?;
        let (setup, device) = (Arc::new(setup), Arc::new(device));
        let mut threads = Self { setup: setup.clone(), handles: Vec::new(), gates: Vec::new() };
        for (queue, ring) in (0..).zip(rings) {
            let (setup, device) = (setup.clone(), device.clone());
            let (report, outcome) = mpsc::channel();
            let (gate, opened) = mpsc::channel();
            threads.gates.push(gate);
            threads.handles.push(spawn(&format!("queue-{queue}"), move || {
                let mut ring = ring;
                let commands = CommandRing::new(&mut ring, &device, queue, &setup.buffers);
                let mut worker = match Worker::new(&setup, commands, is_recovery) {
                    Ok(worker) => worker,
                    Err(error) => return drop(report.send(Err(error))),
                };
                let _ = report.send(Ok(()));
                let _ = worker.requests.io.sleep(|| opened.recv());
                worker.run();
                let is_ring_empty = worker.commands.aborted == DEPTH;
                drop(worker);
                // Any other ring is closed, which tells the kernel that its queue has no thread.
                if is_ring_empty {
                    setup.driver.spare_rings.lock().push(ring);
                }
            })?);
            outcome.recv()?.with_context(|| format!("cannot start queue {queue}"))?;
            if is_recovery && test_switch::on("pause-between-queues") {
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        }
        let code = if is_recovery { UBLK_U_CMD_END_USER_RECOVERY } else { UBLK_U_CMD_START_DEV };
        setup.driver.control.tell(code, setup.info.dev_id, std::process::id().into())?;
        threads.gates.clear();
        Ok(threads)
    }

    /// Whether a thread has ended, which it does unasked only if the kernel has aborted its queue.
    pub fn are_broken(&self) -> bool {
        self.handles.iter().any(JoinHandle::is_finished)
    }

    /// Finishes the requests in flight, fails all later ones and removes the block device.
    pub fn stop_device(mut self) -> Result<()> {
        let id = self.setup.info.dev_id;
        nodes::remove_links(id);
        self.setup.drain.store(true, Relaxed);
        self.setup.driver.control.tell(UBLK_U_CMD_STOP_DEV, id, 0)?;
        self.handles.drain(..).for_each(|thread| drop(thread.join()));
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.setup.leave.store(true, Relaxed);
        self.setup.wake.signal();
        self.gates.clear();
        self.handles.drain(..).for_each(|thread| drop(thread.join()));
    }
}

/// Gives each queue that has no thread one that ends at once.
///
/// A recovery that was cut short may have left some queues with a thread and some without. Linux
/// 6.12 then refuses another recovery, or even crashes in it. Queues that have had their thread
/// refuse these commands.
pub fn fill_empty_queues(setup: &Setup, device: &File) -> Result<()> {
    let mut rings = setup.driver.take_rings(setup.info.nr_hw_queues)?;
    let fill = || {
        for (queue, ring) in (0..).zip(&mut rings) {
            CommandRing::new(ring, device, queue, &setup.buffers).fetch_all();
        }
    };
    Ok(scope(|scope| Builder::new().spawn_scoped(scope, fill).map(|it| drop(it.join())))?)
}
