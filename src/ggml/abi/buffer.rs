//! The callbacks of buffers and of their type.

use std::ffi::{c_char, c_int};
use std::time::Instant;
use std::{ptr, slice};

use vkgraph::{Result, TensorInfo};

use super::host::host;
use super::layout::{self, Buffer, BufferCalls, BufferType, Tensor};
use super::registry::entry;
use super::{guarded, logged};
use crate::gpu::Gpu;
use crate::memory::{Address, Memory, Usage};
use crate::split::View;

/// The address at which ggml sees each buffer. It must not be null.
pub const BASE: usize = 0x1000;

/// ggml spreads tensors over buffers of this size. Larger ones are hard to find room for.
const PREFERRED_BYTES: u64 = 1 << 30;

pub const TYPE: BufferType = BufferType {
    get_name: name,
    alloc_buffer: allocate,
    alloc_buffer_n: [None],
    get_alignment: alignment,
    get_max_size: preferred_size,
    get_alloc_size: tensor_size,
    get_alloc_size_n: [None],
    is_host,
    device: ptr::null(),
    context: ptr::null(),
};

const CALLS: BufferCalls = BufferCalls {
    free_buffer: free,
    get_base: base,
    init_tensor: note_tensor,
    memset_tensor: fill,
    set_tensor: write,
    get_tensor: read,
    set_tensor_2d: [None; _],
    cpy_tensor: copy,
    clear,
    reset: [None],
};

extern "C" fn name(buffer_type: &BufferType) -> *const c_char {
    entry(buffer_type.device).name.as_ptr()
}

extern "C" fn allocate(buffer_type: &BufferType, size: usize) -> *mut Buffer {
    let number = logged(|| entry(buffer_type.device).gpu.open()?.memory().allocate(size as u64));
    // SAFETY: the type is one of ours, and lasts.
    let wrap = |number| unsafe { (host().buffer_init)(buffer_type, CALLS, number, size) };
    number.map_or(ptr::null_mut(), wrap)
}

extern "C" fn alignment(_: &BufferType) -> usize {
    vkgraph::memory::Buffer::ALIGNMENT as usize
}

extern "C" fn preferred_size(buffer_type: &BufferType) -> usize {
    entry(buffer_type.device).gpu.info.limits.max_buffer_bytes.min(PREFERRED_BYTES) as usize
}

extern "C" fn tensor_size(_: &BufferType, tensor: &Tensor<'_>) -> usize {
    let packed = matrix(tensor).map_or(0, |info| vkgraph::memory::Buffer::extent(&info));
    tensor.bytes().max(packed as usize)
}

extern "C" fn is_host(_: &BufferType) -> bool {
    false
}

/// Its rows, if it is quantized, contiguous, and no view.
fn matrix(tensor: &Tensor<'_>) -> Option<TensorInfo> {
    let matrix = guarded(|| Ok(View::of(tensor, 0)?.matrix()));
    matrix.ok().flatten().filter(|_| tensor.view_src.is_none())
}

fn gpu(buffer: &Buffer) -> &'static Gpu {
    // SAFETY: a buffer with our callbacks has one of our types.
    &entry(unsafe { (*buffer.buft).device }).gpu
}

/// Works on the memory at an offset in a tensor. ggml has no status for this, so a failure is
/// kept for each later graph.
fn at<T>(
    buffer: &Buffer,
    tensor: &Tensor<'_>,
    offset: usize,
    work: impl FnOnce(&mut Memory, Address) -> Result<T>,
) -> Option<T> {
    let gpu = gpu(buffer);
    let outcome = guarded(|| {
        let (started, address) = (Instant::now(), tensor.locate(gpu)?.address.plus(offset));
        let mut memory = gpu.open()?.memory();
        let outcome = work(&mut memory, address);
        memory.busy += started.elapsed();
        outcome
    });
    outcome.map_err(|error| gpu.fail(&error)).ok()
}

unsafe extern "C" fn free(buffer: *const Buffer) {
    // SAFETY: ggml passes the buffer that has this callback.
    let buffer = unsafe { &*buffer };
    logged(|| gpu(buffer).open()?.free(buffer.context));
}

extern "C" fn base(_: &Buffer) -> usize {
    BASE
}

extern "C" fn note_tensor(buffer: &Buffer, tensor: &Tensor<'_>) -> c_int {
    if let Some(info) = matrix(tensor) {
        at(buffer, tensor, 0, |memory, address| {
            memory.note_padding(address, info);
            Ok(())
        });
    }
    layout::STATUS_SUCCESS
}

extern "C" fn fill(buffer: &Buffer, tensor: &Tensor<'_>, byte: u8, offset: usize, size: usize) {
    at(buffer, tensor, offset, |memory, address| memory.fill(address, size, byte));
}

unsafe extern "C" fn write(
    buffer: &Buffer,
    tensor: &Tensor<'_>,
    data: *const u8,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml passes so many bytes, and does not call for none.
    let bytes = unsafe { slice::from_raw_parts(data, size) };
    at(buffer, tensor, offset, |memory, address| {
        match matrix(tensor).filter(|info| offset == 0 && size == info.bytes()) {
            Some(info) if tensor.locate(gpu(buffer))?.usage != Usage::Compute => {
                memory.write_matrix(address, &info, bytes)
            }
            _ => match memory.pinned_at(data.addr(), size) {
                Some(pinned) if memory.copy_now(pinned, address, size)? => Ok(()),
                _ => memory.write(address, bytes),
            },
        }
    });
}

unsafe extern "C" fn read(
    buffer: &Buffer,
    tensor: &Tensor<'_>,
    data: *mut u8,
    offset: usize,
    size: usize,
) {
    // SAFETY: ggml passes room for so many bytes, and does not call for none. The GPU writes them
    // only while there is no slice.
    let bytes = || unsafe { slice::from_raw_parts_mut(data, size) };
    let outcome = at(buffer, tensor, offset, |memory, address| {
        gpu(buffer).check()?;
        match memory.pinned_at(data.addr(), size) {
            Some(pinned) if memory.copy_now(address, pinned, size)? => Ok(()),
            _ => memory.read(address, bytes()),
        }
    });
    if outcome.is_none() {
        // NaN in every float type, which no caller takes for a result.
        bytes().fill(0xFF);
    }
}

/// If this is false, ggml reads the one and writes the other.
extern "C" fn copy(buffer: &Buffer, from: &Tensor<'_>, to: &Tensor<'_>) -> bool {
    let Ok(source) = from.locate(gpu(buffer)) else { return false };
    let copy = |memory: &mut Memory, address| memory.copy(source.address, address, from.bytes());
    at(buffer, to, 0, copy).unwrap_or(false)
}

extern "C" fn clear(buffer: &Buffer, byte: u8) {
    let (gpu, start) = (gpu(buffer), Address { buffer: buffer.context, offset: 0 });
    if let Err(error) = guarded(|| gpu.open()?.memory().fill(start, buffer.size, byte)) {
        gpu.fail(&error);
    }
}
