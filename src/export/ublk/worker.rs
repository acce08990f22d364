//! A device's threads, one a queue. Each takes the kernel's requests, starts them and answers them.

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle, scope};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags};
use rustix::thread::CapabilitySet;

use super::abi::*;
use super::command_ring::{CommandRing, Descriptors, TagBuffers};
use super::driver::{DEPTH, Driver, UblkInfo};
use super::nodes;
use crate::disk::{
    self, Attachment, BATCH, BATCH_JOBS, Disk, IdlePolicy, Operation, Pause, Requests,
};
use crate::export::blk::{SECTOR, range_within};
use crate::store::Io;
use crate::sys::sync::{EventFd, Running};
use crate::sys::{now_ns, poll, spawn, test_switch};
use crate::transfer::{Batch, Data};

/// How long the kernel is given to issue requests again, once a recovery has ended.
const REISSUE_NS: u64 = 100_000_000;

/// Everything that a device's workers run on. What may fail for lack of memory is in here, so it is
/// allocated before the kernel is told anything.
pub struct Setup {
    driver: Arc<Driver>,
    attachment: Arc<Attachment>,
    pub info: UblkInfo,
    buffers: TagBuffers,
    /// The device is being stopped. The kernel waits for the requests that it has issued, so no
    /// limit holds them back. Then it aborts every tag.
    drain: AtomicBool,
    /// Finish what has been started, and leave the rest to the next process.
    leave: AtomicBool,
    /// Wakes the workers after `leave` has been set.
    wake: EventFd,
}

impl Setup {
    pub fn new(driver: Arc<Driver>, attachment: Arc<Attachment>, info: UblkInfo) -> Result<Self> {
        ensure!(info.queue_depth == DEPTH, "its queues are {} deep", info.queue_depth);
        let (drain, leave, wake) = (false.into(), false.into(), EventFd::new()?);
        let buffers =
            TagBuffers::new(&attachment.disk, &info).context("cannot make its buffers")?;
        Ok(Self { driver, attachment, info, buffers, drain, leave, wake })
    }
}

/// Dropping it makes the threads leave, after which the kernel holds the device's requests.
pub struct Threads {
    pub setup: Arc<Setup>,
    handles: Vec<JoinHandle<()>>,
    /// Until these are dropped, the threads wait for the device to start.
    start_signals: Vec<mpsc::Sender<()>>,
}

impl Threads {
    /// Gives each queue a thread, and then has the kernel start the device, or end its recovery.
    pub fn start(setup: Setup, device: File, is_recovery: bool) -> Result<Self> {
        let rings = setup.driver.take_rings(setup.info.nr_hw_queues)?;
        let (setup, device) = (Arc::new(setup), Arc::new(device));
        let mut threads =
            Self { setup: setup.clone(), handles: Vec::new(), start_signals: Vec::new() };
        for (queue, ring) in (0..).zip(rings) {
            let (setup, device) = (setup.clone(), device.clone());
            let (report, outcome) = mpsc::channel();
            let (start_signal, started) = mpsc::channel();
            threads.start_signals.push(start_signal);
            threads.handles.push(spawn(&format!("queue-{queue}"), move || {
                let mut ring = ring;
                let commands = CommandRing::new(&mut ring, &device, queue, &setup.buffers);
                let mut worker = match Worker::new(&setup, commands, is_recovery) {
                    Ok(worker) => worker,
                    Err(error) => return drop(report.send(Err(error))),
                };
                let _ = report.send(Ok(()));
                let _ = worker.requests.io.sleep(|| started.recv());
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
                std::thread::sleep(Duration::from_secs(1));
            }
        }
        let code = if is_recovery { UBLK_U_CMD_END_USER_RECOVERY } else { UBLK_U_CMD_START_DEV };
        setup.driver.tell(code, setup.info.dev_id, std::process::id().into())?;
        threads.start_signals.clear();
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
        self.setup.driver.tell(UBLK_U_CMD_STOP_DEV, id, 0)?;
        self.handles.drain(..).for_each(|thread| drop(thread.join()));
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.setup.leave.store(true, Relaxed);
        self.setup.wake.signal();
        self.start_signals.clear();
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

/// Makes a `save` wait while a queue may be doing again what a killed process left half done.
///
/// The kernel does not say which these are. But they come at once, and each tag has at most one.
struct Replay {
    _running: Running,
    answered: u16,
}

struct Worker<'m> {
    setup: &'m Setup,
    disk: &'m Disk,
    commands: CommandRing<'m>,
    table: Descriptors,
    /// A request is answered by its tag.
    requests: Requests<'m, u16>,
    /// What is left of the newest request's buffer.
    data: Data<'m>,
    batch: Batch,
    idle: IdlePolicy,
    /// How long the next request has to wait for a limit.
    delay: u64,
    replay: Option<Replay>,
}

impl<'m> Worker<'m> {
    /// Makes the calling thread ready to serve a queue, and only then tells the kernel of it.
    fn new(setup: &'m Setup, mut commands: CommandRing<'m>, is_recovery: bool) -> Result<Self> {
        let (disk, queue) = (&setup.attachment.disk, commands.queue.into());
        disk::move_to_cpus(disk, queue);
        give_up_admin_rights()?;
        let table = Descriptors::map(commands.device, commands.queue)?;
        let io = Io::new(&disk.store, disk.settings.engine, setup.buffers.pinner.as_ref());
        let mut requests = Requests::new(&setup.attachment, queue, io, DEPTH.into());
        let (data, batch, idle) = (Data::with_room(), Batch::with_room(), IdlePolicy::new(disk));
        if setup.driver.locks_memory {
            // A request would otherwise have to open or allocate these.
            requests.io.keep_device_queues();
        }
        commands.fetch_all();
        // Starting the device would wait for ever for a queue that lacks a command.
        ensure!(!commands.was_refused(), "the kernel refuses its commands");
        let running = disk.replays.begin().filter(|_| is_recovery);
        let replay = running.map(|_running| Replay { _running, answered: 0 });
        Ok(Self { setup, disk, commands, table, requests, data, batch, idle, delay: 0, replay })
    }

    /// Serves until `leave` is set or the kernel aborts the queue, and returns once every request
    /// that it has started is answered.
    fn run(&mut self) {
        let replay_deadline = now_ns() + REISSUE_NS;
        loop {
            let (now, aborted) = (now_ns(), self.commands.aborted);
            // While the device is stopped, the aborts come one by one, and the ring is of use to
            // another queue once they all have.
            let is_aborted = aborted == DEPTH || (aborted > 0 && !self.setup.drain.load(Relaxed));
            let leaving = is_aborted || self.setup.leave.load(Relaxed);
            self.idle.trim_if_due(now, &mut self.requests.io);
            if self.step(now, !leaving) {
                self.idle.note_progress();
            } else if !self.requests.is_idle() {
                self.idle.wait_for_devices(now);
            } else if leaving {
                return;
            } else {
                self.replay.take_if(|_| now >= replay_deadline);
                self.pause(now);
            }
        }
    }

    fn pause(&mut self, now: u64) {
        let Setup { leave, wake, .. } = self.setup;
        let io = &mut self.requests.io;
        match self.idle.pause(now, self.delay) {
            Pause::Over => {}
            Pause::Nap(time) => io.sleep(|| {
                poll(&mut [PollFd::new(wake, PollFlags::IN)], Some(Duration::from_nanos(time)));
            }),
            Pause::Watch(deadline) => io.watch(|| {
                let has_news = self.commands.needs_flush() || self.commands.pending() > 0;
                has_news || leave.load(Relaxed) || now_ns() >= deadline
            }),
            Pause::Sleep(timeout) => {
                let timeout = if self.replay.is_some() { Some(REISSUE_NS) } else { timeout };
                io.sleep(|| self.commands.wait(wake, timeout.map(Duration::from_nanos)));
                self.idle.woke();
            }
        }
    }

    /// One round. True if anything happened.
    #[inline]
    fn step(&mut self, now: u64, may_take: bool) -> bool {
        let mut progress = self.requests.resume(&mut self.batch, &mut self.data);
        // What the last process had in flight has passed the limits already.
        let is_new = self.replay.is_none() || self.disk.limiter.is_suspended();
        let heeds_limits = is_new && !self.setup.drain.load(Relaxed);
        let took = may_take && self.take_batch(now, heeds_limits);
        progress |= took | self.requests.reap(took && self.commands.pending() > 0);
        progress |= self.requests.complete(|tag, outcome| {
            let result = if outcome.succeeded { outcome.bytes as i32 } else { -libc::EIO };
            self.commands.answer(tag, result);
            self.replay.take_if(|replay| {
                replay.answered += 1;
                replay.answered >= DEPTH
            });
        });
        self.commands.flush();
        progress
    }

    /// True if it took any request, or found that a tag was aborted.
    #[inline]
    fn take_batch(&mut self, now: u64, heeds_limits: bool) -> bool {
        self.delay = 0;
        let pending = self.commands.pending();
        if pending == 0 || !self.requests.has_room() {
            return false;
        }
        self.batch.renew(pending);
        let mut jobs = 0;
        for taken in 0..pending.min(BATCH) {
            if heeds_limits {
                self.delay = self.disk.limiter.delay(now);
            }
            if self.delay > 0 || jobs >= BATCH_JOBS || !self.requests.has_room() {
                return taken > 0;
            }
            let Some(tag) = self.commands.next() else { break };
            match self.check(tag, self.table.get(tag)) {
                Some(op) => self.requests.start(&mut self.batch, tag, op, &mut self.data, now),
                None => self.requests.refuse(tag, now),
            }
            jobs += self.requests.newest_jobs();
        }
        true
    }

    /// Lists what a request touches, and points `data` at its buffer. `None` if it may not run.
    #[inline]
    fn check(&mut self, tag: u16, descriptor: ublksrv_io_desc) -> Option<Operation> {
        self.data.clear();
        // The other bits are hints, such as that the request is for swap.
        let operation = match descriptor.op_flags & 0xff {
            UBLK_IO_OP_READ => Operation::Read,
            UBLK_IO_OP_WRITE => Operation::Write,
            UBLK_IO_OP_DISCARD | UBLK_IO_OP_WRITE_ZEROES => Operation::Zero,
            UBLK_IO_OP_FLUSH => return Some(Operation::Other),
            _ => return None,
        };
        // The kernel only warns of a write to a read-only device, and passes it on.
        if operation != Operation::Read && self.disk.settings.read_only {
            return None;
        }
        let len = u64::from(descriptor.nr_sectors) * SECTOR;
        let range = range_within(self.disk, descriptor.start_sector, len)?;
        if operation != Operation::Zero {
            self.data.push(self.setup.buffers.of(self.commands.queue, tag, len as usize)?);
        }
        self.requests.ranges.push(range);
        Some(operation)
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
