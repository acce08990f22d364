//! The thread that puts frames into the pipe.
//!
//! That takes as long as reading them from a GPU does, so the two are done side by side.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags};

use super::frames::Parcel;
use crate::sys::event::Event;
use crate::sys::{poll, spawn};

/// One is being filled, one is being written, and one waits in between.
const PARCELS: usize = 3;
/// How often a thread that waits for room in the pipe looks whether to end.
const LOOK_FOR_THE_END: Duration = Duration::from_millis(20);

struct Shared {
    has_returned: Event,
    is_ending: AtomicBool,
}

pub struct Writer {
    spare: Vec<Parcel>,
    /// Dropping it ends the thread.
    to_write: Option<Sender<Parcel>>,
    written: Receiver<io::Result<Parcel>>,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

fn write_all(mut output: &File, mut bytes: &[u8], shared: &Shared) -> io::Result<()> {
    while !bytes.is_empty() && !shared.is_ending.load(Relaxed) {
        match output.write(bytes) {
            Ok(len) => bytes = &bytes[len..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                poll(&mut [PollFd::new(&output, PollFlags::OUT)], Some(LOOK_FOR_THE_END));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

impl Writer {
    /// `output` must not block.
    pub fn start(output: File) -> Result<Self> {
        let shared = Arc::new(Shared { has_returned: Event::new()?, is_ending: false.into() });
        let (to_write, parcels) = channel::<Parcel>();
        let (give_back, written) = channel();
        let their_shared = shared.clone();
        let work = move || {
            for parcel in parcels {
                let outcome = write_all(&output, parcel.bytes(), &their_shared);
                let _ = give_back.send(outcome.map(|()| parcel));
                their_shared.has_returned.signal();
            }
        };
        Ok(Self {
            spare: (0..PARCELS).map(|_| Parcel::new()).collect(),
            to_write: Some(to_write),
            written,
            shared,
            thread: Some(spawn("pipe", work).context("cannot start a thread for the pipe")?),
        })
    }

    fn take_back(&mut self) -> Result<()> {
        for parcel in self.written.try_iter() {
            self.spare.push(parcel.context("the pipe has broken")?);
        }
        Ok(())
    }

    /// Whether [`Self::send`] may be called. It is here that a failed write shows.
    pub fn has_room(&mut self) -> Result<bool> {
        self.take_back()?;
        if self.spare.is_empty() {
            // Whatever comes back after the second look leaves the event set.
            self.shared.has_returned.clear();
            self.take_back()?;
        }
        Ok(!self.spare.is_empty())
    }

    pub fn has_written_all(&mut self) -> Result<bool> {
        self.take_back()?;
        Ok(self.spare.len() == PARCELS)
    }

    /// While there is no room, the event that is set once there is.
    pub fn awaited(&self) -> Option<&Event> {
        self.spare.is_empty().then_some(&self.shared.has_returned)
    }

    /// Has `pack` fill a parcel, and returns the length of its frame.
    pub fn send(&mut self, pack: impl FnOnce(&mut Parcel) -> Result<()>) -> Result<usize> {
        let mut parcel = self.spare.pop().context("the pipe has no room")?;
        if let Err(error) = pack(&mut parcel) {
            self.spare.push(parcel);
            return Err(error);
        }
        let len = parcel.bytes().len();
        match &self.to_write {
            Some(to_write) if to_write.send(parcel).is_ok() => Ok(len),
            _ => bail!("the pipe's thread has ended"),
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.is_ending.store(true, Relaxed);
        self.to_write = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
