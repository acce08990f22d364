//! The threads of a device's queues, from their start to their end.

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use io_uring::IoUring;
use rustix::thread::CapabilitySet;

use super::buffers::Buffers;
use super::channel::{Channel, Descriptors};
use super::control::Info;
use super::driver::Driver;
use super::rings::DEPTH;
use super::worker::{Replay, Signals, Worker};
use crate::disk::{Attachment, move_to_cpus};
use crate::sys::event::Event;
use crate::sys::spawn;

/// Everything that a device's queues run on. What may fail for lack of memory is in here, so it is
/// had before the kernel is told anything.
pub struct Supplies {
    driver: Arc<Driver>,
    attachment: Arc<Attachment>,
    buffers: Buffers,
    signals: Signals,
    count: u16,
}

impl Supplies {
    pub fn new(
        driver: &Arc<Driver>,
        attachment: &Arc<Attachment>,
        device: &Info,
    ) -> Result<Arc<Self>> {
        ensure!(device.queue_depth == DEPTH, "its queues are {} deep", device.queue_depth);
        let signals = Signals {
            drain: AtomicBool::new(false),
            leave: AtomicBool::new(false),
            wake: Event::new()?,
        };
        Ok(Arc::new(Self {
            driver: driver.clone(),
            attachment: attachment.clone(),
            buffers: Buffers::new(&attachment.disk, device).context("cannot make its buffers")?,
            signals,
            count: device.nr_hw_queues,
        }))
    }

    /// Gives each queue that has no thread one that ends at once.
    ///
    /// A recovery that was cut short may have left some queues with a thread and some without.
    /// Linux 6.12 then refuses another recovery, or even crashes in it. Queues that have had their
    /// thread refuse these commands.
    pub fn fill_empty_queues(&self, device: &File) -> Result<()> {
        let mut rings = self.driver.rings.take(self.count.into())?;
        let mut fill = || {
            for (queue, ring) in (0..).zip(&mut rings) {
                Channel::open(ring, device, queue, &self.buffers);
            }
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, &mut fill)?;
            let _ = thread.join();
            Ok(())
        })
    }
}

/// Dropping it makes the threads leave, after which the kernel holds the device's requests.
pub struct Queues {
    supplies: Arc<Supplies>,
    threads: Vec<JoinHandle<()>>,
    /// Until these are dropped, the threads wait for the device to start.
    starters: Vec<mpsc::Sender<()>>,
}

impl Queues {
    /// Returns once every queue has all of its commands waiting.
    pub fn prepare(supplies: Arc<Supplies>, device: File, is_recovery: bool) -> Result<Self> {
        let rings = supplies.driver.rings.take(supplies.count.into())?;
        let device = Arc::new(device);
        let mut queues = Self { supplies, threads: Vec::new(), starters: Vec::new() };
        for (queue, ring) in (0..).zip(rings) {
            let (report, outcome) = mpsc::channel();
            let (starter, started) = mpsc::channel();
            let thread = QueueThread {
                supplies: queues.supplies.clone(),
                device: device.clone(),
                queue,
                is_recovery,
                report,
                started,
            };
            queues.threads.push(spawn(&format!("queue-{queue}"), move || thread.run(ring))?);
            queues.starters.push(starter);
            outcome.recv()?.with_context(|| format!("cannot start queue {queue}"))?;
            if is_recovery && crate::sys::test_switch::on("pause-between-queues") {
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        }
        Ok(queues)
    }

    /// Lets the threads serve. The device has been started, or its recovery has ended.
    pub fn serve(&mut self) {
        self.starters.clear();
    }

    /// Whether a thread has ended, which it does unasked only if the kernel has aborted its queue.
    pub fn are_broken(&self) -> bool {
        self.threads.iter().any(JoinHandle::is_finished)
    }

    /// Serves whatever the kernel has while `stop` runs, which must stop the device.
    pub fn drain(mut self, stop: impl FnOnce() -> std::io::Result<()>) -> std::io::Result<()> {
        self.supplies.signals.drain.store(true, Relaxed);
        self.serve();
        stop()?;
        self.join();
        Ok(())
    }

    fn join(&mut self) {
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        self.supplies.signals.leave.store(true, Relaxed);
        self.supplies.signals.wake.signal();
        self.serve();
        self.join();
    }
}

struct QueueThread {
    supplies: Arc<Supplies>,
    device: Arc<File>,
    queue: u16,
    is_recovery: bool,
    /// Takes one word: whether the queue is ready.
    report: mpsc::Sender<Result<()>>,
    /// It is closed once requests may come.
    started: mpsc::Receiver<()>,
}

impl QueueThread {
    fn run(self, mut ring: IoUring) {
        let is_ring_clean = self.serve(&mut ring).unwrap_or_else(|error| {
            let _ = self.report.send(Err(error));
            false
        });
        // Any other ring is closed, which is how the kernel learns that its queue has no thread.
        if is_ring_clean {
            self.supplies.driver.rings.put_back(ring);
        }
    }

    /// Returns whether no command is left in the ring.
    fn serve(&self, ring: &mut IoUring) -> Result<bool> {
        let Supplies { driver, attachment, buffers, signals, .. } = &*self.supplies;
        move_to_cpus(&attachment.disk, self.queue.into());
        give_up_admin_rights()?;
        let descriptors = Descriptors::map(&self.device, self.queue)?;
        let mut worker = Worker::new(attachment, self.queue, buffers, signals, descriptors);
        if driver.locks_memory {
            worker.keep_device_queues();
        }
        let mut channel = Channel::open(ring, &self.device, self.queue, buffers);
        // Starting the device would wait for ever for a queue that lacks a command.
        ensure!(!channel.was_refused(), "the kernel refuses its commands");
        let replaying = attachment.disk.replays.begin().filter(|_| self.is_recovery);
        let _ = self.report.send(Ok(()));
        worker.sleep(|| self.started.recv().is_ok());
        worker.run(&mut channel, replaying.map(Replay::begin));
        Ok(channel.aborted == DEPTH)
    }
}

/// The kernel looks for partitions only if the queues' threads are privileged. It would read the
/// table in a way that a kill at that moment leaves stuck for good, and it has no business parsing
/// what a container or a VM has written.
fn give_up_admin_rights() -> Result<()> {
    let mut sets = rustix::thread::capabilities(None)?;
    sets.effective.remove(CapabilitySet::SYS_ADMIN);
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
