//! What ggml finds in the library: the registry and its devices.

use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use vkgraph::DeviceKind;

use super::layout::{self, BufferType, Device, Properties, Registry, Tensor};
use super::{backend, buffer, guarded, host, logged, pinned};
use crate::gpu::Gpu;

/// A GPU, with the objects by which ggml knows it. They last as long as the process.
pub struct Entry {
    pub gpu: Gpu,
    pub name: CString,
    description: CString,
    pci_address: Option<CString>,
    device: Device,
    buffer_type: BufferType,
    host_buffer_type: BufferType,
}

/// A structure of callbacks, whose pointers are to statics.
struct Shared<T>(T);

// SAFETY: neither side writes these structures once they are made, and `Gpu` is `Sync`.
unsafe impl Sync for Shared<Registry> {}
// SAFETY: as above.
unsafe impl Sync for Shared<Box<[Entry]>> {}
// SAFETY: as above.
unsafe impl Send for Shared<Box<[Entry]>> {}

static ENTRIES: OnceLock<Shared<Box<[Entry]>>> = OnceLock::new();

static REGISTRY: Shared<Registry> = Shared(Registry {
    api_version: layout::API_VERSION,
    get_name: registry_name,
    get_device_count: device_count,
    get_device: device_at,
    get_proc_address: [None],
    context: ptr::null(),
});

/// ggml leaves a back end alone if this is 0.
#[unsafe(no_mangle)]
extern "C" fn ggml_backend_score() -> c_int {
    guarded(|| Ok(host::connect())).unwrap_or(false).into()
}

#[unsafe(no_mangle)]
extern "C" fn ggml_backend_init() -> *const Registry {
    if ggml_backend_score() == 0 {
        return ptr::null();
    }
    ENTRIES.get_or_init(|| {
        let gpus = guarded(Gpu::list).inspect_err(|error| eprintln!("vkgraph: {error}"));
        let mut entries: Box<[_]> = gpus.unwrap_or_default().into_iter().map(Entry::new).collect();
        for entry in &mut entries {
            entry.buffer_type.device = &raw const entry.device;
            entry.host_buffer_type.device = &raw const entry.device;
        }
        Shared(entries)
    });
    &REGISTRY.0
}

fn entries() -> &'static [Entry] {
    ENTRIES.get().map_or(&[], |entries| &entries.0)
}

/// The entry of a buffer type, unless that is another back end's.
pub fn entry_of(buffer_type: *const BufferType) -> Option<&'static Entry> {
    entries().iter().find(|entry| ptr::eq(&entry.buffer_type, buffer_type))
}

pub fn entry(device: *const Device) -> &'static Entry {
    let found = entries().iter().find(|entry| ptr::eq(&entry.device, device));
    found.expect("ggml calls a device's own callbacks")
}

impl Entry {
    fn new(gpu: Gpu) -> Self {
        let text = |text: &str| CString::new(text).unwrap_or_default();
        let device = Device {
            get_name: name,
            get_description: description,
            get_memory: memory,
            get_type: kind,
            get_props: properties,
            init_backend: backend::new,
            get_buffer_type: buffer_type,
            get_host_buffer_type: host_buffer_type,
            buffer_from_host_ptr: [None],
            supports_op,
            supports_buft,
            offload_op,
            event_new: [None; _],
            reg: &REGISTRY.0,
            context: ptr::null(),
        };
        Self {
            name: text(&gpu.name),
            description: text(&gpu.info.name),
            pci_address: gpu.info.pci_address.as_deref().map(text),
            gpu,
            device,
            buffer_type: buffer::TYPE,
            host_buffer_type: pinned::TYPE,
        }
    }
}

extern "C" fn registry_name(_: &Registry) -> *const c_char {
    c"VKGraph".as_ptr()
}

extern "C" fn device_count(_: &Registry) -> usize {
    entries().len()
}

extern "C" fn device_at(_: &Registry, index: usize) -> *const Device {
    entries().get(index).map_or(ptr::null(), |entry| &entry.device)
}

extern "C" fn name(device: &Device) -> *const c_char {
    entry(device).name.as_ptr()
}

extern "C" fn description(device: &Device) -> *const c_char {
    entry(device).description.as_ptr()
}

fn free_and_total(device: &Device) -> [usize; 2] {
    let gpu = &entry(device).gpu;
    let free = logged(|| Ok(gpu.open()?.device.free_memory()));
    [free.unwrap_or(0), gpu.info.limits.memory_bytes]
        .map(|bytes| bytes.try_into().unwrap_or(usize::MAX))
}

unsafe extern "C" fn memory(device: &Device, free: *mut usize, total: *mut usize) {
    for (place, bytes) in [free, total].into_iter().zip(free_and_total(device)) {
        // SAFETY: ggml gives both places.
        unsafe { place.write(bytes) };
    }
}

extern "C" fn kind(device: &Device) -> c_int {
    match entry(device).gpu.info.kind {
        DeviceKind::Integrated => layout::DEVICE_INTEGRATED_GPU,
        _ => layout::DEVICE_GPU,
    }
}

unsafe extern "C" fn properties(device: &Device, place: *mut Properties) {
    let [memory_free, memory_total] = free_and_total(device);
    let properties = Properties {
        name: name(device),
        description: description(device),
        memory_free,
        memory_total,
        kind: kind(device),
        device_id: entry(device).pci_address.as_ref().map_or(ptr::null(), |it| it.as_ptr()),
        capabilities: [false, true, false, false],
        mmap_support: true,
    };
    // SAFETY: ggml gives the place.
    unsafe { place.write(properties) };
}

extern "C" fn buffer_type(device: &Device) -> *const BufferType {
    &entry(device).buffer_type
}

extern "C" fn host_buffer_type(device: &Device) -> *const BufferType {
    &entry(device).host_buffer_type
}

extern "C" fn supports_op(device: &Device, node: &Tensor<'_>) -> bool {
    logged(|| Ok(entry(device).gpu.support.has(node))).unwrap_or(false)
}

extern "C" fn supports_buft(device: &Device, wanted: *const BufferType) -> bool {
    ptr::eq(buffer_type(device), wanted)
}

extern "C" fn offload_op(_: &Device, node: &Tensor<'_>) -> bool {
    logged(|| Ok(crate::support::is_worth_its_weights(node))).unwrap_or(false)
}
