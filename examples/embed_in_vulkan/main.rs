//! Runs a graph inside another Vulkan application: `cargo run --example embed_in_vulkan`.
//!
//! In each frame the application draws into its buffer, vkgraph blends that into a running average
//! in the same buffer, and the application reads the result. One timeline semaphore orders the
//! three, and no pixel passes through vkgraph's own memory.

mod application;
#[cfg(test)]
mod embedding;

use std::sync::atomic::Ordering;

use application::{Application, COMPLAINTS, Result};
use vkgraph::interop::{HostDevice, HostTensor};
use vkgraph::{DType, Device, DeviceOptions, Graph, Program, TensorInfo};

const PIXELS: usize = 4;

/// Where the two images start in the buffer. Every device can bind at multiples of 256.
const FRAME: u64 = 0;
const AVERAGE: u64 = 256;

fn main() -> Result<()> {
    for (frame, average) in run_frames(3)?.iter().enumerate() {
        println!("frame {frame}: {average:?}");
    }
    match COMPLAINTS.load(Ordering::Relaxed) {
        0 => Ok(()),
        count => Err(format!("the validation layer had {count} complaints").into()),
    }
}

fn run_frames(count: u64) -> Result<Vec<[f32; PIXELS]>> {
    // Declared first, so that it is dropped last.
    let app = Application::new()?;
    // SAFETY: `app` outlives the program, and this thread alone uses the queue.
    let mut program = unsafe { blender(&app, &adopt(&app, &DeviceOptions::default())?) }?;

    let frame = |number: u64| {
        let (ready, drawn, blended) = (2 * number, 2 * number + 1, 2 * number + 2);
        app.draw(FRAME, &[8.0, 16.0, 32.0, 64.0], ready)?;
        // SAFETY: the timeline is the device's, and only ever rises.
        unsafe { program.submit_between(&[(app.timeline, drawn)], &[(app.timeline, blended)]) }?;
        app.read(AVERAGE, blended)
    };
    (0..count).map(frame).collect()
}

/// # Safety
///
/// `app` outlives the device and all that is made on it, and no other thread uses its queue.
unsafe fn adopt(app: &Application, options: &DeviceOptions) -> Result<Device> {
    let Application { entry, instance, physical_device, device, queue_family, queue, .. } = app;
    // An application that enables subgroups, f16 or cooperative matrices says so here.
    let host = HostDevice::new(entry, instance, *physical_device, device, *queue_family, *queue);
    // SAFETY: the caller's promise.
    Ok(unsafe { Device::adopt(&host, options) }?)
}

/// `average = (average + frame) / 2`, in the application's buffer.
///
/// # Safety
///
/// `device` was adopted from `app`, which outlives the program.
unsafe fn blender(app: &Application, device: &Device) -> Result<Program> {
    let [frame, average] =
        ["frame", "average"].map(|name| TensorInfo::new(name, DType::F32, [PIXELS]));
    let at =
        |info: &TensorInfo, start| [HostTensor::new(info.clone(), app.buffer, start..start + 256)];
    // SAFETY: the buffer has the usages and the room, and the timeline keeps the accesses apart.
    let (weights, state) = unsafe {
        (
            device.import_weights(&at(&frame, FRAME))?,
            device.import_state(&[], &at(&average, AVERAGE))?,
        )
    };
    state.reset()?;

    let graph = Graph::new();
    let average = graph.state(&average.name, average.dtype, &average.shape);
    average.assign((average + graph.weight(&frame)) * 0.5);
    Ok(device.compile_with(&graph, &[&weights], &state)?)
}
