//! A thread that runs batches of jobs in order, for the devices that have no GPU to do so.

use std::sync::mpsc::{Receiver, Sender, channel};

use super::{Error, Place, Result, Staging};
use crate::sys::mapping::Mapping;

/// Turns batches of jobs `J` into results `R`.
pub struct JobThread<J, R> {
    pub staging: Staging,
    /// The batches whose results have not been taken yet.
    pub pending: usize,
    batches: Sender<Vec<J>>,
    results: Receiver<Result<R>>,
}

impl<J: Send + 'static, R: Send + 'static> JobThread<J, R> {
    pub fn spawn(
        name: &str,
        staging_len: usize,
        mut run: impl FnMut(Vec<J>) -> Result<R> + Send + 'static,
    ) -> Result<Self> {
        let buffer = Mapping::anonymous(staging_len)?;
        let cpu = buffer.as_ptr() as usize;
        let (batches, inbox) = channel();
        let (outbox, results) = channel();
        crate::sys::spawn(name, move || {
            // The thread owns the staging buffer, so that it outlasts even a job that is stuck.
            let _buffer = buffer;
            for batch in inbox {
                let _ = outbox.send(run(batch));
            }
        })?;
        let staging = Staging { cpu, place: Place::flat(cpu as u64), len: staging_len };
        Ok(Self { staging, pending: 0, batches, results })
    }

    /// Starts `batch`, and returns its length.
    pub fn send(&mut self, batch: Vec<J>) -> Result<usize> {
        let len = batch.len();
        self.batches.send(batch).map_err(|_| Error::other("the device's thread has ended"))?;
        self.pending += 1;
        Ok(len)
    }

    /// The results that have arrived. It does not block.
    pub fn finished(&mut self) -> impl Iterator<Item = Result<R>> {
        self.results.try_iter().inspect(|_| self.pending -= 1)
    }

    /// Blocks until every batch is over.
    #[cfg(feature = "test-hooks")]
    pub fn wait(&mut self) {
        self.results.iter().take(std::mem::take(&mut self.pending)).for_each(drop);
    }
}
