//! Tells from the shader's waits whether a *neighbour*, another program, is using the GPU.
//!
//! Vulkan shows no other process. But a GPU that is shared by time slices makes each batch wait a
//! millisecond or more for its turn, and takes that turn from the other program. The copy engine
//! does neither. So once batches spend much of their time waiting, the shader gives way to the copy
//! engine. Empty batches, which no request waits for, then probe whether the GPU is free again.
//!
//! A GPU that runs both programs side by side shows no waits, and keeps the shader.

/// A batch may take this long beyond its bytes. A time slice is longer, and a free GPU far quicker.
const ALLOWANCE_NS: u64 = 500_000;
/// Slower than any link on which the shader is much faster than the copy engine.
const BYTES_PER_NS: u64 = 4;
/// The shader gives way once its waits exceed a quarter of its time by this much.
const TOLERANCE_NS: u64 = 10_000_000;
/// One wait counts for no more than this, so that a single hiccup is no neighbour.
const LONGEST_COUNTED_NS: u64 = 4_000_000;
/// Each probe that meets a neighbour takes a turn from it, so those are rare.
const PROBE_PAUSE_NS: u64 = 100_000_000;
/// One probe may hit the end of a time slice or the gap between two frames. So it takes this many
/// prompt ones in a row, this far apart, to bring the shader back.
const PROBES_TO_RETURN: u32 = 8;
const PROBE_SPACING_NS: u64 = 1_000_000;

/// How long a batch took. Only bounds are known, since the thread that polls may be held up.
pub struct Timing {
    pub bytes: usize,
    /// Until it was last seen running.
    pub at_least_ns: u64,
    /// Until it was first seen finished.
    pub at_most_ns: u64,
}

pub enum Neighbours {
    Absent { waited_ns: u64 },
    Present { prompt_probes: u32, next_probe: u64 },
}

impl Neighbours {
    pub const NONE: Self = Self::Absent { waited_ns: 0 };

    pub fn are_present(&self) -> bool {
        matches!(self, Self::Present { .. })
    }

    pub fn probe_is_due(&self, now: u64) -> bool {
        matches!(*self, Self::Present { next_probe, .. } if now >= next_probe)
    }

    /// Learns from a batch or probe that has just finished.
    pub fn note(&mut self, timing: Timing, now: u64) {
        let allowed_ns = ALLOWANCE_NS + timing.bytes as u64 / BYTES_PER_NS;
        let still_there = Self::Present { prompt_probes: 0, next_probe: now + PROBE_PAUSE_NS };
        *self = match *self {
            Self::Absent { mut waited_ns } => {
                let took_ns = timing.at_least_ns.min(LONGEST_COUNTED_NS);
                if timing.at_least_ns > allowed_ns {
                    waited_ns += took_ns;
                }
                waited_ns = waited_ns.saturating_sub(took_ns / 4);
                if waited_ns > TOLERANCE_NS { still_there } else { Self::Absent { waited_ns } }
            }
            Self::Present { .. } if timing.at_most_ns > allowed_ns => still_there,
            Self::Present { prompt_probes, .. } if prompt_probes + 1 < PROBES_TO_RETURN => {
                let next_probe = now + PROBE_SPACING_NS;
                Self::Present { prompt_probes: prompt_probes + 1, next_probe }
            }
            Self::Present { .. } => Self::NONE,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const US: u64 = 1000;
    const MS: u64 = 1000 * US;

    fn took(ns: u64, bytes: usize) -> Timing {
        Timing { bytes, at_least_ns: ns, at_most_ns: ns }
    }

    /// Whether a pattern of batches, repeated, ever makes the shader give way.
    fn gives_way_to(pattern: impl Fn(u32) -> Timing) -> bool {
        let mut neighbours = Neighbours::NONE;
        (0..10_000).any(|batch| {
            neighbours.note(pattern(batch), 0);
            neighbours.are_present()
        })
    }

    #[test]
    fn time_slices_are_noticed_whether_or_not_the_shader_keeps_its_own() {
        assert!(gives_way_to(|_| took(2 * MS, 1 << 20)));
        assert!(gives_way_to(|batch| took(if batch % 80 == 0 { 2 * MS } else { 25 * US }, 4096)));
    }

    #[test]
    fn hiccups_large_batches_and_a_descheduled_thread_are_no_neighbour() {
        assert!(!gives_way_to(|batch| took(if batch % 1000 == 0 { 90 * MS } else { 25 * US }, 0)));
        assert!(!gives_way_to(|_| took(5 * MS, 32 << 20)));
        assert!(!gives_way_to(|_| Timing { bytes: 0, at_least_ns: 5 * US, at_most_ns: 9 * MS }));
    }

    #[test]
    fn the_shader_returns_only_after_an_unbroken_series_of_prompt_probes() {
        let mut neighbours = Neighbours::Present { prompt_probes: 0, next_probe: 0 };
        for _ in 1..PROBES_TO_RETURN {
            neighbours.note(took(20 * US, 0), 0);
        }
        neighbours.note(took(2 * MS, 0), 0);
        assert!(!neighbours.probe_is_due(99 * MS) && neighbours.probe_is_due(100 * MS));
        for _ in 0..PROBES_TO_RETURN {
            assert!(neighbours.are_present());
            neighbours.note(took(20 * US, 0), 100 * MS);
        }
        assert!(!neighbours.are_present() && !neighbours.probe_is_due(u64::MAX));
    }
}
