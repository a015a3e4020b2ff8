//! ggml's structures and constants, for version 3 of its back-end API. `tests` compares each with
//! ggml's headers.

use std::ffi::{c_char, c_int, c_void};

pub const API_VERSION: c_int = 3;

pub const STATUS_ALLOC_FAILED: c_int = -2;
pub const STATUS_FAILED: c_int = -1;
pub const STATUS_SUCCESS: c_int = 0;

pub const LOG_DEBUG: c_int = 1;
pub const LOG_INFO: c_int = 2;
pub const LOG_WARN: c_int = 3;
pub const LOG_ERROR: c_int = 4;

pub const USAGE_WEIGHTS: c_int = 1;
pub const USAGE_COMPUTE: c_int = 2;

pub const DEVICE_GPU: c_int = 1;
pub const DEVICE_INTEGRATED_GPU: c_int = 2;

pub const FLAG_INPUT: i32 = 1;
pub const FLAG_COMPUTE: i32 = 16;

/// Optional callbacks that this back end leaves out.
pub type Absent<const COUNT: usize> = [Option<extern "C" fn()>; COUNT];

#[repr(C)]
pub struct Tensor<'a> {
    pub(super) dtype: c_int,
    pub(super) buffer: *const Buffer,
    pub(super) ne: [i64; 4],
    pub(super) nb: [usize; 4],
    pub(super) op: c_int,
    pub op_params: [i32; 16],
    pub(super) flags: i32,
    pub src: [Option<&'a Tensor<'a>>; 10],
    pub(super) view_src: Option<&'a Tensor<'a>>,
    pub(super) view_offs: usize,
    pub(super) data: usize,
    pub(super) name: [u8; 64],
    pub(super) extra: *mut c_void,
    pub(super) padding: [u8; 8],
}

#[repr(C)]
pub struct Cgraph<'a> {
    pub(super) size: c_int,
    pub(super) n_nodes: c_int,
    pub(super) n_leafs: c_int,
    pub(super) nodes: *const Option<&'a Tensor<'a>>,
    pub(super) grads: *const c_void,
    pub(super) grad_accs: *const c_void,
    pub(super) leafs: *const c_void,
    /// For each slot of the set.
    pub(super) use_counts: *const i32,
    pub(super) visited_hash_set: TensorSet,
    pub(super) order: c_int,
    pub(super) uid: u64,
}

/// A hash set with linear probing.
#[repr(C)]
pub struct TensorSet {
    pub size: usize,
    /// A bit for each slot.
    pub used: *const u32,
    pub keys: *const usize,
}

#[repr(C)]
pub struct Registry {
    pub api_version: c_int,
    pub get_name: extern "C" fn(&Registry) -> *const c_char,
    pub get_device_count: extern "C" fn(&Registry) -> usize,
    pub get_device: extern "C" fn(&Registry, usize) -> *const Device,
    pub get_proc_address: Absent<1>,
    pub context: *const c_void,
}

#[repr(C)]
pub struct Device {
    pub get_name: extern "C" fn(&Device) -> *const c_char,
    pub get_description: extern "C" fn(&Device) -> *const c_char,
    pub get_memory: unsafe extern "C" fn(&Device, *mut usize, *mut usize),
    pub get_type: extern "C" fn(&Device) -> c_int,
    pub get_props: unsafe extern "C" fn(&Device, *mut Properties),
    pub init_backend: extern "C" fn(&Device, *const c_char) -> *mut Backend,
    pub get_buffer_type: extern "C" fn(&Device) -> *const BufferType,
    pub get_host_buffer_type: extern "C" fn(&Device) -> *const BufferType,
    pub buffer_from_host_ptr: Absent<1>,
    pub supports_op: extern "C" fn(&Device, &Tensor<'_>) -> bool,
    pub supports_buft: extern "C" fn(&Device, *const BufferType) -> bool,
    pub offload_op: extern "C" fn(&Device, &Tensor<'_>) -> bool,
    pub event_new: Absent<3>,
    pub reg: *const Registry,
    pub context: *const c_void,
}

#[repr(C)]
pub struct Properties {
    pub name: *const c_char,
    pub description: *const c_char,
    pub memory_free: usize,
    pub memory_total: usize,
    pub kind: c_int,
    pub device_id: *const c_char,
    /// Asynchronous calls, a host buffer type, buffers on the host's pointers, and events.
    pub capabilities: [bool; 4],
    pub mmap_support: bool,
}

#[repr(C)]
pub struct BufferType {
    pub get_name: extern "C" fn(&BufferType) -> *const c_char,
    pub alloc_buffer: extern "C" fn(&BufferType, usize) -> *mut Buffer,
    pub alloc_buffer_n: Absent<1>,
    pub get_alignment: extern "C" fn(&BufferType) -> usize,
    pub get_max_size: extern "C" fn(&BufferType) -> usize,
    pub get_alloc_size: extern "C" fn(&BufferType, &Tensor<'_>) -> usize,
    pub get_alloc_size_n: Absent<1>,
    pub is_host: extern "C" fn(&BufferType) -> bool,
    pub device: *const Device,
    pub context: *const c_void,
}

#[repr(C)]
pub struct BufferCalls {
    pub free_buffer: unsafe extern "C" fn(*const Buffer),
    pub get_base: extern "C" fn(&Buffer) -> usize,
    pub init_tensor: extern "C" fn(&Buffer, &Tensor<'_>) -> c_int,
    pub memset_tensor: extern "C" fn(&Buffer, &Tensor<'_>, u8, usize, usize),
    pub set_tensor: unsafe extern "C" fn(&Buffer, &Tensor<'_>, *const u8, usize, usize),
    pub get_tensor: unsafe extern "C" fn(&Buffer, &Tensor<'_>, *mut u8, usize, usize),
    pub set_tensor_2d: Absent<2>,
    pub cpy_tensor: extern "C" fn(&Buffer, &Tensor<'_>, &Tensor<'_>) -> bool,
    pub clear: extern "C" fn(&Buffer, u8),
    pub reset: Absent<1>,
}

#[repr(C)]
pub struct Buffer {
    pub iface: BufferCalls,
    pub buft: *const BufferType,
    /// In a buffer of ours, its number in the GPU's `Memory`. In one of the CPU's, its address.
    pub context: usize,
    pub size: usize,
    pub usage: c_int,
}

#[repr(C)]
pub struct Backend {
    pub guid: *const [u8; 16],
    pub get_name: extern "C" fn(&Backend) -> *const c_char,
    pub free: unsafe extern "C" fn(*mut Backend),
    pub set_tensor_async: Absent<10>,
    pub graph_compute: extern "C" fn(&Backend, &Cgraph<'_>) -> c_int,
    pub event_record: Absent<3>,
    pub device: *const Device,
    pub context: *const c_void,
}
