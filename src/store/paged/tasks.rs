//! A queue's unfinished reads, or its writes. Each is a *task*, which may take several jobs.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use crate::store::request::Progress;

#[derive(Default)]
pub struct Task<T> {
    pub request: u32,
    /// How many of its jobs are running.
    pub jobs: u32,
    pub failed: bool,
    pub work: T,
}

/// Tasks by their numbers. They are reused, so their buffers are too.
#[derive(Default)]
pub struct Tasks<T> {
    /// Every task, whether it is running or not.
    pub all: Vec<Task<T>>,
    unused: Vec<u32>,
    /// A task of which the device could not take all. No other starts before it has.
    pub stalled: Option<u32>,
    /// Tasks whose jobs have all ended, the oldest first.
    pub arrived: VecDeque<u32>,
}

impl<T: Default> Tasks<T> {
    /// The number of a task for `request`. Its `work` is whatever its last use has left.
    #[inline]
    pub fn begin(&mut self, request: u32) -> u32 {
        let number = self.unused.pop().unwrap_or_else(|| {
            self.all.push(Task::default());
            self.all.len() as u32 - 1
        });
        let task = &mut self[number];
        (task.request, task.jobs, task.failed) = (request, 0, false);
        number
    }

    /// Takes note of how much of a task the device has taken.
    #[inline]
    pub fn note_progress(&mut self, number: u32, progress: Progress) {
        let task = &mut self[number];
        task.failed |= progress == Progress::Failed;
        if progress == Progress::Blocked {
            self.stalled = Some(number);
        } else if task.jobs == 0 {
            self.arrived.push_back(number);
        }
    }

    #[inline]
    pub fn job_ended(&mut self, number: u32, succeeded: bool) {
        let task = &mut self[number];
        task.jobs -= 1;
        task.failed |= !succeeded;
        if task.jobs == 0 && self.stalled != Some(number) {
            self.arrived.push_back(number);
        }
    }

    #[inline]
    pub fn end(&mut self, number: u32) {
        self.unused.push(number);
    }

    /// How many have begun and not ended.
    #[inline]
    pub fn running(&self) -> usize {
        self.all.len() - self.unused.len()
    }
}

impl<T> Index<u32> for Tasks<T> {
    type Output = Task<T>;

    #[inline]
    fn index(&self, number: u32) -> &Task<T> {
        &self.all[number as usize]
    }
}

impl<T> IndexMut<u32> for Tasks<T> {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut Task<T> {
        &mut self.all[number as usize]
    }
}
