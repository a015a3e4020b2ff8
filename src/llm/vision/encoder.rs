//! A projector on a device, with the images that it has encoded lately.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::picture::Picture;
use super::projector::{OUTPUT, Projector, Prompt};
use super::tower::INPUT;
use crate::llm::chat::Image;
use crate::llm::engine::Request;
use crate::llm::image_vectors::ImageVectors;
use crate::llm::not_finite::are_finite;
use crate::{Device, Error, Program, Result, Weights};

/// The host memory for the files and the vectors of recent images.
const CACHE_BYTES: usize = 1 << 30;
const CACHE_IMAGES: usize = 256;

type Views = Vec<Arc<ImageVectors>>;

/// A [`Projector`] on a device. Threads that share it take turns.
///
/// Make it before the [`Engine`](crate::llm::Engine), whose cache takes the memory that is left.
pub struct ImageEncoder {
    projector: Projector,
    device: Device,
    weights: Weights,
    /// The program for the size of the last view.
    program: Mutex<Option<([usize; 2], Program)>>,
    /// The least recently used comes first.
    cache: Mutex<VecDeque<Entry>>,
}

struct Entry {
    tenant: u64,
    image: Image,
    views: Views,
    bytes: usize,
}

impl ImageEncoder {
    /// Loads the weights, and takes the memory that the largest image will need.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], and a failure of the device.
    pub fn new(projector: &Projector, device: &Device) -> Result<Self> {
        let size = projector.largest_view();
        let (graph, _) = projector.build(size)?;
        let device = device.placed_for(&graph, 0)?;
        let weights = device
            .load_from_gguf(&projector.file, |info| projector.weights.contains(&info.name))?;
        let program = Mutex::new(Some((size, device.compile(&graph, &weights)?)));
        Ok(Self { projector: projector.clone(), device, weights, program, cache: Mutex::default() })
    }

    /// The projector that it runs.
    pub fn projector(&self) -> &Projector {
        &self.projector
    }

    /// A request that continues `prompt`, with the vectors of its images.
    ///
    /// # Errors
    /// Those of [`Self::encode`].
    pub fn request(&self, prompt: &Prompt) -> Result<Request> {
        let mut request = Request::generate(prompt.tokens.clone());
        for (image, starts) in &prompt.images {
            request.images.extend(starts.iter().copied().zip(self.encode(image, request.tenant)?));
        }
        Ok(request)
    }

    /// The vectors of each view of an image. One that this `tenant` has brought lately is not
    /// encoded again; another tenant cannot tell that by the time it takes.
    ///
    /// # Errors
    /// [`Error::Invalid`] for an image that is damaged, too large or in another format,
    /// [`Error::NotFinite`] if the projector overflows, and a failure of the device.
    pub fn encode(&self, image: &Image, tenant: u64) -> Result<Vec<Arc<ImageVectors>>> {
        if let Some(views) = self.cached(image, tenant) {
            return Ok(views);
        }
        // Decoding waits too, since a large image takes much memory.
        let mut program = lock(&self.program);
        if let Some(views) = self.cached(image, tenant) {
            return Ok(views);
        }
        let picture = Picture::decode(image)?;
        let (mut views, mut bytes) = (Views::new(), image.bytes().len());
        for view in self.projector.layout_of(picture.size).cut(picture) {
            let values = self.run(&mut program, &view)?;
            bytes += size_of_val(&values[..]);
            views.push(ImageVectors::new(values, self.projector.sizes.grid(view.size)).into());
        }

        let mut cache = lock(&self.cache);
        let held = |cache: &VecDeque<Entry>| cache.iter().map(|entry| entry.bytes).sum::<usize>();
        while cache.len() >= CACHE_IMAGES || !cache.is_empty() && held(&cache) + bytes > CACHE_BYTES
        {
            cache.pop_front();
        }
        cache.push_back(Entry { tenant, image: image.clone(), views: views.clone(), bytes });
        Ok(views)
    }

    /// What [`Self::encode`] would give without any work. It does not wait for other threads' images.
    pub fn cached(&self, image: &Image, tenant: u64) -> Option<Vec<Arc<ImageVectors>>> {
        let mut cache = lock(&self.cache);
        let index = cache.iter().position(|it| it.tenant == tenant && it.image == *image)?;
        let entry = cache.remove(index)?;
        let views = entry.views.clone();
        cache.push_back(entry);
        Some(views)
    }

    fn run(&self, last: &mut Option<([usize; 2], Program)>, view: &Picture) -> Result<Vec<f32>> {
        let Projector { sizes, file, .. } = &self.projector;
        // A program of another size is dropped first, so that the new one finds its memory.
        let fitting = last.take().filter(|(size, _)| *size == view.size);
        let mut program = match fitting {
            Some((_, program)) => program,
            None => self.device.compile(&self.projector.build(view.size)?.0, &self.weights)?,
        };
        program.set(INPUT, &view.patches(sizes.patch, &sizes.levels))?;
        program.compute()?;
        let values: Vec<f32> = program.get(OUTPUT)?;
        *last = Some((view.size, program));
        if !are_finite(&values) {
            let path = file.path().display();
            return Err(Error::NotFinite(format!("{path} gave vectors that are not finite")));
        }
        Ok(values)
    }
}

/// No panic can leave the cache or the program half changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl fmt::Debug for ImageEncoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageEncoder").field("projector", &self.projector).finish_non_exhaustive()
    }
}
