//! One compute thread for each device, shared by all the models on it.
//!
//! The actors and the thread take turns. Jobs are handed over only once the actors have settled, and in sorted
//! order, so the batches are the same in every run. Sequences in flight carry on from one turn to the next.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::{Rc, Weak},
    sync::Arc,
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
    allocator::keep_freed_memory,
    engine::Engine,
    hardware::take_thread,
    infer::{Done, Job, Ticket},
};

/// A turn ends when a job does, or after this many passes, so that late requests soon join the batch.
const PASSES_PER_TURN: usize = 32;

type Work = Box<dyn FnOnce(&mut Vec<Engine>) + Send>;

struct Queued {
    order: ((u64, usize), Arc<str>, u32),
    engine: usize,
    ticket: Ticket,
    job: Job,
}

struct Waiter {
    /// Is also told when the job's first turn began.
    sender: oneshot::Sender<Result<(Done, Option<Instant>)>>,
    began: Option<Instant>,
    /// The model call that the job is part of.
    call: Span,
}

struct Turn {
    finished: Vec<(Ticket, Done)>,
    /// The jobs that it had no room or no time to start.
    unstarted: HashSet<Ticket>,
}

pub struct Lane {
    device: Device,
    /// Present until the lane is dropped.
    thread: Option<(flume::Sender<Work>, JoinHandle<()>)>,
    queue: RefCell<Vec<Queued>>,
    unanswered: RefCell<HashMap<Ticket, Waiter>>,
    next_ticket: Cell<Ticket>,
    is_pumping: Cell<bool>,
    stopped_pumping: Notify,
}

impl Lane {
    pub fn of(device: Device) -> Result<Rc<Self>> {
        thread_local! {
            static LANES: RefCell<HashMap<Device, Weak<Lane>>> = RefCell::default();
        }
        if let Some(lane) = LANES.with_borrow(|lanes| lanes.get(&device)?.upgrade()) {
            return Ok(lane);
        }
        let (sender, receiver) = flume::bounded::<Work>(1);
        let thread = thread::Builder::new().name("compute".into()).spawn(move || {
            let mut engines = Vec::new();
            receiver.iter().for_each(|work| work(&mut engines));
        })?;
        let lane = Rc::new(Self {
            device,
            thread: Some((sender, thread)),
            queue: RefCell::default(),
            unanswered: RefCell::default(),
            next_ticket: Cell::new(0),
            is_pumping: Cell::new(false),
            stopped_pumping: Notify::new(),
        });
        LANES.with_borrow_mut(|lanes| lanes.insert(device, Rc::downgrade(&lane)));
        Ok(lane)
    }

    /// Builds an engine on the thread, and returns its number.
    pub async fn add(&self, build: impl FnOnce() -> Result<Engine> + Send + 'static) -> Result<usize> {
        let device = self.device;
        self.run(move |engines| {
            if engines.is_empty() {
                take_thread(device)?;
                if device == Device::Cpu {
                    keep_freed_memory();
                }
            }
            engines.push(build()?);
            Ok(engines.len() - 1)
        })
        .await
    }

    pub async fn with<T: Send + 'static>(
        &self,
        engine: usize,
        work: impl FnOnce(&mut Engine) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.run(move |engines| work(&mut engines[engine])).await
    }

    pub async fn submit(self: &Rc<Self>, engine: usize, request: &Request, job: Job) -> Result<Done> {
        let ticket = self.next_ticket.replace(self.next_ticket.get() + 1);
        let (sender, answer) = oneshot::channel();
        self.unanswered.borrow_mut().insert(ticket, Waiter { sender, began: None, call: Span::current() });
        self.queue.borrow_mut().push(Queued { order: request.order(), engine, ticket, job });
        if !self.is_pumping.replace(true) {
            tokio::task::spawn_local(self.clone().pump());
        }
        let (done, began) = answer.await.context("the compute thread has stopped")??;
        request.spend(Usage { began, ..Usage::default() });
        Ok(done)
    }

    /// Returns once every job has finished, even those that nobody waits for any more.
    pub async fn drained(&self) {
        while self.is_pumping.get() {
            self.stopped_pumping.notified().await;
        }
    }

    async fn pump(self: Rc<Self>) {
        while !self.unanswered.borrow().is_empty() {
            settled().await;
            let mut queued = self.queue.take();
            queued.sort_by(|a, b| a.order.cmp(&b.order));
            // Jobs that come during the turn have later tickets.
            let (began, next_ticket) = (Instant::now(), self.next_ticket.get());
            let batch = info_span!(parent: None, "batch", rubrium.jobs = tracing::field::Empty);
            let taken = self.run(|engines| turn(engines, queued)).instrument(batch.clone()).await;
            let mut unanswered = self.unanswered.borrow_mut();
            match taken {
                Ok(Turn { finished, unstarted }) => {
                    let served = unanswered
                        .iter_mut()
                        .filter(|(ticket, _)| **ticket < next_ticket && !unstarted.contains(ticket));
                    note_batch(&batch, began, served.map(|(_, waiter)| waiter));
                    for (ticket, done) in finished {
                        unanswered.remove(&ticket).map(|waiter| waiter.sender.send(Ok((done, waiter.began))));
                    }
                }
                Err(error) => {
                    unanswered.drain().for_each(|(_, waiter)| _ = waiter.sender.send(Err(anyhow!("{error:#}"))));
                }
            }
        }
        self.is_pumping.set(false);
        self.stopped_pumping.notify_waiters();
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Vec<Engine>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = oneshot::channel();
        // tch reports a failed operation, such as running out of memory, by panicking.
        let work = move |engines: &mut Vec<Engine>| {
            let outcome = catch_unwind(AssertUnwindSafe(|| work(engines)));
            _ = sender.send(outcome.unwrap_or_else(|panic| Err(Failure::from_panic(panic).into_error())));
        };
        if let Some((queue, _)) = &self.thread {
            // If this fails, the work is dropped with its sender, which the next line reports.
            _ = queue.send_async(Box::new(work)).await;
        }
        result.await.context("the compute thread has stopped")?
    }
}

impl Drop for Lane {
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

fn turn(engines: &mut [Engine], queued: Vec<Queued>) -> Result<Turn> {
    for Queued { engine, ticket, job, .. } in queued {
        engines[engine].inference.submit(ticket, job);
    }
    let mut finished = Vec::new();
    for _ in 0..PASSES_PER_TURN {
        for engine in engines.iter_mut() {
            finished.extend(engine.advance()?);
        }
        if !finished.is_empty() {
            break;
        }
    }
    Ok(Turn { finished, unstarted: engines.iter().flat_map(|engine| engine.inference.unstarted()).collect() })
}
