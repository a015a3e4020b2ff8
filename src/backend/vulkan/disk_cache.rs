//! Keeps a `VkPipelineCache` on disk. Trouble with the file never fails a call.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ash::vk;

use super::context::{Context, Owned};
use crate::error::{Error, Result};
use crate::formats::write_atomically;

/// A cache only grows, and is read at every start. One that passes this size begins again.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// Saving waits for such a pause between builds, so that it does not compete with them.
const PAUSE: Duration = Duration::from_millis(250);

pub(super) struct DiskCache {
    cache: Arc<Owned<vk::PipelineCache>>,
    saver: Option<(Sender<()>, JoinHandle<()>)>,
}

impl DiskCache {
    pub fn open(context: &Arc<Context>, folder: Option<&Path>) -> Result<Self> {
        let file = folder
            .map(|folder| CacheFile { folder: folder.join("pipelines"), name: context.identity() });
        let data = file.as_ref().and_then(CacheFile::read).unwrap_or_default();
        let create = |data| {
            let info = vk::PipelineCacheCreateInfo::default().initial_data(data);
            // SAFETY: the data is empty, or by its checksum is what this driver wrote.
            context.create("create a pipeline cache", |device| unsafe {
                device.create_pipeline_cache(&info, None)
            })
        };
        let cache = Arc::new(create(&data).or_else(|_| create(&[]))?);
        let saver = file.and_then(|file| {
            let (sender, changes) = mpsc::channel();
            let (cache, mut saved_len) = (cache.clone(), data.len());
            let save_changes = move || {
                while changes.recv().is_ok() {
                    while changes.recv_timeout(PAUSE).is_ok() {}
                    if let Err(error) = file.update(&cache, &mut saved_len) {
                        return tracing::warn!("compiled pipelines are not kept: {error}");
                    }
                }
            };
            let thread =
                thread::Builder::new().name("vkgraph-cache".to_owned()).spawn(save_changes);
            Some((sender, thread.ok()?))
        });
        Ok(Self { cache, saver })
    }

    pub fn raw(&self) -> vk::PipelineCache {
        self.cache.raw
    }

    /// Has the cache saved soon, on another thread.
    pub fn note_change(&self) {
        if let Some((sender, _)) = &self.saver {
            sender.send(()).ok();
        }
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.saver.take() {
            drop(sender);
            thread.join().ok();
        }
    }
}

/// The driver's data, and then a checksum. Drivers crash on data that is damaged or not theirs.
struct CacheFile {
    folder: PathBuf,
    /// It identifies the device and the driver, and is part of the checksum.
    name: String,
}

impl CacheFile {
    /// The hasher may change between Rust versions, which costs one rebuild.
    fn checksum(&self, data: &[u8]) -> [u8; 8] {
        let mut hasher = DefaultHasher::new();
        (&self.name, data).hash(&mut hasher);
        hasher.finish().to_le_bytes()
    }

    fn read(&self) -> Option<Vec<u8>> {
        let path = self.folder.join(&self.name);
        fs::metadata(&path).ok().filter(|file| file.is_file() && file.len() <= MAX_FILE_BYTES)?;
        let mut data = fs::read(path).ok()?;
        let checksum = data.split_off(data.len().checked_sub(8)?);
        (checksum == self.checksum(&data)).then_some(data)
    }

    fn update(&self, cache: &Owned<vk::PipelineCache>, saved_len: &mut usize) -> Result<()> {
        // SAFETY: a pipeline cache may be used by several threads at once.
        let data = unsafe { cache.context.device.get_pipeline_cache_data(cache.raw) };
        let mut data =
            data.map_err(|result| super::instance::failure("read the pipeline cache", result))?;
        if std::mem::replace(saved_len, data.len()) == data.len() {
            return Ok(());
        }
        data.extend(self.checksum(&data));
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        write_atomically(self.folder.join(&self.name), &data)
    }
}
