//! A step must not touch the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicBool;

use super::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

#[global_allocator]
static COUNTING: Counting = Counting;

struct Counting;

// SAFETY: the system's allocator does the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_step_allocates_nothing() {
    let (mut plan, input, expected) = chain(64, 6);
    cut(&mut plan, 2);
    let mut program = Rig::new().link(&plan).unwrap();
    let mut output = run(&mut program, &[0; 64]).unwrap();
    let before = ALLOCATIONS.get();
    program.set(0, bytemuck::cast_slice(&input)).unwrap();
    program.submit(Some(&AtomicBool::new(false))).unwrap();
    program.wait().unwrap();
    program.get(0, bytemuck::cast_slice_mut(&mut output)).unwrap();
    assert!(before > 0);
    assert_eq!((ALLOCATIONS.get() - before, output), (0, expected));
}
