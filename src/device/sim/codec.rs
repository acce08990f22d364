//! The simulated GPU's codec: the CPU's code, on a thread of its own for each compressor and decompressor.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::gpu::Gpu;
use super::pin::SimPin;
use crate::device::block::{self, Compressed, PAGE};
use crate::device::{
    Codec, CompressJob, Compressor, DecompressJob, Decompressor, Engine, Error, ErrorKind, Job,
    MIN_STAGING, Op, Place, Result, Staging,
};
use crate::sys::mapping::Mapping;

/// Few, so that tests often meet the end of a batch.
const PAGES_IN_A_BATCH: usize = 256;

pub struct SimCodec(pub Arc<Gpu>);

impl Codec for SimCodec {
    fn has_neighbour(&self, _: u64) -> bool {
        self.0.faults.has("neighbour")
    }

    fn open_compressor(&self) -> Result<Box<dyn Compressor>> {
        let worker = Worker::new(&self.0, "packer", PAGES_IN_A_BATCH * PAGE, compress)?;
        Ok(Box::new(SimCompressor { worker, outcomes: Vec::new() }))
    }

    fn open_decompressor(&self) -> Result<Box<dyn Decompressor>> {
        Ok(Box::new(Worker::new(&self.0, "unpacker", MIN_STAGING, decompress)?))
    }
}

/// A thread that turns batches of jobs `J` into results `R`, and its host memory.
struct Worker<J, R> {
    host: Mapping,
    batches: Sender<Vec<J>>,
    results: Receiver<Result<Vec<R>>>,
    pending: usize,
}

impl<J: Send + 'static, R: Send + 'static> Worker<J, R> {
    /// `part` is its name in the fault words. `work` does one job, sloppily or not.
    fn new(
        gpu: &Arc<Gpu>,
        part: &'static str,
        host_len: usize,
        work: unsafe fn(&J, bool) -> Result<R>,
    ) -> Result<Self> {
        if gpu.faults.has(&format!("no-{part}")) {
            return Err(Error::new(ErrorKind::OutOfMemory, "SIM_ERROR_FULL"));
        }
        let (batches, inbox) = channel::<Vec<J>>();
        let (outbox, results) = channel();
        let gpu = gpu.clone();
        let run = move |batch: Vec<J>| {
            gpu.suffer_faults(|used| used == part)?;
            let halted = gpu.halted.read();
            if *halted || gpu.skips(batch.len()) {
                return Err(Error::new(ErrorKind::Lost, "SIM_ERROR_NO_RECEIPT"));
            }
            let sloppy = gpu.faults.has(&format!("sloppy={part}"));
            // SAFETY: whoever submitted the job keeps its memory alive.
            batch.iter().map(|job| unsafe { work(job, sloppy) }).collect()
        };
        crate::sys::spawn("sim-codec", move || {
            inbox.iter().try_for_each(|batch| outbox.send(run(batch)).map_err(drop))
        })?;
        Ok(Self { host: Mapping::anonymous(host_len)?, batches, results, pending: 0 })
    }

    fn host(&self) -> Staging {
        let cpu = self.host.as_ptr() as usize;
        Staging { cpu, place: Place::flat(cpu as u64), len: self.host.len() }
    }

    fn send(&mut self, batch: Vec<J>) {
        if self.batches.send(batch).is_ok() {
            self.pending += 1;
        }
    }

    fn collect(&mut self, results: &mut Vec<R>) -> Result<()> {
        for batch in self.results.try_iter() {
            self.pending -= 1;
            results.extend(batch?);
        }
        Ok(())
    }

    fn wait(&mut self) {
        self.results.iter().take(std::mem::take(&mut self.pending)).for_each(drop);
    }
}

/// A job, and the address for its block.
type Compressing = (CompressJob, usize);

/// # Safety
/// The job's page and its place in the output are alive.
unsafe fn compress(&(job, output): &Compressing, sloppy: bool) -> Result<Compressed> {
    // SAFETY: as the caller promises. The page is read once, since it may be changing.
    let (page, block) =
        unsafe { ((job.page.address as *const [u8; PAGE]).read(), &mut *(output as *mut _)) };
    let compressed = block::compress(&page, job.salt, block);
    if let Compressed::Block { len } = compressed {
        block[len - 1] ^= u8::from(sloppy);
    }
    Ok(compressed)
}

/// # Safety
/// The job's block, page and pin are alive.
unsafe fn decompress(job: &DecompressJob, sloppy: bool) -> Result<bool> {
    // SAFETY: as the caller promises.
    let stored = unsafe { std::slice::from_raw_parts(job.block.address as _, job.len as usize) };
    let mut page = [0; PAGE];
    if !block::decompress(stored, job.key, &mut page) {
        return Ok(false);
    }
    page[PAGE - 1] ^= u8::from(sloppy);
    // SAFETY: as the caller promises.
    unsafe {
        match (job.host.handle as *const SimPin).as_ref() {
            Some(pin) => {
                let disk = Place::flat(page.as_mut_ptr() as u64);
                pin.run(&Job { op: Op::Read, disk, host: job.host, len: PAGE })?;
            }
            None => (job.host.address as *mut [u8; PAGE]).write(page),
        }
    }
    Ok(true)
}

struct SimCompressor {
    worker: Worker<Compressing, Compressed>,
    outcomes: Vec<Compressed>,
}

impl Compressor for SimCompressor {
    fn output(&self) -> Staging {
        self.worker.host()
    }

    unsafe fn start(&mut self, jobs: &[CompressJob], _: Engine) -> Result<()> {
        assert!(self.worker.pending == 0 && jobs.len() <= PAGES_IN_A_BATCH);
        self.outcomes.clear();
        let outputs = (self.output().cpu..).step_by(PAGE);
        self.worker.send(jobs.iter().copied().zip(outputs).collect());
        Ok(())
    }

    fn poll(&mut self) -> Result<bool> {
        self.worker.collect(&mut self.outcomes)?;
        Ok(self.worker.pending == 0)
    }

    fn outcome(&self, index: usize) -> Compressed {
        self.outcomes[index]
    }

    fn settle(&mut self) {
        self.worker.wait();
    }
}

impl Decompressor for Worker<DecompressJob, bool> {
    fn staging(&self) -> Staging {
        self.host()
    }

    unsafe fn submit(&mut self, jobs: &[DecompressJob], _: Engine) -> Result<usize> {
        let taken = if self.pending < 4 { jobs.len().min(100) } else { 0 };
        if taken > 0 {
            self.send(jobs[..taken].to_vec());
        }
        Ok(taken)
    }

    fn poll(&mut self, intact: &mut Vec<bool>) -> Result<()> {
        self.collect(intact)
    }

    fn settle(&mut self) {
        self.wait();
    }
}
