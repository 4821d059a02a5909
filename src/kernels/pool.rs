//! A thread pool for many short parallel calls: decoding one token makes about sixty.
//!
//! Each thread starts on its own run of tasks and then helps with the others'. The caller works too, and waits only
//! for workers that have joined, so one that the system has put aside delays nobody. Between calls workers spin,
//! then yield, then park, so that programs that share cores do not starve each other.
#![allow(unsafe_code)]

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Result, fail, fault};

pub const MAX_THREADS: usize = 1024;
const SPINS_BEFORE_YIELDING: u32 = 200;
/// Longer than the pause between two decoding steps.
const PARK_AFTER: Duration = Duration::from_micros(500);

// The parts of `Shared::state`.
const JOINED: u64 = OPEN - 1;
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// One thread's run of tasks, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

struct Shared {
    /// The job's number, whether it may still be joined, and how many workers are in it.
    state: AtomicU64,
    /// Points to a [`Job`] on the caller's stack.
    job: AtomicPtr<()>,
    shares: Vec<Share>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stopping: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: Mutex<()>,
}

/// The cores that this process may use.
pub fn available_threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS)
}

impl Pool {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            fail!(Settings, "`threads` must be from 1 to {MAX_THREADS}, not {threads}");
        }
        let shared = Arc::new(Shared {
            state: AtomicU64::new(0),
            job: AtomicPtr::default(),
            shares: (0..threads).map(|_| Share::default()).collect(),
            panic: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), busy: Mutex::default() };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let worker = thread::Builder::new().name(format!("nextok-{index}")).spawn(move || shared.serve(index));
            pool.workers.push(worker.map_err(|why| fault!(Device, "cannot start {threads} threads: {why}"))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `task` once with each number below `tasks`, and returns when all are done.
    pub fn run(&self, tasks: usize, task: Job) {
        let worth_sharing = tasks > 1 && !self.workers.is_empty();
        let Some(_turn) = worth_sharing.then(|| self.busy.try_lock()).flatten() else {
            return (0..tasks).for_each(task);
        };
        let (shared, threads) = (&*self.shared, self.threads());
        for (index, share) in shared.shares.iter().enumerate() {
            share.next.store((tasks * index).div_ceil(threads), Relaxed);
            share.end.store((tasks * (index + 1)).div_ceil(threads), Relaxed);
        }
        shared.job.store((&raw const task).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(NEXT_JOB | OPEN, Release);
        self.workers.iter().take(tasks - 1).for_each(|worker| worker.thread().unpark());

        shared.work(0, task);

        shared.state.fetch_and(!OPEN, AcqRel);
        let mut spins = 0;
        while shared.state.load(Acquire) & JOINED != 0 {
            relax(&mut spins);
        }
        if let Some(panic) = shared.panic.lock().take() {
            resume_unwind(panic);
        }
    }

    /// Hands each item to `task`.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, task: impl Fn(T) + Sync) {
        let items: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
        self.run(items.len(), &|index| items[index].lock().take().into_iter().for_each(&task));
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let mut last_job = 0;
        while let Some(job_number) = self.join_after(last_job) {
            // SAFETY: we joined while the job was open, and `run` keeps the job alive until all who joined have left.
            let task = unsafe { *self.job.load(Relaxed).cast::<Job>() };
            self.work(index, task);
            self.state.fetch_sub(1, Release);
            last_job = job_number;
        }
    }

    /// Waits to join a new job, and gives its number; `None` when the pool stops.
    fn join_after(&self, last_job: u64) -> Option<u64> {
        let (mut spins, mut idle_since) = (0, None);
        while !self.stopping.load(Acquire) {
            let state = self.state.load(Relaxed);
            if state & OPEN != 0 && state / NEXT_JOB != last_job {
                if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                    return Some(state / NEXT_JOB);
                }
            } else if relax(&mut spins) && idle_since.get_or_insert_with(Instant::now).elapsed() > PARK_AFTER {
                thread::park();
            }
        }
        None
    }

    /// Never unwinds: the job must stay alive while other threads are in it.
    fn work(&self, index: usize, task: Job) {
        let (before, from_own) = self.shares.split_at(index);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in from_own.iter().chain(before) {
                let end = share.end.load(Relaxed);
                while let next = share.next.fetch_add(1, Relaxed)
                    && next < end
                {
                    task(next);
                }
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock() = Some(panic);
        }
    }
}

/// Waits a moment. True once spinning has given way to yielding.
fn relax(spins: &mut u32) -> bool {
    if *spins < SPINS_BEFORE_YIELDING {
        *spins += 1;
        std::hint::spin_loop();
        return false;
    }
    thread::yield_now();
    true
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}
