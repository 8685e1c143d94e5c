//! Allocates the KV cache for paged attention, a page (vLLM's block) at a time. A slot holds one token's keys and
//! values. No tensors here.

use std::{cell::RefCell, collections::BTreeSet, ops::Range, rc::Rc};

type Returned = Rc<RefCell<BTreeSet<usize>>>;

/// It is free again once it is dropped.
pub struct Page {
    pub slots: Range<usize>,
    returned: Returned,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.returned.borrow_mut().insert(self.slots.start);
    }
}

pub struct PageAllocator {
    pub size: usize,
    count: usize,
    /// How many have ever been handed out. They are the lowest, so the cache need only be that large.
    reached: usize,
    returned: Returned,
}

impl PageAllocator {
    /// It takes no part in attention. Rows that only pad a pass write to it.
    pub const PAD_SLOT: usize = 0;

    /// Has room for any sequence of `tokens`, whose prompt and output may each end in a page of their own.
    pub fn new(tokens: usize, size: usize) -> Self {
        Self { size, count: tokens.div_ceil(size) + 1, reached: 0, returned: Rc::default() }
    }

    pub fn free(&self) -> usize {
        self.count - self.reached + self.returned.borrow().len()
    }

    /// The slots that the cache must have now, and the most that it ever must.
    pub fn slots(&self) -> [usize; 2] {
        [self.reached, self.count].map(|pages| Self::PAD_SLOT + 1 + pages * self.size)
    }

    /// Starts again from the lowest, if none is held. Returns whether it did.
    pub fn reset(&mut self) -> bool {
        let is_idle = self.free() == self.count;
        if is_idle {
            (self.reached, self.returned) = Default::default();
        }
        is_idle
    }

    pub fn allocate(&mut self) -> Page {
        assert!(self.free() > 0, "the cache is full");
        let lowest = self.returned.borrow_mut().pop_first();
        let start = lowest.unwrap_or_else(|| {
            self.reached += 1;
            self.slots()[0] - self.size
        });
        Page { slots: start..start + self.size, returned: self.returned.clone() }
    }
}
