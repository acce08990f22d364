//! Faults on a real device. With the `sabotage` switch, its fault file may hold `poison`, which
//! sends one kernel to an address that is not mapped, or `stall`, which hides all completions.

use super::faults::Faults;
use crate::device::{DeviceQueue, Engine, Info, Job, Mover, Place, Result, Staging};

pub fn sabotage(device_queue: Box<dyn DeviceQueue>, info: &Info) -> Box<dyn DeviceQueue> {
    if crate::sys::test_switch::on("sabotage") {
        Box::new(Saboteur { device_queue, faults: Faults::of(info) })
    } else {
        device_queue
    }
}

struct Saboteur {
    device_queue: Box<dyn DeviceQueue>,
    faults: Faults,
}

impl DeviceQueue for Saboteur {
    fn staging(&self) -> Staging {
        self.device_queue.staging()
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.device_queue.restrict(only);
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let short_copy = jobs[0].len <= 4096 && jobs[0].op != crate::device::Op::Zero;
        if short_copy && self.faults.has("poison") && self.faults.clear() {
            // SAFETY: nothing is mapped at this address, so the GPU faults and touches nothing.
            return unsafe {
                self.device_queue
                    .submit(&[Job { disk: Place::flat(4096), ..jobs[0] }], Engine::Kernel)
            };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.device_queue.submit(jobs, engine) }
    }

    fn poll(&mut self) -> Result<usize> {
        if self.faults.has("stall") { Ok(0) } else { self.device_queue.poll() }
    }

    fn rest(&mut self) {
        self.device_queue.rest();
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        self.device_queue.keep_ready(engine)
    }

    fn settle(&mut self) {
        self.device_queue.settle();
    }
}
