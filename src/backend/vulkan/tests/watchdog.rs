//! Cutting a run by its measured times. `plan::watchdog` tests the arithmetic.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;

/// Computes, checks the result, and counts the submissions.
fn submissions(rig: &Rig, program: &mut Program, input: &[u32], expected: &[u32]) -> usize {
    let countdown = &rig.context.faults().submissions;
    countdown.store(0, Ordering::Relaxed);
    program.set(0, bytemuck::cast_slice(input)).unwrap();
    program.submit(Some(&AtomicBool::new(false))).unwrap();
    program.wait().unwrap();
    let mut output = vec![0_u32; expected.len()];
    program.get(0, bytemuck::cast_slice_mut(&mut output)).unwrap();
    assert_eq!(output, expected);
    countdown.load(Ordering::Relaxed).unsigned_abs()
}

#[test]
fn a_fast_device_is_timed_once_and_then_takes_one_submission() {
    let rig = Rig::new();
    let (mut plan, input, expected) = chain(4096, 6);
    claim_cost(&mut plan, &rig.limits, 1e4, 1e5);
    let mut program = rig.link(&plan).unwrap();
    let first = submissions(&rig, &mut program, &input, &expected);
    assert!(first >= 12, "{first}");
    for _ in 0..3 {
        assert_eq!(submissions(&rig, &mut program, &input, &expected), 1);
        assert_eq!(program.times.submissions.len(), first);
    }
}

#[test]
fn a_device_that_is_late_has_the_rest_of_its_run_cut_finer() {
    let mut rig = Rig::new();
    rig.limits.compute_units = 64;
    let (mut plan, input, expected) = chain(1024, 12);
    // No device keeps to a nanosecond, so each dispatch ends up in four pieces, the smallest.
    claim_cost(&mut plan, &rig.limits, 1e-9, 1e-7);
    let watchdog = crate::compiler::plan::Watchdog::new(&plan, &rig.limits);
    let (mut program, at_first) =
        (rig.link(&plan).unwrap(), watchdog.submissions(&plan, None).len());
    let first = submissions(&rig, &mut program, &input, &expected);
    assert!(at_first < 8 && first > 24, "{at_first} became {first}");
    assert_eq!((program.times.submissions.len(), program.times.dispatches().len()), (first, 12));
    assert_eq!(submissions(&rig, &mut program, &input, &expected), 48);
}

#[test]
fn a_run_that_was_thought_short_is_timed_once_it_proves_long() {
    let mut rig = Rig::new();
    rig.limits.compute_units = 1 << 20;
    let (mut plan, input, expected) = chain(4096, 40);
    plan.max_segment_ms = 1e-7;
    let mut program = rig.link(&plan).unwrap();
    // Only a run that is still in flight when it is waited for tells the host how long it took.
    let mut counts = (0..100).map(|_| submissions(&rig, &mut program, &input, &expected));
    assert_eq!(counts.next(), Some(1));
    assert_eq!(counts.find(|&count| count > 1), Some(40));
}

#[test]
fn large_inputs_and_outputs_are_copied_in_submissions_of_their_own() {
    let rig = Rig::new();
    let (plan, input, expected) = chain(40_000, 1);
    assert_eq!(submissions(&rig, &mut rig.link(&plan).unwrap(), &input, &expected), 5);
}
