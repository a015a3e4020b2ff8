//! The callbacks of what ggml calls a back end: a stream of graphs on one device.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::{Arc, Mutex};

use vkgraph::Error;

use super::layout::{self, Backend, Cgraph, Device};
use super::registry::entry;
use super::{guarded, logged};
use crate::lock;
use crate::stream::Stream;

static GUID: [u8; 16] = *b"vkgraph for ggml";

pub extern "C" fn new(device: &Device, _: *const c_char) -> *mut Backend {
    let Some(stream) = logged(|| entry(device).gpu.open()?.stream()) else {
        return ptr::null_mut();
    };
    Box::into_raw(Box::new(Backend {
        guid: &GUID,
        get_name: name,
        free,
        set_tensor_async: [None; _],
        graph_compute: compute,
        event_record: [None; _],
        device,
        context: Arc::into_raw(stream).cast(),
    }))
}

extern "C" fn name(backend: &Backend) -> *const c_char {
    entry(backend.device).name.as_ptr()
}

unsafe extern "C" fn free(backend: *mut Backend) {
    // SAFETY: `new` made both pointers, and ggml frees a back end once.
    let stream = unsafe { Arc::from_raw(Box::from_raw(backend).context.cast::<Mutex<Stream>>()) };
    logged(|| {
        drop(stream);
        Ok(())
    });
}

extern "C" fn compute(backend: &Backend, graph: &Cgraph<'_>) -> c_int {
    let gpu = &entry(backend.device).gpu;
    // SAFETY: `new` made the pointer, and `free` has not been called.
    let stream = unsafe { &*backend.context.cast::<Mutex<Stream>>() };
    let Err(error) = guarded(|| lock(stream).compute(gpu, graph)) else {
        return layout::STATUS_SUCCESS;
    };
    match error {
        Error::DeviceLost(_) | Error::Internal(_) => gpu.fail(&error),
        _ => tracing::error!("{}: {error}", gpu.name),
    }
    if matches!(error, Error::OutOfMemory(_)) {
        layout::STATUS_ALLOC_FAILED
    } else {
        layout::STATUS_FAILED
    }
}
