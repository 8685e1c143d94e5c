//! Parses on several cores while one thread reads, and shows the results to roles, which can't leave that thread.

use std::{collections::VecDeque, iter, ops::ControlFlow, sync::mpsc, thread};

/// A batch is small enough to stay in a core's cache.
const BATCH_BYTES: usize = 1 << 17;
const BATCH_ITEMS: usize = 512;
/// The reading thread can't keep more workers busy.
const MOST_WORKERS: usize = 4;
const BATCHES_EACH: usize = 4;

/// Calls `work` on each item in other threads, and then `take` in this one, in order, until it breaks.
pub(super) fn map_in_order<T: Send, U: Send, B>(
    items: impl Iterator<Item = T>,
    size: impl Fn(&T) -> usize,
    work: impl Fn(&T) -> U + Sync,
    mut take: impl FnMut(&T, &U) -> ControlFlow<B>,
) -> ControlFlow<B> {
    let mut items = items.fuse();
    let mut batches = iter::from_fn(|| {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && batch.len() < BATCH_ITEMS
            && let Some(item) = items.next()
        {
            bytes += size(&item);
            batch.push(item);
        }
        (!batch.is_empty()).then_some(batch)
    });
    thread::scope(|scope| {
        let start = |_| {
            let ((jobs, inbox), (outbox, done), work) = (mpsc::channel::<(Vec<T>, Vec<U>)>(), mpsc::channel(), &work);
            scope.spawn(move || {
                // Old results come back to be dropped here: freeing another thread's memory is slow.
                inbox.into_iter().try_for_each(|(batch, mut results)| {
                    results.clear();
                    results.extend(batch.iter().map(work));
                    outbox.send((batch, results)).ok()
                })
            });
            (jobs, done)
        };
        let count = thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
        let workers: Vec<_> = (0..count).map(start).collect();
        let mut busy = VecDeque::new();
        for (worker, batch) in workers.iter().cycle().take(count * BATCHES_EACH).zip(&mut batches) {
            busy.extend(worker.0.send((batch, Vec::new())).is_ok().then_some(worker));
        }
        // A worker that is gone has panicked, and the scope passes that on.
        while let Some(worker) = busy.pop_front()
            && let Ok((batch, results)) = worker.1.recv()
        {
            batch.iter().zip(&results).try_for_each(|(item, result)| take(item, result))?;
            busy.extend(batches.next().and_then(|batch| worker.0.send((batch, results)).ok()).map(|()| worker));
        }
        ControlFlow::Continue(())
    })
}
