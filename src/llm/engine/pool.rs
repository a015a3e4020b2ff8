//! The pages of the cache: who holds them, and which prefixes they keep.

use std::collections::{BTreeMap, HashMap};

use crate::llm::step::PAGE;

/// All that a page's keys and values depend on, besides its own tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Prefix {
    Empty {
        tenant: u64,
        has_long_rope: bool,
    },
    /// The text that ends with a shared page. No number is used twice, so an evicted page's
    /// successors are never taken for those of its next contents.
    Shared(u64),
}

/// What a page has read: its tokens, and a digest of the images among them.
pub(super) type Contents = ([u32; PAGE], u64);

type Key = (Prefix, Contents);

/// How likely a page that nobody holds is to be wanted again. The unlikely ones are evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reuse {
    Unlikely,
    #[default]
    Likely,
}

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    /// Its place in `Pool::kept`, while nobody holds it.
    released: (Reuse, u64),
    key: Option<Box<Key>>,
}

#[derive(Default)]
pub(super) struct Pool {
    /// The most pages that there may be.
    pub capacity: usize,
    /// Those that have ever been used, which are all that need memory.
    pages: Vec<Page>,
    /// Those of them with nothing in them.
    free: Vec<usize>,
    /// Shared pages that nobody holds, in the order of their eviction.
    kept: BTreeMap<(Reuse, u64), usize>,
    /// Each shared page, and the prefix that ends with it.
    shared: HashMap<Key, (usize, Prefix)>,
    clock: u64,
}

impl Pool {
    /// One more than the highest page that has been used.
    pub fn extent(&self) -> usize {
        self.pages.len()
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.free.len() - self.kept.len()
    }

    /// Whether a sequence can hold `count` pages, of which these were found.
    pub fn has_room(&self, count: usize, found: &[usize]) -> bool {
        let held = found.iter().filter(|&&page| self.is_held(page)).count();
        self.held() + count - held <= self.capacity
    }

    fn is_held(&self, page: usize) -> bool {
        self.pages[page].holders > 0
    }

    /// Lowers the capacity, and forgets the pages beyond it. Nobody may hold those.
    pub fn truncate(&mut self, capacity: usize) {
        self.capacity = self.capacity.min(capacity);
        self.pages.truncate(capacity);
        self.free.retain(|&page| page < capacity);
        self.kept.retain(|_, page| *page < capacity);
        self.shared.retain(|_, (page, _)| *page < capacity);
    }

    /// A page to write to. It evicts a kept one only if the pool cannot grow.
    pub fn allocate(&mut self) -> Option<usize> {
        if self.free.is_empty() && self.pages.len() < self.capacity {
            self.free.push(self.pages.len());
            self.pages.push(Page::default());
        }
        let page = self.free.pop().or_else(|| Some(self.kept.pop_first()?.1))?;
        if let Some(key) = self.pages[page].key.take() {
            self.shared.remove(&*key);
        }
        self.pages[page].holders = 1;
        Some(page)
    }

    /// The page that has these contents after this prefix, and the prefix that ends with it.
    pub fn find(&self, prefix: Prefix, contents: &Contents) -> Option<(usize, Prefix)> {
        self.shared.get(&(prefix, *contents)).copied()
    }

    /// Adds a holder to a page that was found.
    pub fn hold(&mut self, page: usize) {
        if !self.is_held(page) {
            self.kept.remove(&self.pages[page].released);
        }
        self.pages[page].holders += 1;
    }

    pub fn release(&mut self, page: usize, reuse: Reuse) {
        let Page { holders, released, key } = &mut self.pages[page];
        *holders -= 1;
        match (*holders, key) {
            (0, None) => self.free.push(page),
            (0, Some(_)) => {
                self.clock += 1;
                *released = (reuse, self.clock);
                self.kept.insert(*released, page);
            }
            _ => {}
        }
    }

    /// Offers a full page to others, and answers as [`Self::find`] would. If another page has the
    /// same contents, the caller holds that one instead.
    pub fn share(&mut self, page: usize, prefix: Prefix, contents: &Contents) -> (usize, Prefix) {
        if let Some(found) = self.find(prefix, contents) {
            self.hold(found.0);
            self.release(page, Reuse::Likely);
            return found;
        }
        self.clock += 1;
        let (key, entry) = ((prefix, *contents), (page, Prefix::Shared(self.clock)));
        self.pages[page].key = Some(Box::new(key));
        self.shared.insert(key, entry);
        entry
    }
}
