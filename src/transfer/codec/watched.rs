//! Calls to a compressor or an decompressor, under the same rules as calls to a device queue.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use crate::device::{Compressor, Decompressor, Result};
use crate::transfer::health::{Fault, Health, State};
use crate::transfer::monitor::DeviceQueueMonitor;

/// What both have to offer after an error.
pub trait Settle {
    fn settle(&mut self);
}

impl Settle for dyn Compressor {
    fn settle(&mut self) {
        Compressor::settle(self);
    }
}

impl Settle for dyn Decompressor {
    fn settle(&mut self) {
        Decompressor::settle(self);
    }
}

/// A compressor or an decompressor that the watchdog sees. Only [`Self::close`] frees it, since freeing
/// calls the driver.
pub struct Watched<T: ?Sized> {
    inner: ManuallyDrop<Box<T>>,
    pub monitor: Arc<DeviceQueueMonitor>,
    /// It has failed, and none of its jobs can touch memory any more.
    broken: bool,
}

impl<T: Settle + ?Sized> Watched<T> {
    pub fn new(inner: Box<T>, monitor: Arc<DeviceQueueMonitor>) -> Self {
        Self { inner: ManuallyDrop::new(inner), monitor, broken: false }
    }

    /// For questions that do not reach the driver.
    #[inline]
    pub fn get(&self) -> &T {
        &self.inner
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// An error fails the device, and waits for the jobs to stop. After `None`, they may still be
    /// running until [`Self::is_broken`], so the caller has to keep calling.
    #[inline]
    pub fn call<R>(
        &mut self,
        health: &Health,
        call: impl FnOnce(&mut T) -> Result<R>,
    ) -> Option<R> {
        if self.broken {
            return None;
        }
        match self.monitor.call(health, || call(&mut self.inner)) {
            Some(Ok(result)) => return Some(result),
            Some(Err(error)) => {
                health.fail(&error, Fault::Reported);
                self.broken = self.monitor.call(health, || self.inner.settle()).is_some();
            }
            None => self.broken = health.state() == State::Halted,
        }
        None
    }

    /// Frees it, unless that would call a driver that has failed. No job may be running.
    pub fn close(self, health: &Health) {
        let Self { inner, monitor, broken } = self;
        if !broken {
            monitor.call(health, || drop(ManuallyDrop::into_inner(inner)));
        }
    }
}
