//! Runs tasks on libtorch's own threads. A second pool would have to fight those, which spin between operators.

use std::{
    any::Any,
    cell::Cell,
    ffi::c_void,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, threads: u32, flags: u32);

/// What `#pragma omp parallel` compiles to, from the OpenMP that libtorch has loaded.
/// It is static because a symbol's address is the process's, and too slow to look up for each kernel.
static PARALLEL: LazyLock<Parallel> = LazyLock::new(|| {
    // SAFETY: the name is a C string, and the type is that of OpenMP's ABI, or null.
    let found: Option<Parallel> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr())) };
    found.expect("libtorch was built without OpenMP")
});

/// Calls `work` once for each of `0..tasks`, in no fixed order. It gets two buffers that its thread keeps.
pub fn for_each(tasks: usize, work: impl Fn(usize, &mut [Vec<f32>; 2]) + Sync) {
    thread_local! {
        /// The threads are OpenMP's, so there is nowhere else for each to keep its buffers.
        static SCRATCH: Cell<[Vec<f32>; 2]> = Cell::default();
    }
    extern "C" fn enter(thread: *mut c_void) {
        // SAFETY: it is the reference below, which outlives the parallel region.
        unsafe { (*thread.cast::<&(dyn Fn() + Sync)>())() }
    }
    let (next, panic) = (AtomicUsize::new(0), Mutex::<Option<Box<dyn Any + Send>>>::default());
    let mut thread: &(dyn Fn() + Sync) = &|| {
        let mut scratch = SCRATCH.take();
        let own = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&task| task < tasks);
        if let Err(caught) = catch_unwind(AssertUnwindSafe(|| own.for_each(|task| work(task, &mut scratch)))) {
            *panic.lock().expect("nothing panics under it") = Some(caught);
        }
        SCRATCH.set(scratch);
    };
    match tasks {
        0 | 1 => thread(),
        // SAFETY: `enter` gets what it expects, and can't unwind. 0 asks for the usual number of threads.
        _ => unsafe { PARALLEL(enter, (&raw mut thread).cast(), 0, 0) },
    }
    if let Some(caught) = panic.into_inner().expect("nothing panics under it") {
        resume_unwind(caught);
    }
}
