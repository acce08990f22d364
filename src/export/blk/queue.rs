//! One ring's requests: each chain is checked and started, and gets its status when it has ended.
//!
//! They complete in the order taken, which makes the used index the exact place to resume after a
//! crash.

use std::sync::atomic::Ordering::Relaxed;

use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};
use vm_memory::{Bytes, VolatileSlice};

use super::offer::SERIAL_LEN;
use super::request::{Chain, Defect, Kind, Reply, parse};
use crate::disk::{Attachment, Disk, Requests};
use crate::store::Io;
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data};

/// A request's reply, and what to put in it.
struct Answer<'m> {
    reply: Reply<'m>,
    /// The bytes that it writes to its buffers, if it succeeds.
    data_len: u32,
    status_if_failed: u8,
    /// The length that the guest is told if it fails.
    len_if_failed: u32,
}

pub struct Queue<'m> {
    disk: &'m Disk,
    requests: Requests<'m, Answer<'m>>,
    /// The newest request's buffers. Fill it only while [`Self::has_room`].
    pub chain: Chain<'m>,
    newest: Kind,
}

impl<'m> Queue<'m> {
    pub fn new(attachment: &'m Attachment, index: usize, io: Io<'m>) -> Self {
        Self {
            disk: &attachment.disk,
            requests: Requests::new(attachment, index, io, 0),
            chain: Chain::default(),
            newest: Kind::Flush,
        }
    }

    #[inline]
    pub fn io(&mut self) -> &mut Io<'m> {
        &mut self.requests.io
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.requests.is_idle()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.requests.has_room()
    }

    /// The unfinished jobs of the newest request.
    #[inline]
    pub fn newest_jobs(&self) -> u32 {
        self.requests.newest_jobs()
    }

    /// Starts the request in `chain`, or refuses it if the chain has a `defect`.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Batch,
        head: u16,
        status: VolatileSlice<'m>,
        defect: Option<Defect>,
        now: u64,
    ) {
        let reply = Reply { head, status };
        let parsed = match defect {
            Some(defect) => Err(defect),
            None => parse(self.disk, &mut self.chain, &mut self.requests.ranges),
        };
        let kind = match parsed {
            Ok(kind) => kind,
            Err(defect) => {
                explain(defect);
                let answer = Answer {
                    reply,
                    data_len: 0,
                    status_if_failed: defect.status(),
                    len_if_failed: defect.used_len(),
                };
                return self.requests.refuse(answer, now);
            }
        };
        let data_len = match kind {
            Kind::Read => self.chain.writable.len(),
            Kind::GetId => self.write_serial(),
            Kind::Write | Kind::Zero | Kind::Flush => 0,
        };
        let answer = Answer {
            reply,
            data_len: data_len as u32,
            status_if_failed: VIRTIO_BLK_S_IOERR as u8,
            len_if_failed: 1,
        };
        self.newest = kind;
        self.requests.start(batch, answer, kind.operation(), data_of(kind, &mut self.chain), now);
    }

    /// Returns how much of it fitted.
    fn write_serial(&mut self) -> usize {
        let mut serial = self.disk.settings.serial.clone().into_bytes();
        serial.resize(SERIAL_LEN, 0);
        self.chain.writable.write(&serial)
    }

    /// Starts what is left of the newest request. True if any of it could be.
    #[inline]
    pub fn resume(&mut self, batch: &mut Batch) -> bool {
        self.requests.resume(batch, data_of(self.newest, &mut self.chain))
    }

    /// Fails what is left of the newest request.
    pub fn abandon(&mut self) {
        self.requests.abandon();
    }

    /// Drives the devices, saying whether `more` requests are coming. True if any job has ended.
    #[inline]
    pub fn reap(&mut self, more: bool) -> bool {
        self.requests.reap(more)
    }

    /// Writes the status of the oldest requests that have ended, and passes on each one's head
    /// and the bytes written to its buffers.
    #[inline]
    pub fn complete(&mut self, mut used: impl FnMut(u16, u32)) -> bool {
        self.requests.complete(|answer, outcome| {
            let (status, len) = if outcome.succeeded {
                (VIRTIO_BLK_S_OK as u8, answer.data_len + 1)
            } else {
                (answer.status_if_failed, answer.len_if_failed)
            };
            let _ = answer.reply.status.store(status, 0, Relaxed);
            used(answer.reply.head, len);
        })
    }
}

/// The buffers that hold the data of a request of this kind.
#[inline]
fn data_of<'c, 'm>(kind: Kind, chain: &'c mut Chain<'m>) -> &'c mut Data<'m> {
    if kind == Kind::Read { &mut chain.writable } else { &mut chain.readable }
}

#[cold]
fn explain(defect: Defect) {
    match defect {
        Defect::Malformed(why) => warn_throttled!("a request is refused: {why}"),
        // Drivers probe for what is supported, and the others are explained where they are found.
        Defect::Unsupported | Defect::Unmapped | Defect::Refused => {}
    }
}
