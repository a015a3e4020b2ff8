//! Keeps a `VkPipelineCache` on disk. Trouble with the file never fails a call.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fs, process};

use ash::vk;

use super::context::{Context, Owned};
use super::instance::{failure, lock};
use crate::error::{Error, Result};
use crate::formats::write_atomically;

/// A cache only grows, and is read at every start. One that passes this size begins again.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// Saving waits for such a pause between builds, so that it does not compete with them.
const PAUSE: Duration = Duration::from_millis(250);

/// A driver takes itself apart when the process exits, and crashes if a thread is then inside it.
/// So these are closed first, in case their devices are never dropped.
static OPEN: Mutex<Vec<Weak<Saver>>> = Mutex::new(Vec::new());

pub(super) struct DiskCache {
    cache: Arc<Owned<vk::PipelineCache>>,
    saver: Option<(Arc<Saver>, Sender<()>)>,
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
        let saver = file.and_then(|file| Saver::start(file, cache.clone(), data.len()));
        Ok(Self { cache, saver })
    }

    pub fn raw(&self) -> vk::PipelineCache {
        self.cache.raw
    }

    /// Has the cache saved soon, on another thread.
    pub fn note_change(&self) {
        if let Some((saver, changes)) = &self.saver {
            close_savers_at_exit();
            saver.is_stale.store(true, Ordering::Release);
            changes.send(()).ok();
        }
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        if let Some((saver, _)) = &self.saver {
            saver.close();
        }
    }
}

struct Saver {
    file: CacheFile,
    /// The cache and the length of its saved data, until this is closed.
    source: Mutex<Option<(Arc<Owned<vk::PipelineCache>>, usize)>>,
    is_stale: AtomicBool,
}

impl Saver {
    /// Starts the thread that saves after each burst of changes.
    fn start(
        file: CacheFile,
        cache: Arc<Owned<vk::PipelineCache>>,
        saved_len: usize,
    ) -> Option<(Arc<Self>, Sender<()>)> {
        let source = Mutex::new(Some((cache, saved_len)));
        let saver = Arc::new(Self { file, source, is_stale: AtomicBool::new(false) });
        let ((sender, changes), own) = (mpsc::channel(), saver.clone());
        let save_changes = move || {
            while changes.recv().is_ok() {
                while changes.recv_timeout(PAUSE).is_ok() {}
                own.save(false);
            }
        };
        thread::Builder::new().name("vkgraph-cache".to_owned()).spawn(save_changes).ok()?;
        let mut open = lock(&OPEN);
        open.retain(|saver| saver.strong_count() > 0);
        open.push(Arc::downgrade(&saver));
        Some((saver, sender))
    }

    fn save(&self, is_last: bool) {
        let mut source = lock(&self.source);
        if let Some((cache, saved_len)) = &mut *source
            && self.is_stale.swap(false, Ordering::Acquire)
            && let Err(error) = self.file.update(cache, saved_len)
        {
            tracing::warn!("compiled pipelines are not kept: {error}");
            *source = None;
        }
        source.take_if(|_| is_last);
    }

    /// Saves what is left. After this, the thread never calls the driver.
    fn close(&self) {
        self.save(true);
    }
}

/// Handlers run in reverse order, so this is called once the driver has built a pipeline, and has
/// registered its own. Windows needs none: it stops all other threads first.
fn close_savers_at_exit() {
    static PROCESS: OnceLock<u32> = OnceLock::new();
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> c_int;
    }
    extern "C" fn close_savers() {
        // A forked child has the locks, but not the threads that may hold them.
        if PROCESS.get() == Some(&process::id()) {
            let close = || lock(&OPEN).iter().filter_map(Weak::upgrade).for_each(|it| it.close());
            // The exiting thread has lost its thread-local variables, which logging may need.
            thread::Builder::new().spawn(close).map(JoinHandle::join).ok();
        }
    }
    if cfg!(unix) && PROCESS.set(process::id()).is_ok() {
        atexit(close_savers);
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
        let mut data = data.map_err(|result| failure("read the pipeline cache", result))?;
        if std::mem::replace(saved_len, data.len()) == data.len() {
            return Ok(());
        }
        data.extend(self.checksum(&data));
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        write_atomically(self.folder.join(&self.name), &data)
    }
}
