//! A thread pool for many short parallel calls: decoding one token makes sixty or more.
//!
//! Each thread starts on its own *share* of the tasks and then helps with the others'. The caller works too, and waits
//! only for workers that have joined, so one that the system has preempted delays nobody. Between calls workers spin,
//! then yield, then park, so that programs that share cores do not starve each other.
//!
//! A thread joins a call with one addition, and finds a share that needs help from one bit for each. It never looks at
//! the shares that are done, so a call costs each thread the same however many threads there are.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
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

/// The bits of 64 shares, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Bits(AtomicU64);

/// How evenly some work was shared out, counted in the bytes that its tasks read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tally {
    /// The calls that had more than one task.
    pub parallel_calls: usize,
    pub bytes: usize,
    /// The sum, over all calls, of the most that one thread's share reads.
    pub busiest_bytes: usize,
}

struct Shared {
    /// The job's number, whether it may still be joined, and how many workers are in it.
    state: AtomicU64,
    /// Points to a [`Job`] on the caller's stack.
    job: AtomicPtr<()>,
    shares: Vec<Share>,
    /// A bit for each share, set while it has tasks that no thread has taken.
    untaken: Vec<Bits>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    stopping: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    busy: Mutex<()>,
    is_counting: AtomicBool,
    tally: Mutex<Tally>,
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
            untaken: (0..threads.div_ceil(64)).map(|_| Bits::default()).collect(),
            panic: Mutex::default(),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self {
            shared,
            workers: Vec::new(),
            busy: Mutex::default(),
            is_counting: AtomicBool::new(false),
            tally: Mutex::default(),
        };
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
        if self.is_counting.load(Relaxed) {
            return self.run_and_count(tasks, task);
        }
        let worth_sharing = tasks > 1 && !self.workers.is_empty();
        let Some(_guard) = worth_sharing.then(|| self.busy.try_lock()).flatten() else {
            return (0..tasks).for_each(task);
        };
        let shared = &*self.shared;
        for (word, (shares, untaken)) in shared.shares.chunks(64).zip(&shared.untaken).enumerate() {
            let mut bits = 0;
            for (bit, share) in shares.iter().enumerate() {
                let tasks = self.share_of(tasks, 64 * word + bit);
                share.next.store(tasks.start, Relaxed);
                share.end.store(tasks.end, Relaxed);
                bits |= u64::from(!tasks.is_empty()) << bit;
            }
            untaken.0.store(bits, Relaxed);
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

    fn share_of(&self, tasks: usize, thread: usize) -> Range<usize> {
        (tasks * thread).div_ceil(self.threads())..(tasks * (thread + 1)).div_ceil(self.threads())
    }

    /// Whether the thread that does this task will also do the next, unless others come to help.
    pub fn has_successor(&self, tasks: usize, task: usize) -> bool {
        self.share_of(tasks, task * self.threads() / tasks).contains(&(task + 1))
    }

    /// Runs `work`, and counts what each thread's share of each call reads. The shares run one after another, so the
    /// count does not depend on timing, or on how many cores there are.
    pub fn count<T>(&self, work: impl FnOnce() -> T) -> (T, Tally) {
        self.is_counting.store(true, Relaxed);
        let result = work();
        self.is_counting.store(false, Relaxed);
        (result, std::mem::take(&mut self.tally.lock()))
    }

    /// A task reports the weights, keys and values that it reads.
    #[inline]
    pub fn report_read(&self, bytes: usize) {
        if self.is_counting.load(Relaxed) {
            self.tally.lock().bytes += bytes;
        }
    }

    fn run_and_count(&self, tasks: usize, task: Job) {
        let bytes_of_share = |thread| {
            let before = self.tally.lock().bytes;
            self.share_of(tasks, thread).for_each(task);
            self.tally.lock().bytes - before
        };
        let busiest = (0..self.threads()).map(bytes_of_share).max().unwrap_or(0);
        let mut tally = self.tally.lock();
        tally.parallel_calls += usize::from(tasks > 1);
        tally.busiest_bytes += busiest;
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
                let state = self.state.fetch_add(1, Acquire);
                if state & OPEN != 0 {
                    return Some(state / NEXT_JOB);
                }
                // The job closed in between.
                self.state.fetch_sub(1, Release);
            } else if relax(&mut spins) && idle_since.get_or_insert_with(Instant::now).elapsed() > PARK_AFTER {
                thread::park();
            }
        }
        None
    }

    /// Never unwinds: the job must stay alive while other threads are in it.
    fn work(&self, index: usize, task: Job) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let mut current = Some(index);
            while let Some(index) = current {
                self.work_on_share(index, task);
                current = self.untaken_share_after(index);
            }
        }));
        if let Err(panic) = outcome {
            *self.panic.lock() = Some(panic);
        }
    }

    fn work_on_share(&self, index: usize, task: Job) {
        let share = &self.shares[index];
        let end = share.end.load(Relaxed);
        while let next = share.next.fetch_add(1, Relaxed)
            && next < end
        {
            if next + 1 == end {
                self.untaken[index / 64].0.fetch_and(!(1 << (index % 64)), Relaxed);
                return task(next);
            }
            task(next);
        }
    }

    /// A share that still has tasks. Each thread searches from its own index on, so that they steal from different
    /// shares.
    fn untaken_share_after(&self, index: usize) -> Option<usize> {
        let words = (index / 64..self.untaken.len()).chain(0..index / 64);
        let mut untaken = words.map(|word| (word, self.untaken[word].0.load(Relaxed)));
        let (word, bits) = untaken.find(|&(_, bits)| bits != 0)?;
        Some(64 * word + (index + bits.rotate_right(index as u32).trailing_zeros() as usize) % 64)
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
