//! One thread's staging buffer, and its jobs' places in a shared queue.

use std::collections::VecDeque;
use std::sync::Arc;

use super::buffer::Buffer;
use super::context::Context;
use super::queue::Queue;
use crate::device::{Engine, Job, Lane, Result, Staging};

const STAGING: usize = 512 << 10;

pub struct VulkanLane {
    queue: Arc<Queue>,
    host: Buffer,
    host_address: usize,
    /// Each unfinished group of jobs: its batch's number, and how many they are.
    groups: VecDeque<(u64, usize)>,
}

impl VulkanLane {
    pub fn new(context: &Arc<Context>, queue: Arc<Queue>) -> Result<Self> {
        let (host, host_address) = Buffer::staging(context, STAGING)?;
        Ok(Self { queue, host, host_address, groups: VecDeque::new() })
    }
}

impl Lane for VulkanLane {
    fn staging(&self) -> Staging {
        Staging { cpu: self.host_address, place: self.host.start(), len: STAGING }
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        // SAFETY: the caller's promise is the same.
        let added = unsafe { self.queue.add(jobs, engine, !self.groups.is_empty()) };
        let Some((batch, taken)) = added else { return Ok(0) };
        self.groups.push_back((batch, taken));
        self.queue.advance().map(|()| taken)
    }

    fn poll(&mut self) -> Result<usize> {
        self.queue.advance()?;
        let over = |(batch, _): &mut (u64, usize)| self.queue.has_finished(*batch);
        Ok(std::iter::from_fn(|| self.groups.pop_front_if(over)).map(|(_, jobs)| jobs).sum())
    }

    fn settle(&mut self) {
        if let Some(&(last, _)) = self.groups.back() {
            self.queue.settle(last);
        }
    }
}

impl Drop for VulkanLane {
    fn drop(&mut self) {
        self.settle();
    }
}
