//! Faults on a real device. With the `sabotage` switch, its fault file may hold `poison`, which
//! sends one kernel to an address that is not mapped, or `stall`, which hides all completions.

use super::faults::Faults;
use crate::device::{Engine, Info, Job, Lane, Mover, Place, Result, Staging};

pub fn sabotage(lane: Box<dyn Lane>, info: &Info) -> Box<dyn Lane> {
    if crate::sys::test_switch::on("sabotage") {
        Box::new(Saboteur { lane, faults: Faults::of(info) })
    } else {
        lane
    }
}

struct Saboteur {
    lane: Box<dyn Lane>,
    faults: Faults,
}

impl Lane for Saboteur {
    fn staging(&self) -> Staging {
        self.lane.staging()
    }

    fn restrict(&mut self, only: Option<Mover>) {
        self.lane.restrict(only);
    }

    unsafe fn submit(&mut self, jobs: &[Job], engine: Engine) -> Result<usize> {
        let short_copy = jobs[0].len <= 4096 && jobs[0].op != crate::device::Op::Zero;
        if short_copy && self.faults.has("poison") && self.faults.clear() {
            // SAFETY: nothing is mapped at this address, so the GPU faults and touches nothing.
            return unsafe {
                self.lane.submit(&[Job { disk: Place::flat(4096), ..jobs[0] }], Engine::Kernel)
            };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.lane.submit(jobs, engine) }
    }

    fn poll(&mut self) -> Result<usize> {
        if self.faults.has("stall") { Ok(0) } else { self.lane.poll() }
    }

    fn rest(&mut self) {
        self.lane.rest();
    }

    fn keep_ready(&mut self, engine: Engine) -> Result<()> {
        self.lane.keep_ready(engine)
    }

    fn settle(&mut self) {
        self.lane.settle();
    }
}
