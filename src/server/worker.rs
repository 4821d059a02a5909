//! The one thread that runs the session. It shares the batch's slots among the requests, and never waits for a client.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::budget::{Budget, SMALL_BYTES};
use super::job::Job;
use super::metrics::Metrics;
use crate::encoding::MIB;
use crate::openai::refusal::Refusal;
use crate::{Error, ErrorKind, Event, RequestId, Result, Session};

/// A stream pauses once this much of it is unread, and goes on when its client has read half of that.
pub const BACKLOG_BYTES: usize = 2 * MIB;
/// How often an idle worker looks at the streams that it has paused.
const PAUSE_POLL: Duration = Duration::from_millis(10);

pub struct Worker {
    session: Session,
    batch_size: usize,
    budget: Arc<Budget>,
    metrics: Arc<Metrics>,
    /// The jobs, in the order in which they get slots.
    jobs: Vec<Job>,
    next_group: u64,
    /// Set once the model itself is unusable, which no fresh cache would mend.
    model_failure: Option<Error>,
}

impl Worker {
    pub fn new(session: Session, batch_size: usize, budget: Arc<Budget>, metrics: Arc<Metrics>) -> Self {
        Self { session, batch_size, budget, metrics, jobs: Vec::new(), next_group: 0, model_failure: None }
    }

    /// Returns once every sender is gone and nothing can run, or once the model has failed.
    pub fn run(mut self, arrivals: &Receiver<Job>) -> Result<()> {
        loop {
            self.model_failure.take().map_or(Ok(()), Err)?;
            arrivals.try_iter().for_each(|job| self.add(job));
            if self.step() {
                continue;
            }
            match arrivals.recv_timeout(if self.jobs.is_empty() { Duration::MAX } else { PAUSE_POLL }) {
                Ok(job) => self.add(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            }
        }
    }

    pub fn add(&mut self, mut job: Job) {
        job.group = self.next_group;
        self.next_group += 1;
        self.jobs.push(job);
    }

    /// Runs one step of the session. False if no job could run.
    pub fn step(&mut self) -> bool {
        self.evict_largest_answer();
        self.remove_ended();
        self.pause_and_resume();
        let slots = self.share_slots();
        self.jobs.iter_mut().zip(slots).for_each(|(job, slots)| job.resize(slots, &mut self.session));
        let has_work = self.jobs.iter().any(|job| !job.is_paused);
        self.remove_ended();
        self.publish();
        if self.session.active_requests() == 0 {
            return has_work;
        }
        self.metrics.steps.inc();
        match catch_unwind(AssertUnwindSafe(|| self.session.step())) {
            Ok(Ok(events)) => self.deliver(events),
            Ok(Err(why)) => {
                self.fail_batch(&Refusal::device_failed(&why));
                self.model_failure = (why.kind() == ErrorKind::Model).then_some(why);
            }
            Err(_) => self.fail_batch(&Refusal::internal()),
        }
        true
    }

    /// Once the budget is spent, fails the largest answer that is not streamed. Pausing it would free no memory.
    fn evict_largest_answer(&mut self) {
        let unstreamed = self.jobs.iter_mut().filter(|job| !job.outbox.streams() && !job.is_over());
        if self.budget.is_spent()
            && let Some(job) = unstreamed.max_by_key(|job| job.outbox.account().held())
            && job.outbox.account().held() > SMALL_BYTES
        {
            job.fail(job.outbox.account().evict());
        }
    }

    fn remove_ended(&mut self) {
        for job in self.jobs.extract_if(.., |job| job.is_over()) {
            job.cancel(&mut self.session);
        }
    }

    fn pause_and_resume(&mut self) {
        let most_unread = if self.budget.is_half_spent() { SMALL_BYTES } else { BACKLOG_BYTES };
        for job in self.jobs.iter_mut().filter(|job| job.outbox.streams()) {
            job.is_paused = job.outbox.unread_bytes() > if job.is_paused { most_unread / 2 } else { most_unread };
            if job.is_paused {
                job.permit = None;
            }
        }
        // A stream that goes on does so from the back of the queue.
        self.jobs.sort_by_key(|job| job.is_paused);
    }

    /// Deals the batch's slots to the jobs in turn. One short job that got none runs beside the batch.
    fn share_slots(&self) -> Vec<usize> {
        let wanted = |job: &Job| if job.is_paused { 0 } else { job.unfinished() };
        let most_wanted = self.jobs.iter().map(wanted).max().unwrap_or(0);
        let takers = |round| (0..self.jobs.len()).filter(move |&index| wanted(&self.jobs[index]) > round);
        let mut slots = vec![0; self.jobs.len()];
        (0..most_wanted).flat_map(takers).take(self.batch_size).for_each(|index| slots[index] += 1);
        if let Some(index) = takers(0).find(|&index| slots[index] == 0 && self.jobs[index].is_short) {
            slots[index] = 1;
        }
        slots
    }

    fn publish(&self) {
        self.metrics.waiting.set(self.jobs.iter().map(Job::waiting).sum::<usize>() as i64);
        self.metrics.running.set(self.session.active_requests() as i64);
        self.metrics.paused.set(self.jobs.iter().filter(|job| job.is_paused).count() as i64);
        self.metrics.cache_bytes.set(self.session.cache_in_use() as i64);
    }

    fn deliver(&mut self, events: Vec<(RequestId, Event)>) {
        // This comes first, so that a client that has its answer sees its blocks free.
        self.publish();
        let had_slots: Vec<_> = self.jobs.iter().filter(|job| job.running() > 0).map(|job| job.group).collect();
        for (id, event) in events {
            if let Some(job) = self.jobs.iter_mut().find(|job| job.runs(id)) {
                job.deliver(id, event, &self.metrics);
            }
        }
        // A job whose running prompts have all ended lets those that wait go before its next ones.
        self.jobs.sort_by_cached_key(|job| job.running() == 0 && had_slots.contains(&job.group));
    }

    /// A failed step ends the jobs that had prompts in it. The other jobs go on.
    fn fail_batch(&mut self, refusal: &Refusal) {
        self.jobs.iter_mut().filter(|job| job.running() > 0).for_each(|job| job.fail(refusal.clone()));
        self.remove_ended();
    }
}
