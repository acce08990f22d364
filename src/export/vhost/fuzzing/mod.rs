//! Fuzz targets, which `fuzz/` runs under libFuzzer and the tests run on seeded inputs.

#[cfg(test)]
mod against_virtio_queue;
mod input;
mod messages;
mod requests;

pub use self::messages::messages;
pub use self::requests::{chain, requests};

#[cfg(test)]
mod tests {
    fn seeded_inputs(count: u64) -> impl Iterator<Item = [u8; 200]> {
        (0..count).map(|seed| {
            let mut input = [0; 200];
            fastrand::Rng::with_seed(seed).fill(&mut input);
            input
        })
    }

    #[test]
    fn seeded_inputs_pass_the_chain_and_request_targets() {
        for input in seeded_inputs(3000) {
            super::chain(&input);
            super::requests(&input);
        }
    }

    #[test]
    fn seeded_inputs_pass_the_message_target() {
        for input in seeded_inputs(600) {
            super::messages(&input);
        }
    }
}
