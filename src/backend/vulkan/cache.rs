//! A bounded map whose values are each made once.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use super::instance::lock;
use crate::error::Result;

/// Entries in a generation. Without a bound, a process that compiles ever new graphs would only grow.
const GENERATION: usize = 1024;

/// Keeps what was asked for in this generation and the last. A value that is in use outlives that.
pub(super) struct Cache<K, V>(Mutex<[HashMap<K, Arc<Slot<V>>>; 2]>);

type Slot<V> = Mutex<Option<Arc<V>>>;

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V> Cache<K, V> {
    /// Only threads that want the same value wait for it. `make` must not use rayon: a thread that
    /// steals a task could then wait for itself.
    pub fn get(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        let slot = self.slot(key);
        let mut slot = lock(&slot);
        match &*slot {
            Some(value) => Ok(value.clone()),
            None => Ok(slot.insert(Arc::new(make()?)).clone()),
        }
    }

    fn slot(&self, key: &K) -> Arc<Slot<V>> {
        let [young, old] = &mut *lock(&self.0);
        if let Some(slot) = young.get(key) {
            return slot.clone();
        }
        let slot = old.remove(key).unwrap_or_default();
        if young.len() == GENERATION {
            *old = std::mem::take(young);
        }
        young.insert(key.clone(), slot.clone());
        slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_the_rest_goes() {
        let cache = Cache::default();
        let favourite = cache.get(&0, || Ok(0)).unwrap();
        let mut others = Vec::new();
        for key in 1..10 * GENERATION {
            others.push(Arc::downgrade(&cache.get(&key, || Ok(key)).unwrap()));
            assert!(Arc::ptr_eq(&cache.get(&0, || Ok(0)).unwrap(), &favourite));
        }
        let kept = others.iter().filter(|value| value.strong_count() > 0).count();
        assert!((GENERATION - 1..2 * GENERATION).contains(&kept), "{kept}");
    }
}
