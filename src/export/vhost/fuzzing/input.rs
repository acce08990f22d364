//! A fuzzer's bytes, read as a series of choices.

pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// A number below `limit`, which is at most 65536. Once the input has run out, it is 0.
    pub fn below(&mut self, limit: u64) -> u64 {
        let mut next = || u64::from(self.0.split_off_first().copied().unwrap_or(0));
        (if limit <= 256 { next() } else { next() | next() << 8 }) % limit
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// True once in `times`, and never once the input has run out.
    pub fn once_in(&mut self, times: u64) -> bool {
        self.below(times) == times - 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
