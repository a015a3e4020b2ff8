//! The type of host buffers: the CPU's buffers, in memory that the GPU's copies reach. Programs keep
//! their inputs and outputs there.

use std::ffi::c_char;

use super::host::host;
use super::layout::{Buffer, BufferType};
use super::registry::entry;
use super::{buffer, guarded, logged};
use crate::memory::HOST_ALIGNMENT;

pub const TYPE: BufferType = BufferType {
    get_name: name,
    alloc_buffer: allocate,
    get_alignment: alignment,
    get_alloc_size: tensor_size,
    is_host,
    ..buffer::TYPE
};

extern "C" fn name(_: &BufferType) -> *const c_char {
    c"VKGraph_Host".as_ptr()
}

extern "C" fn alignment(_: &BufferType) -> usize {
    HOST_ALIGNMENT
}

extern "C" fn tensor_size(_: &BufferType, tensor: &super::Tensor<'_>) -> usize {
    tensor.bytes()
}

extern "C" fn is_host(_: &BufferType) -> bool {
    true
}

extern "C" fn allocate(buffer_type: &BufferType, size: usize) -> *mut Buffer {
    let gpu = &entry(buffer_type.device).gpu;
    let Ok(start) = guarded(|| gpu.open()?.memory().pin(size)) else {
        // SAFETY: the type is ggml's own. Its buffers do the same, only slower.
        return unsafe { (host().allocate)((host().cpu_buffer_type)(), size) };
    };
    // SAFETY: the memory is aligned, and lasts until `free`. ggml never returns null here.
    unsafe {
        let buffer = (host().cpu_buffer_at)(start, size);
        (*buffer).buft = buffer_type;
        (*buffer).iface.free_buffer = free;
        buffer
    }
}

/// It takes a pointer, since the CPU leaves out callbacks that a `Buffer` must have.
unsafe extern "C" fn free(buffer: *const Buffer) {
    // SAFETY: `allocate` made the buffer.
    let (device, start) = unsafe { ((*(*buffer).buft).device, (*buffer).context) };
    logged(|| entry(device).gpu.open()?.memory().unpin(start));
}
