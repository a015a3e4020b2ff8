//! Named tensors that lie in mapped files.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;

use super::mapping::cut_short;
use crate::dtype::{TensorInfo, check_storable};
use crate::error::{Error, Result};

/// The tensors of a model that is stored in one file or several.
///
/// Every tensor in it has a valid shape and a name of its own, lies inside its file, and shares
/// no byte with another.
#[derive(Clone, Debug)]
pub(crate) struct TensorMap {
    path: PathBuf,
    files: Vec<(PathBuf, Arc<Mmap>)>,
    infos: Vec<TensorInfo>,
    /// For each of `infos`, the number of its file and its bytes there.
    places: Vec<(usize, Range<usize>)>,
    by_name: HashMap<String, usize>,
}

impl TensorMap {
    /// `path` is the name of the whole in errors.
    pub(crate) fn new(path: &Path) -> Self {
        let (files, infos, places, by_name) = Default::default();
        Self { path: path.to_owned(), files, infos, places, by_name }
    }

    /// Adds a file's tensors, each with the offset of its first byte.
    pub(crate) fn add_file(
        &mut self,
        path: &Path,
        file: Mmap,
        tensors: Vec<(TensorInfo, u64)>,
    ) -> Result<()> {
        let first = self.infos.len();
        for (info, start) in tensors {
            let name = &info.name;
            check_storable(info.dtype, &info.shape)
                .map_err(|reason| Error::format(path, format!("tensor {name:?}: {reason}")))?;
            let end = start.saturating_add(info.bytes() as u64);
            if end > file.len() as u64 {
                return Err(cut_short(path, &format!("tensor {name:?}"), end, file.len()));
            }
            if self.by_name.insert(name.clone(), self.infos.len()).is_some() {
                return Err(Error::format(path, format!("two tensors are named {name:?}")));
            }
            self.places.push((self.files.len(), start as usize..end as usize));
            self.infos.push(info);
        }
        self.files.push((path.to_owned(), Arc::new(file)));

        let bytes = |index: usize| &self.places[index].1;
        let mut order: Vec<usize> = (first..self.infos.len()).collect();
        order.sort_by_key(|&index| bytes(index).start);
        if let Some(pair) = order.windows(2).find(|pair| bytes(pair[0]).end > bytes(pair[1]).start)
        {
            let [a, b] = [pair[0], pair[1]].map(|index| &self.infos[index].name);
            return Err(Error::format(path, format!("tensors {a:?} and {b:?} overlap")));
        }
        Ok(())
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    pub(crate) fn tensors(&self) -> &[TensorInfo] {
        &self.infos
    }

    pub(crate) fn info(&self, name: &str) -> Result<&TensorInfo> {
        Ok(&self.infos[self.find(name)?])
    }

    pub(crate) fn data(&self, name: &str) -> Result<&[u8]> {
        let (file, bytes) = &self.places[self.find(name)?];
        Ok(&self.files[*file].1[bytes.clone()])
    }

    /// Unmaps the pages under a part of what `data` gave, so that they no longer count as the
    /// process's memory. They come back when they are next read.
    pub(crate) fn release(&self, bytes: &[u8]) {
        let files = self.files.iter().map(|(_, file)| file);
        for file in files.filter(|file| file.as_ptr_range().contains(&bytes.as_ptr())) {
            drop_pages(file, bytes.as_ptr().addr() - file.as_ptr().addr(), bytes.len());
        }
    }

    fn find(&self, name: &str) -> Result<usize> {
        let missing = || Error::format(&self.path, format!("there is no tensor named {name:?}"));
        self.by_name.get(name).copied().ok_or_else(missing)
    }
}

#[cfg(unix)]
fn drop_pages(file: &Mmap, start: usize, len: usize) {
    // SAFETY: the range is within a shared, read-only mapping of a file. Its pages are read from
    // that again on the next access, so whoever borrows them sees no change.
    let advice =
        unsafe { file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
    // Pages that stay, as locked ones do, cost nothing but memory.
    drop(advice);
}

#[cfg(not(unix))]
fn drop_pages(_file: &Mmap, _start: usize, _len: usize) {}
