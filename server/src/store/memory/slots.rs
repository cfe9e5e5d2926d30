//! A dense array that grows by pages, so that it has little spare room and never moves what it holds.

use std::ops::{Index, IndexMut};

const PAGE: usize = 64;

pub struct Slots<T> {
    /// All but the last are full, and none is empty.
    pages: Vec<Vec<T>>,
}

impl<T> Slots<T> {
    pub const fn new() -> Self {
        Self { pages: Vec::new() }
    }

    pub fn len(&self) -> u32 {
        self.pages.last().map_or(0, |last| (self.pages.len() - 1) * PAGE + last.len()) as u32
    }

    pub fn push(&mut self, item: T) {
        match self.pages.last_mut() {
            Some(page) if page.len() < PAGE => page.push(item),
            _ => self.pages.push_mut(Vec::with_capacity(PAGE)).push(item),
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let item = self.pages.last_mut()?.pop();
        self.pages.pop_if(|page| page.is_empty());
        item
    }
}

impl<T> Index<u32> for Slots<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        &self.pages[index as usize / PAGE][index as usize % PAGE]
    }
}

impl<T> IndexMut<u32> for Slots<T> {
    fn index_mut(&mut self, index: u32) -> &mut T {
        &mut self.pages[index as usize / PAGE][index as usize % PAGE]
    }
}
