//! Tests of `vkgraph::interop`. `.ci/run` runs them under the validation layer too.

use std::time::Duration;

use vkgraph::interop::ash::vk;
use vkgraph::{Cache, DeviceId, Weights};

use super::*;
use crate::application::BUFFER_BYTES;

/// Drops the application last, when the layer can tell of anything that vkgraph left behind.
fn with_device(test: impl FnOnce(&Application, &Device)) {
    let (app, mut options) = (Application::new().unwrap(), DeviceOptions::default());
    options.cache = Cache::Off;
    // SAFETY: the device and what the test makes are dropped first.
    test(&app, &unsafe { adopt(&app, &options) }.unwrap());
    drop(app);
    assert_eq!(COMPLAINTS.load(Ordering::Relaxed), 0);
}

#[test]
fn the_example_blends_its_frames() {
    assert_eq!(run_frames(2).unwrap(), [[4.0, 8.0, 16.0, 32.0], [6.0, 12.0, 24.0, 48.0]]);
    assert_eq!(COMPLAINTS.load(Ordering::Relaxed), 0);
}

#[test]
fn a_run_starts_only_after_its_semaphore() {
    with_device(|app, device| {
        // SAFETY: the application outlives the program, and the timeline only rises.
        unsafe {
            let mut program = blender(app, device).unwrap();
            app.draw(FRAME, &[2.0; PIXELS], 0).unwrap();
            app.read::<1>(FRAME, 1).unwrap();
            program.submit_between(&[(app.timeline, 5)], &[(app.timeline, 6)]).unwrap();
            std::thread::sleep(Duration::from_millis(100));
            assert_eq!(app.device.get_semaphore_counter_value(app.timeline), Ok(1));

            let go = vk::SemaphoreSignalInfo::default().semaphore(app.timeline).value(5);
            app.device.signal_semaphore(&go).unwrap();
            assert_eq!(app.read(AVERAGE, 6).unwrap(), [1.0; PIXELS]);
            assert_eq!(program.state().get::<f32>("average").unwrap(), [1.0; PIXELS]);
        }
    });
}

#[test]
fn only_what_was_declared_and_imported_is_touched() {
    with_device(|app, device| {
        let limits = device.limits();
        assert!(
            !limits.f16 && !limits.int_dot && limits.subgroup_size.or(limits.coopmat).is_none()
        );
        app.draw(0, &[7.0; 128], 0).unwrap();
        app.read::<1>(0, 1).unwrap();

        let info = |name| TensorInfo::new(name, DType::F32, [4]);
        let theirs = HostTensor::new(info("theirs"), app.buffer, 256..BUFFER_BYTES);
        // SAFETY: the application outlives the state, and its queue is idle.
        let state = unsafe { device.import_state(&[info("ours")], &[theirs]) }.unwrap();
        let contents = ["ours", "theirs"].map(|name| state.get::<f32>(name).unwrap());
        assert_eq!(contents, [[0.0; 4], [7.0; 4]]);
        state.reset().unwrap();
        assert_eq!(app.read(252, 1).unwrap(), [7.0, 0.0, 0.0, 0.0, 0.0, 7.0]);
    });
}

#[test]
fn what_cannot_be_imported_is_refused() {
    with_device(|app, device| {
        let tensor = |name, dtype, len, bytes| {
            HostTensor::new(TensorInfo::new(name, dtype, [len]), app.buffer, bytes)
        };
        let cpu = Device::open(DeviceId::Cpu).unwrap();
        let pair = [tensor("a", DType::F32, 65, 0..512), tensor("b", DType::F32, 4, 256..512)];
        let refusals: [(_, &[_], _); 5] = [
            (device, &[tensor("a", DType::Q8_0, 32, 0..256)], "it is quantized"),
            (device, &[tensor("a", DType::F32, 4, 4..256)], "its offset 4 is not a multiple"),
            (device, &[tensor("a", DType::F32, 5, 0..20)], "it takes 32 bytes"),
            (device, &pair, "overlap"),
            (&cpu, &[], "cpu cannot import buffers"),
        ];
        for (device, tensors, reason) in refusals {
            // SAFETY: the buffer holds each range.
            let error = unsafe { device.import_weights(tensors) }.unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }

        let mut program = cpu.compile(&Graph::new(), &Weights::default()).unwrap();
        // SAFETY: there are no semaphores.
        let error = unsafe { program.submit_between(&[], &[]) }.unwrap_err().to_string();
        assert_eq!(error, "cpu cannot use semaphores");
    });
}
