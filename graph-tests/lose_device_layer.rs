//! A Vulkan layer whose submissions give `VK_ERROR_DEVICE_LOST` once the file that
//! `LOSE_DEVICE_IF_EXISTS` names exists. `serve::lost_device` of the integration tests builds it.
//!
//! It assumes that every instance and device has the same layers below it.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

type Pointer = *mut c_void;
type Lookup = unsafe extern "system" fn(Pointer, *const c_char) -> Pointer;

const ERROR_DEVICE_LOST: i32 = -4;
const LOADER_INSTANCE_CREATE_INFO: i32 = 47;
const LOADER_DEVICE_CREATE_INFO: i32 = 48;
const LAYER_LINK_INFO: i32 = 0;

static NEXT_INSTANCE_LOOKUP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static NEXT_DEVICE_LOOKUP: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static NEXT_SUBMIT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static INSTANCE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

/// `VkLayerInstanceCreateInfo` or `VkLayerDeviceCreateInfo`. Other structures share two fields.
#[repr(C)]
struct CreateInfo {
    kind: i32,
    next: *mut CreateInfo,
    function: i32,
    link: *mut Link,
}

#[repr(C)]
struct Link {
    next: *mut Link,
    instance_lookup: Pointer,
    device_lookup: Pointer,
}

/// Takes this layer's link out of the loader's list.
unsafe fn take_link<'a>(mut info: *mut CreateInfo, kind: i32) -> &'a Link {
    unsafe {
        while (*info).kind != kind || (*info).function != LAYER_LINK_INFO {
            info = (*info).next;
        }
        let link = &*(*info).link;
        (*info).link = link.next;
        link
    }
}

unsafe fn look_up(lookup: &AtomicPtr<c_void>, object: Pointer, name: &CStr) -> Pointer {
    unsafe { transmute::<Pointer, Lookup>(lookup.load(SeqCst))(object, name.as_ptr()) }
}

unsafe extern "system" fn create_instance(
    info: *mut CreateInfo,
    allocator: Pointer,
    instance: *mut Pointer,
) -> i32 {
    unsafe {
        let link = take_link(info, LOADER_INSTANCE_CREATE_INFO);
        NEXT_INSTANCE_LOOKUP.store(link.instance_lookup, SeqCst);
        let next: unsafe extern "system" fn(*mut CreateInfo, Pointer, *mut Pointer) -> i32 =
            transmute(look_up(&NEXT_INSTANCE_LOOKUP, null_mut(), c"vkCreateInstance"));
        let result = next(info, allocator, instance);
        INSTANCE.store(*instance, SeqCst);
        result
    }
}

unsafe extern "system" fn create_device(
    adapter: Pointer,
    info: *mut CreateInfo,
    allocator: Pointer,
    device: Pointer,
) -> i32 {
    unsafe {
        NEXT_DEVICE_LOOKUP.store(take_link(info, LOADER_DEVICE_CREATE_INFO).device_lookup, SeqCst);
        let next: unsafe extern "system" fn(Pointer, *mut CreateInfo, Pointer, Pointer) -> i32 =
            transmute(look_up(&NEXT_INSTANCE_LOOKUP, INSTANCE.load(SeqCst), c"vkCreateDevice"));
        next(adapter, info, allocator, device)
    }
}

unsafe extern "system" fn submit(queue: Pointer, count: u32, infos: Pointer, fence: u64) -> i32 {
    if std::env::var_os("LOSE_DEVICE_IF_EXISTS").is_some_and(|path| Path::new(&path).exists()) {
        return ERROR_DEVICE_LOST;
    }
    unsafe {
        let next: unsafe extern "system" fn(Pointer, u32, Pointer, u64) -> i32 =
            transmute(NEXT_SUBMIT.load(SeqCst));
        next(queue, count, infos, fence)
    }
}

#[unsafe(no_mangle)]
unsafe extern "system" fn instance_function(instance: Pointer, name: *const c_char) -> Pointer {
    let name = unsafe { CStr::from_ptr(name) };
    match name.to_bytes() {
        b"vkGetInstanceProcAddr" => instance_function as Pointer,
        b"vkGetDeviceProcAddr" => device_function as Pointer,
        b"vkCreateInstance" => create_instance as Pointer,
        b"vkCreateDevice" => create_device as Pointer,
        _ => unsafe { look_up(&NEXT_INSTANCE_LOOKUP, instance, name) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "system" fn device_function(device: Pointer, name: *const c_char) -> Pointer {
    let name = unsafe { CStr::from_ptr(name) };
    let next = unsafe { look_up(&NEXT_DEVICE_LOOKUP, device, name) };
    match name.to_bytes() {
        b"vkGetDeviceProcAddr" => device_function as Pointer,
        b"vkQueueSubmit" => {
            NEXT_SUBMIT.store(next, SeqCst);
            submit as Pointer
        }
        _ => next,
    }
}
