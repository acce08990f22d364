//! One device's codec: loading and proving it on first use, and whether to use it right now.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::proof::{Failure, prove};
use super::watched::Watched;
use crate::device::{Api, Class, Codec, Decompressor, Engine, ErrorKind, Mover};
use crate::sys::now_ns;
use crate::transfer::health::{Health, State};
use crate::transfer::open_device::OpenDevice;

/// How long after a proof that could not run, as on a full card, the next is tried.
const RETRY_NS: u64 = 2_000_000_000;

#[derive(Default)]
pub struct DeviceCodec {
    /// The codec, or why it is never used.
    verdict: OnceLock<Result<Box<dyn Codec>, String>>,
    attempts: Mutex<Attempts>,
    /// When a queue may next start a thread for the proof.
    next_thread: AtomicU64,
    /// Kept for the next queue, because making and freeing one stalls the device's other work.
    pub(super) idle_decompressors: Mutex<Vec<Watched<dyn Decompressor>>>,
}

/// Locked for the whole of a proof.
#[derive(Default)]
struct Attempts {
    /// Left by a proof that could not run.
    loaded: Option<Box<dyn Codec>>,
    /// 0 until a proof could not run.
    not_before: u64,
}

impl DeviceCodec {
    /// Keeps it from ever being loaded.
    pub fn rule_out(&self, why: &str) {
        let _ = self.verdict.set(Err(why.into()));
    }

    /// Frees what it holds of the driver, unless that is being halted.
    pub fn close(&mut self, health: &Health) {
        for decompressor in self.idle_decompressors.get_mut().drain(..) {
            decompressor.close(health);
        }
        if health.state() >= State::Halting {
            std::mem::forget(std::mem::take(self));
        }
    }
}

impl OpenDevice {
    /// Whether the codec has passed its proof, or why it is not used. `None` until a disk wants it.
    pub fn codec_verdict(&self) -> Option<Result<(), &str>> {
        Some(self.codec.verdict.get()?.as_ref().map(drop).map_err(String::as_str))
    }

    /// The codec, if it is to be used right now. The first call starts its proof on another thread.
    #[inline]
    pub(super) fn codec_without_waiting(self: &Arc<Self>, engine: Engine) -> Option<&dyn Codec> {
        if self.codec.verdict.get().is_none() && self.may_have_codec(engine) {
            self.prove_codec_in_background();
        }
        self.usable_codec(engine)
    }

    /// Likewise, but it waits for the proof.
    pub(super) fn codec_once_proved(self: &Arc<Self>, engine: Engine) -> Option<&dyn Codec> {
        if self.codec.verdict.get().is_none() && self.may_have_codec(engine) {
            self.prove_codec();
        }
        self.usable_codec(engine)
    }

    #[inline]
    pub(super) fn usable_codec(&self, engine: Engine) -> Option<&dyn Codec> {
        let codec = self.codec.verdict.get()?.as_deref().ok()?;
        let gives_way = engine == Engine::Auto && codec.has_neighbour(now_ns());
        let is_good = self.health.state() == State::Good;
        (self.is_codec_wanted(engine) && !gives_way && is_good).then_some(codec)
    }

    #[inline]
    fn is_codec_wanted(&self, engine: Engine) -> bool {
        // A software driver runs shaders on the CPU, a hundred times slower than the CPU's own code.
        let is_software = self.info.api == Api::Vulkan && self.info.class == Class::Host;
        engine == Engine::Kernel || (engine == Engine::Auto && !is_software)
    }

    /// A GPU that cannot be trusted with a kernel that copies is not asked to run a harder one.
    fn may_have_codec(&self, engine: Engine) -> bool {
        self.is_codec_wanted(engine)
            && self.driver.has_codec()
            && self.ways().only_mover() != Some(Mover::CopyEngine)
            && self.health.state() == State::Good
    }

    #[cold]
    fn prove_codec_in_background(self: &Arc<Self>) {
        let now = now_ns();
        let due = |next: u64| (now >= next).then_some(now + RETRY_NS);
        if !self.codec.attempts.is_locked()
            && self.codec.next_thread.fetch_update(Relaxed, Relaxed, due).is_ok()
        {
            let device = self.clone();
            // Without a thread the CPU goes on decompressing, and a later call tries again.
            let _ = crate::sys::spawn("proof", move || device.prove_codec());
        }
    }

    fn prove_codec(self: &Arc<Self>) {
        let mut attempts = self.codec.attempts.lock();
        if self.codec.verdict.get().is_some() || now_ns() < attempts.not_before {
            return;
        }
        let why = match self.load_and_prove_codec(&mut attempts.loaded) {
            Ok(codec) => {
                log::info!("{} packs and unpacks pages itself", self.spec);
                let _ = self.codec.verdict.set(Ok(codec));
                return;
            }
            Err(Failure::Device(error)) if error.kind == ErrorKind::OutOfMemory => {
                if attempts.not_before == 0 {
                    let device = &self.spec;
                    log::warn!("{device}: the CPU packs until the GPU has room to do so: {error}");
                }
                attempts.not_before = now_ns() + RETRY_NS;
                return;
            }
            Err(Failure::Device(error)) => error.to_string(),
            Err(Failure::WrongBytes(why)) => format!("it failed its proof: {why}"),
        };
        log::warn!("{}: the CPU packs pages, since the GPU's codec is not used: {why}", self.spec);
        let _ = self.codec.verdict.set(Err(why));
    }

    /// A codec that has not passed stays in `loaded`, since a device loads it only once.
    fn load_and_prove_codec(
        self: &Arc<Self>,
        loaded: &mut Option<Box<dyn Codec>>,
    ) -> Result<Box<dyn Codec>, Failure> {
        let codec = match loaded.take() {
            Some(codec) => codec,
            None => self.call(|driver| driver.open_codec())?,
        };
        match prove(self, &*codec) {
            Ok(()) => Ok(codec),
            Err(failure) => {
                *loaded = Some(codec);
                Err(failure)
            }
        }
    }
}
