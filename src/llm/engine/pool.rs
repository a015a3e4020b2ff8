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

type Key = (Prefix, [u32; PAGE]);

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    /// Its place in `Pool::kept`, while nobody holds it.
    released_at: u64,
    key: Option<Box<Key>>,
}

pub(super) struct Pool {
    pages: Vec<Page>,
    /// Pages with nothing in them.
    free: Vec<usize>,
    /// Shared pages that nobody holds, the least recently used first.
    kept: BTreeMap<u64, usize>,
    /// Each shared page, and the prefix that ends with it.
    shared: HashMap<Key, (usize, Prefix)>,
    clock: u64,
}

impl Pool {
    pub fn new(pages: usize) -> Self {
        let (kept, shared, clock) = Default::default();
        Self {
            pages: vec![Page::default(); pages],
            free: (0..pages).rev().collect(),
            kept,
            shared,
            clock,
        }
    }

    pub fn held(&self) -> usize {
        self.pages.len() - self.available()
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.kept.len()
    }

    pub fn is_held(&self, page: usize) -> bool {
        self.pages[page].holders > 0
    }

    /// A page to write to. It evicts a kept one if it must.
    pub fn allocate(&mut self) -> Option<usize> {
        let page = self.free.pop().or_else(|| Some(self.kept.pop_first()?.1))?;
        if let Some(key) = self.pages[page].key.take() {
            self.shared.remove(&*key);
        }
        self.pages[page].holders = 1;
        Some(page)
    }

    /// The page that has these tokens after this prefix, and the prefix that ends with it.
    pub fn find(&self, prefix: Prefix, tokens: &[u32; PAGE]) -> Option<(usize, Prefix)> {
        self.shared.get(&(prefix, *tokens)).copied()
    }

    /// Adds a holder to a page that was found.
    pub fn hold(&mut self, page: usize) {
        if !self.is_held(page) {
            self.kept.remove(&self.pages[page].released_at);
        }
        self.pages[page].holders += 1;
    }

    pub fn release(&mut self, page: usize) {
        let Page { holders, released_at, key } = &mut self.pages[page];
        *holders -= 1;
        match (*holders, key) {
            (0, None) => self.free.push(page),
            (0, Some(_)) => {
                self.clock += 1;
                *released_at = self.clock;
                self.kept.insert(self.clock, page);
            }
            _ => {}
        }
    }

    /// Offers a full page to others, and answers as [`Self::find`] would. If another page has the
    /// same contents, the caller holds that one instead.
    pub fn share(&mut self, page: usize, prefix: Prefix, tokens: &[u32; PAGE]) -> (usize, Prefix) {
        if let Some(found) = self.find(prefix, tokens) {
            self.hold(found.0);
            self.release(page);
            return found;
        }
        self.clock += 1;
        let (key, entry) = ((prefix, *tokens), (page, Prefix::Shared(self.clock)));
        self.pages[page].key = Some(Box::new(key));
        self.shared.insert(key, entry);
        entry
    }
}
