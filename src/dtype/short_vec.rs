//! A list of plain values that is nearly always short.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

/// Holds up to `N` values in place, and more on the heap.
///
/// Building and planning copy shapes and expressions all the time. A `SmallVec` is cloned and
/// collected element by element, and this is copied whole.
#[derive(Clone)]
pub(crate) enum ShortVec<T: Copy, const N: usize> {
    /// The length, and the values followed by padding.
    Inline(u8, [T; N]),
    Heap(Vec<T>),
}

impl<T: Copy, const N: usize> ShortVec<T, N> {
    #[inline]
    pub fn push(&mut self, value: T) {
        match self {
            Self::Inline(len, values) if usize::from(*len) < N => {
                values[usize::from(*len)] = value;
                *len += 1;
            }
            Self::Inline(..) => self.spill(value),
            Self::Heap(values) => values.push(value),
        }
    }

    #[cold]
    fn spill(&mut self, value: T) {
        self.reserve(N);
        self.push(value);
    }

    /// Makes room for `more` values.
    pub fn reserve(&mut self, more: usize) {
        match self {
            Self::Inline(len, _) if usize::from(*len) + more <= N => {}
            Self::Inline(..) => {
                let mut values = Vec::with_capacity(self.len() + more);
                values.extend_from_slice(self);
                *self = Self::Heap(values);
            }
            Self::Heap(values) => values.reserve(more),
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let last = *self.last()?;
        match self {
            Self::Inline(len, _) => *len -= 1,
            Self::Heap(values) => values.truncate(values.len() - 1),
        }
        Some(last)
    }

    pub fn remove(&mut self, index: usize) {
        self[index..].rotate_left(1);
        self.pop();
    }
}

impl<T: Copy + Default, const N: usize> Default for ShortVec<T, N> {
    #[inline]
    fn default() -> Self {
        Self::Inline(0, [T::default(); N])
    }
}

impl<T: Copy, const N: usize> Deref for ShortVec<T, N> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Inline(len, values) => &values[..usize::from(*len)],
            Self::Heap(values) => values,
        }
    }
}

impl<T: Copy, const N: usize> DerefMut for ShortVec<T, N> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Inline(len, values) => &mut values[..usize::from(*len)],
            Self::Heap(values) => values,
        }
    }
}

impl<T: Copy + Default, const N: usize> FromIterator<T> for ShortVec<T, N> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut list = Self::default();
        for value in values {
            list.push(value);
        }
        list
    }
}

impl<'a, T: Copy, const N: usize> IntoIterator for &'a ShortVec<T, N> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Copy + PartialEq, const N: usize> PartialEq for ShortVec<T, N> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.len() == other.len() && self.iter().zip(other).all(|(a, b)| a == b)
    }
}

impl<T: Copy + Eq, const N: usize> Eq for ShortVec<T, N> {}

impl<T: Copy + Hash, const N: usize> Hash for ShortVec<T, N> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_usize(self.len());
        self.iter().for_each(|value| value.hash(state));
    }
}

impl<T: Copy + fmt::Debug, const N: usize> fmt::Debug for ShortVec<T, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasher, RandomState};

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_is_like_a_vec_wherever_its_values_lie(
            mut values in prop::collection::vec(any::<u8>(), 1..9),
            index: prop::sample::Index,
            more in 0..5_usize,
        ) {
            let mut list: ShortVec<u8, 3> = values.iter().copied().collect();
            list.reserve(more);
            let index = index.index(values.len());
            list.remove(index);
            values.remove(index);
            prop_assert_eq!(&list[..], &values[..]);
            let (fresh, hasher) = (ShortVec::<u8, 3>::from_iter(values), RandomState::new());
            prop_assert_eq!(hasher.hash_one(&list), hasher.hash_one(&fresh));
            prop_assert_eq!(list, fresh);
        }
    }
}
