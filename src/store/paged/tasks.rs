//! Numbered records of a queue's unfinished work. They are reused, so their buffers are too.

use std::ops::{Index, IndexMut};

#[derive(Default)]
pub struct Tasks<T> {
    all: Vec<T>,
    unused: Vec<u32>,
}

impl<T: Default> Tasks<T> {
    /// The number of a task that holds whatever its last use left in it.
    #[inline]
    pub fn begin(&mut self) -> u32 {
        self.unused.pop().unwrap_or_else(|| {
            self.all.push(T::default());
            self.all.len() as u32 - 1
        })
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

    /// Every task, whether it is running or not.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.all.iter_mut()
    }
}

impl<T> Index<u32> for Tasks<T> {
    type Output = T;

    #[inline]
    fn index(&self, number: u32) -> &T {
        &self.all[number as usize]
    }
}

impl<T> IndexMut<u32> for Tasks<T> {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut T {
        &mut self.all[number as usize]
    }
}
