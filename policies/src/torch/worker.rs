//! The device worker: one compute thread for each device, shared by all the models on it.
//!
//! The actors and the thread take turns. Jobs are submitted only once the actors have settled, and in sorted
//! order, so the batches are the same in every run. Sequences in flight carry on from one turn to the next.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::{Rc, Weak},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, anyhow};
use rubrium_actors::{Failure, Request, Usage, settle::settled};
use tch::Device;
use tokio::{
    sync::{Notify, oneshot},
    time::Instant,
};
use tracing::{Instrument, Span, info_span};

use super::{
    device::{init_compute_thread, keep_freed_memory},
    engine::{Engine, Setup},
    infer::{Job, JobId, JobOutput},
    model::FrozenWeights,
};

/// A turn ends when a job does, or after this many passes, so that late requests soon join the batch.
const PASSES_PER_TURN: usize = 32;

type Work = Box<dyn FnOnce(&mut Resident) + Send>;

/// What lives on the compute thread.
#[derive(Default)]
struct Resident {
    engines: Vec<Engine>,
    frozen: FrozenWeights,
}

struct Queued {
    order: ((u64, usize, Option<usize>), Arc<str>, u32),
    engine: usize,
    job_id: JobId,
    job: Job,
}

struct Waiter {
    /// Is also told when the job's first turn began.
    sender: oneshot::Sender<Result<(JobOutput, Option<Instant>)>>,
    began: Option<Instant>,
    /// The model call that the job is part of.
    call: Span,
}

struct Turn {
    finished: Vec<(JobId, JobOutput)>,
    /// The jobs that it had no room or no time to start.
    unstarted: HashSet<JobId>,
}

pub struct DeviceWorker {
    device: Device,
    /// Present until the worker is dropped.
    thread: Option<(flume::Sender<Work>, JoinHandle<()>)>,
    queue: RefCell<Vec<Queued>>,
    pending: RefCell<HashMap<JobId, Waiter>>,
    next_job_id: Cell<JobId>,
    is_busy: Cell<bool>,
    idle: Notify,
    /// A conversation has come back from a tool, and ends the turn so that it need not wait.
    is_awaited: Arc<AtomicBool>,
}

impl DeviceWorker {
    pub fn of(device: Device) -> Result<Rc<Self>> {
        thread_local! {
            /// Models are loaded with nothing in common but the actors' thread, and must find each other's worker.
            static WORKERS: RefCell<HashMap<Device, Weak<DeviceWorker>>> = RefCell::default();
        }
        if let Some(worker) = WORKERS.with_borrow(|workers| workers.get(&device)?.upgrade()) {
            return Ok(worker);
        }
        let (sender, receiver) = flume::bounded::<Work>(1);
        let thread = thread::Builder::new().name("compute".into()).spawn(move || {
            let mut resident = Resident::default();
            receiver.iter().for_each(|work| work(&mut resident));
        })?;
        let worker = Rc::new(Self {
            device,
            thread: Some((sender, thread)),
            queue: RefCell::default(),
            pending: RefCell::default(),
            next_job_id: Cell::new(0),
            is_busy: Cell::new(false),
            idle: Notify::new(),
            is_awaited: Arc::default(),
        });
        WORKERS.with_borrow_mut(|workers| workers.insert(device, Rc::downgrade(&worker)));
        Ok(worker)
    }

    /// Builds an engine on the thread, and returns its number.
    pub async fn add(&self, setup: Setup) -> Result<usize> {
        let device = self.device;
        self.run(move |Resident { engines, frozen }| {
            if engines.is_empty() {
                init_compute_thread(device)?;
                if device == Device::Cpu {
                    keep_freed_memory();
                }
            }
            engines.push(Engine::load(setup, frozen)?);
            Ok(engines.len() - 1)
        })
        .await
    }

    pub async fn with<T: Send + 'static>(
        &self,
        engine: usize,
        work: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(move |resident| work(&mut resident.engines[engine])).await
    }

    pub async fn submit(self: &Rc<Self>, engine: usize, request: &Request, job: Job) -> Result<JobOutput> {
        let job_id = self.next_job_id.replace(self.next_job_id.get() + 1);
        let (sender, answer) = oneshot::channel();
        self.pending.borrow_mut().insert(job_id, Waiter { sender, began: None, call: Span::current() });
        self.queue.borrow_mut().push(Queued { order: request.order(), engine, job_id, job });
        self.is_awaited.fetch_or(!request.tools().is_empty(), Relaxed);
        if !self.is_busy.replace(true) {
            tokio::task::spawn_local(self.clone().drive());
        }
        let (done, began) = answer.await.context("the compute thread has stopped")??;
        request.spend(Usage { began, ..Usage::default() });
        Ok(done)
    }

    /// Returns once every job has finished, even those that nobody waits for any more.
    pub async fn drained(&self) {
        while self.is_busy.get() {
            self.idle.notified().await;
        }
    }

    async fn drive(self: Rc<Self>) {
        while !self.pending.borrow().is_empty() {
            settled().await;
            let mut queued = self.queue.take();
            queued.sort_by(|a, b| a.order.cmp(&b.order));
            // Jobs that come during the turn have later ids.
            let (began, next_job_id) = (Instant::now(), self.next_job_id.get());
            let batch = info_span!(parent: None, "batch", rubrium.jobs = tracing::field::Empty);
            self.is_awaited.store(false, Relaxed);
            let is_awaited = self.is_awaited.clone();
            let taken = self.run(move |resident| turn(&mut resident.engines, queued, &is_awaited));
            let taken = taken.instrument(batch.clone()).await;
            let mut pending = self.pending.borrow_mut();
            match taken {
                Ok(Turn { finished, unstarted }) => {
                    let served =
                        pending.iter_mut().filter(|(job_id, _)| **job_id < next_job_id && !unstarted.contains(job_id));
                    note_batch(&batch, began, served.map(|(_, waiter)| waiter));
                    for (job_id, done) in finished {
                        pending.remove(&job_id).map(|waiter| waiter.sender.send(Ok((done, waiter.began))));
                    }
                }
                Err(error) => {
                    pending.drain().for_each(|(_, waiter)| _ = waiter.sender.send(Err(anyhow!("{error:#}"))));
                }
            }
        }
        self.is_busy.set(false);
        self.idle.notify_waiters();
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Resident) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        // tch reports a failed operation, such as running out of memory, by panicking.
        let work = move |resident: &mut Resident| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(resident)));
            _ = sender.send(outcome.unwrap_or_else(|panic| Err(Failure::from_panic(panic).into_error())));
        };
        if let Some((queue, _)) = &self.thread {
            // If this fails, the work is dropped with its sender, which the next line reports.
            _ = queue.send_async(Box::new(work)).await;
        }
        result.await.context("the compute thread has stopped")?
    }
}

impl Drop for DeviceWorker {
    /// The tensors must be gone before the process starts to unload libtorch.
    fn drop(&mut self) {
        if let Some((queue, thread)) = self.thread.take() {
            drop(queue);
            _ = thread.join();
        }
    }
}

/// Ends its jobs' time in the queue, and links it both ways with their calls.
fn note_batch<'a>(batch: &Span, began: Instant, served: impl Iterator<Item = &'a mut Waiter>) {
    let (mut jobs, mut calls) = (0, HashSet::new());
    for waiter in served {
        waiter.began.get_or_insert(began);
        jobs += 1;
        if waiter.call.id().is_some_and(|call| calls.insert(call)) {
            batch.follows_from(&waiter.call);
            waiter.call.follows_from(batch);
        }
    }
    batch.record("rubrium.jobs", jobs);
}

fn turn(engines: &mut [Engine], queued: Vec<Queued>, is_awaited: &AtomicBool) -> Result<Turn> {
    for Queued { engine, job_id, job, .. } in queued {
        engines[engine].scheduler.submit(job_id, job);
    }
    let mut finished = Vec::new();
    for _ in 0..PASSES_PER_TURN {
        for engine in engines.iter_mut() {
            finished.extend(engine.step()?);
        }
        if !finished.is_empty() || is_awaited.load(Relaxed) {
            break;
        }
    }
    Ok(Turn { finished, unstarted: engines.iter().flat_map(|engine| engine.scheduler.unstarted()).collect() })
}
