//! Running out of memory, losing the device, and stopping half-way.

use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering};

use super::*;
use crate::backend::vulkan::faults::Faults;
use crate::error::Error;

/// Uses every kind of object once.
fn session(rig: &Rig) -> Result<()> {
    let info = [TensorInfo::new("t", DType::I32, [40_000])];
    let tensors = Tensors::allocate(&rig.context, "", &info, &rig.limits)?;
    let mut bytes = vec![7; info[0].bytes()];
    tensors.zero()?;
    tensors.write([(0, &bytes[..])])?;
    tensors.read(0, &mut bytes)?;

    let (mut plan, input, expected) = chain(16, 2);
    add_buffer(&mut plan, BufferKind::Constants(vec![1]), 4);
    cut(&mut plan, 1);
    // A costly plan is warmed up, timed and recorded twice.
    claim_cost(&mut plan, &rig.limits, 1e3, 1e4);
    let limits = Limits { compute_units: 2, ..rig.limits.clone() };
    let operands = Operands {
        shares_ports: false,
        weights: Vec::new(),
        state: Vec::new(),
        arena: &Arena::default(),
    };
    let mut program = Program::new(&rig.context, &rig.pipelines, plan, operands, &limits)?;
    assert_eq!(run(&mut program, &input)?, expected);
    program.submit_timed()?;
    program.wait()
}

#[test]
fn any_allocation_may_fail_without_a_leak() {
    let Rig { context, limits, .. } = Rig::new();
    for nth in 1.. {
        let pipelines = Pipelines::new(&context, None).unwrap();
        let rig = Rig {
            context: context.clone(),
            pipelines,
            arena: Arena::default(),
            limits: limits.clone(),
        };
        context.faults().allocations.store(nth, Ordering::Relaxed);
        let outcome = session(&rig);
        let has_failed = context.faults().allocations.swap(0, Ordering::Relaxed) <= 0;
        drop(rig);

        // Every object holds the context.
        assert_eq!(Arc::strong_count(&context), 1);
        let statistics = context.allocator.raw.calculate_statistics().unwrap();
        assert_eq!(statistics.total.statistics.allocationCount, 0);
        assert_eq!(context.free_memory(&Limits { memory_bytes: 99, ..limits.clone() }), 99);
        if !has_failed {
            outcome.unwrap();
            assert!(nth > 40, "only {nth} allocations");
            break;
        }
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{nth}: {outcome:?}");
    }
    let validation_errors = context.adapter.instance.validation_errors.clone();
    drop(context);
    validation_errors.check().unwrap();
}

#[test]
fn any_allocation_may_fail_while_a_device_opens() {
    for nth in 1.. {
        let adapter = adapter();
        let (instance, validation_errors) =
            (adapter.instance.clone(), adapter.instance.validation_errors.clone());
        instance.faults.allocations.store(nth, Ordering::Relaxed);
        let outcome = Context::open(adapter, Duration::MAX).map(drop);
        // The validation layer reports any object that outlives its device or its instance.
        drop(Arc::into_inner(instance).expect("nothing else holds the instance"));
        validation_errors.check().unwrap();
        if outcome.is_ok() {
            return assert!(nth > 4, "only {nth} allocations");
        }
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))), "{nth}: {outcome:?}");
    }
}

#[test]
fn the_device_may_be_lost_at_any_submission() {
    lose_the_device_at_each(|faults| &faults.submissions);
}

#[test]
fn the_device_may_be_lost_at_any_wait() {
    lose_the_device_at_each(|faults| &faults.waits);
}

/// Each round also shows that a new device works after a loss.
fn lose_the_device_at_each(countdown: fn(&Faults) -> &AtomicIsize) {
    let mut messages = Vec::new();
    for nth in 1.. {
        let rig = Rig::new();
        countdown(rig.context.faults()).store(nth, Ordering::Relaxed);
        match session(&rig) {
            Ok(()) => break,
            Err(Error::DeviceLost(message)) => messages.push(message),
            Err(other) => panic!("{nth}: {other}"),
        }
        assert!(matches!(session(&rig), Err(Error::DeviceLost(_))));
        let (context, validation_errors) =
            (Arc::downgrade(&rig.context), rig.context.adapter.instance.validation_errors.clone());
        drop(rig);
        assert_eq!(context.strong_count(), 0);
        validation_errors.check().unwrap();
    }
    assert!(messages.iter().any(|text| text.contains("segment 3 of 4 (step 1)")), "{messages:?}");
}

#[test]
fn a_budget_refuses_early_and_says_why() {
    let mut rig = Rig::new();
    rig.limits.memory_bytes = 3 << 10;
    let error = rig.link(&chain(256, 3).0).err().unwrap().to_string();
    assert!(
        error.contains("1.00 KiB needed for the arena, but 0 B of the budget of 3.00 KiB"),
        "{error}"
    );
    let (plan, input, expected) = chain(64, 3);
    assert_eq!(rig.run(&plan, &input).unwrap(), expected);
}

#[test]
fn a_software_driver_refuses_more_dispatches_than_it_can_hold() {
    let rig = Rig::new();
    let error = rig.link(&chain(4, 50_001).0).err().map(|error| error.to_string());
    let is_refused = error.as_ref().is_some_and(|it| it.contains("can hold 50000 dispatches"));
    assert_eq!(is_refused, rig.limits.is_software, "{error:?}");
    let (plan, input, expected) = chain(64, 3);
    assert_eq!(rig.run(&plan, &input).unwrap(), expected);
}

#[test]
fn a_run_stops_between_segments_and_can_be_repeated() {
    let rig = Rig::new();
    let (mut plan, input, expected) = chain(64, 9);
    cut(&mut plan, 1);
    let mut program = rig.link(&plan).unwrap();
    let (cancel, submissions) = (AtomicBool::new(true), &rig.context.faults().submissions);
    submissions.store(0, Ordering::Relaxed);
    assert!(matches!(program.submit(Some(&cancel)), Err(Error::Cancelled)));
    assert_eq!((submissions.load(Ordering::Relaxed), cancel.load(Ordering::Relaxed)), (-2, false));
    assert_eq!(run(&mut program, &input).unwrap(), expected);
}

#[test]
fn everything_may_be_dropped_in_flight() {
    let rig = Rig::new();
    let (context, validation_errors) =
        (Arc::downgrade(&rig.context), rig.context.adapter.instance.validation_errors.clone());
    let mut program = rig.link(&chain(65_536, 20).0).unwrap();
    program.submit(None).unwrap();
    drop(rig);
    drop(program);
    assert_eq!(context.strong_count(), 0);
    validation_errors.check().unwrap();
}

#[test]
fn a_wait_times_out_and_nothing_in_use_is_destroyed() {
    let rig = Rig::with(None, Duration::from_millis(1));
    let context = Arc::downgrade(&rig.context);
    let mut program = rig.link(&chain(16, 1).0).unwrap();
    let stall = rig.context.queue.stall();
    program.submit(None).unwrap();
    let error = program.wait().unwrap_err();
    assert!(
        matches!(&error, Error::DeviceLost(text) if text.contains("1ms during segment 1")),
        "{error}"
    );
    drop((rig, program));
    stall.release(&context.upgrade().expect("a device that hangs is leaked").queue);
}

#[test]
#[cfg(target_os = "linux")]
fn a_submit_does_not_wait_and_a_long_wait_sleeps() {
    use std::time::Instant;

    let on_a_core = || {
        let report = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
        let fields = report.rsplit_once(')').unwrap().1.split_whitespace();
        let ticks: u64 = fields.skip(11).take(2).map(|field| field.parse::<u64>().unwrap()).sum();
        Duration::from_millis(10 * ticks)
    };
    let rig = Rig::new();
    let mut commands = commands::Commands::new(&rig.context, 1).unwrap();
    commands.record(0, String::new(), |_| {}).unwrap();
    let (mut plan, input, expected) = chain(16, 5);
    cut(&mut plan, 1);
    let mut program = rig.link(&plan).unwrap();

    let (stall, context) = (rig.context.queue.stall(), &rig.context);
    program.submit(None).unwrap();
    commands.submit(0).unwrap();
    let (started, before) = (Instant::now(), on_a_core());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(600));
            stall.release(&context.queue);
        });
        // As on a GPU: a software driver is never polled.
        assert!(commands.wait(0, started + queue::POLLING).unwrap());
    });
    assert!(on_a_core() - before < Duration::from_millis(60), "{:?}", on_a_core() - before);
    assert_eq!(run(&mut program, &input).unwrap(), expected);
}

#[test]
fn a_dropped_barrier_is_reported() {
    let rig = Rig::new();
    let (mut plan, input, expected) = chain(64, 2);
    assert_eq!(rig.run(&plan, &input).unwrap(), expected);
    plan.verify(&rig.limits).unwrap();

    plan.dispatches[1].barrier = false;
    assert!(plan.verify(&rig.limits).unwrap_err().to_string().contains("a barrier is missing"));
    if is_strict() {
        let error = rig.run(&plan, &input).unwrap_err().to_string();
        assert!(error.contains("SYNC-HAZARD-READ-AFTER-WRITE"), "{error}");
    }
}
