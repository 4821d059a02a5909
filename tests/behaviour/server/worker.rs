//! The session's thread, driven one step at a time.

use std::sync::Arc;

use futures_util::FutureExt;
use nextok::internal::api::inside::prepared_of;
use nextok::internal::decode::Plugins;
use nextok::internal::engine::EngineOptions;
use nextok::internal::server::budget::Budget;
use nextok::internal::server::channel::{Inbox, channel};
use nextok::internal::server::job::{Job, Task};
use nextok::internal::server::metrics::Metrics;
use nextok::internal::server::worker::{BACKLOG_BYTES, Worker};
use nextok::{Event, Piece};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::{BLOCK_BYTES, Fake, chaotic, numbered};
use crate::support::{assert_mentions, seeded};

const MIB: usize = 1 << 20;

struct Rig {
    model: Fake,
    worker: Worker,
    budget: Arc<Budget>,
    metrics: Arc<Metrics>,
}

struct Client {
    inbox: Inbox,
    /// For each prompt, the tokens and log-probabilities that arrived for each of its first three choices.
    logprobs: Vec<[Vec<(u32, f32)>; 3]>,
    outcome: Option<Result<(), Value>>,
}

impl Rig {
    fn new(model: Fake, batch_size: usize, memory: usize, options: EngineOptions) -> Self {
        let (model, budget, metrics) = (model, Budget::new(memory), Arc::new(Metrics::new(0)));
        let worker =
            Worker::new(model.session(batch_size + 1, options), batch_size, Arc::clone(&budget), Arc::clone(&metrics));
        Self { model, worker, budget, metrics }
    }

    fn plain(batch_size: usize, memory: usize) -> Self {
        Self::new(Fake::constant(&[0.0; 24]), batch_size, memory, EngineOptions::default())
    }

    fn ask(&mut self, prompts: &[Vec<u32>], options: &Value, streams: bool) -> Client {
        let (outbox, inbox) = channel(&self.budget.open_account(), prompts.len(), streams);
        let plugins = Plugins { compact_logprobs: true, ..Plugins::default() };
        let prepared = |prompt: &Vec<u32>| prepared_of(self.model.plan(prompt, options.clone())?, plugins.clone());
        let tasks = prompts.iter().map(|prompt| Task::Generate(prepared(prompt).unwrap()));
        self.worker.add(Job::new(tasks.enumerate().collect(), outbox));
        Client { inbox, logprobs: vec![Default::default(); prompts.len()], outcome: None }
    }

    fn steps_to_end(&mut self, client: &mut Client) -> usize {
        let ends = |_: &usize| {
            self.worker.step();
            client.read()
        };
        (1..20_000).find(ends).expect("the request ends")
    }
}

impl Client {
    /// Reads what has arrived. True if the request has ended.
    fn read(&mut self) -> bool {
        while self.outcome.is_none()
            && let Some(next) = self.inbox.next().now_or_never()
        {
            match next {
                Ok(Some((prompt, Event::Piece(Piece { choice: choice @ ..3, compact_logprobs: logprobs, .. })))) => {
                    self.logprobs[prompt][choice].extend(logprobs.iter().map(|token| (token.id, token.logprob)));
                }
                Ok(Some(_)) => {}
                Ok(None) => self.outcome = Some(Ok(())),
                Err(refusal) => self.outcome = Some(Err(refusal.body()["error"].clone())),
            }
        }
        self.outcome.is_some()
    }

    #[track_caller]
    fn assert_matches_solo_runs(&self, model: &Fake, prompts: &[Vec<u32>], options: &Value) {
        assert_eq!(self.outcome, Some(Ok(())));
        for (prompt, got) in prompts.iter().zip(&self.logprobs) {
            for (choice, got) in model.run(prompt, options.clone()).unwrap().choices.iter().zip(got) {
                let expected = choice.logprobs.iter().flatten().map(|token| (token.id, token.logprob));
                assert_eq!(*got, expected.collect::<Vec<_>>());
            }
        }
    }

    fn error(&self) -> &Value {
        self.outcome.as_ref().unwrap().as_ref().unwrap_err()
    }
}

#[test]
fn a_request_waits_no_step_behind_one_of_128_prompts() {
    let mut rig = Rig::plain(32, usize::MAX);
    let _many = rig.ask(&vec![vec![1; 5]; 128], &json!({"max_tokens": 500}), false);
    (0..3).for_each(|_| assert!(rig.worker.step()));
    for tokens in [1, 20] {
        let mut client = rig.ask(&[vec![2]], &json!({"max_tokens": tokens, "draft": "off"}), false);
        assert_eq!(rig.steps_to_end(&mut client), tokens);
    }
}

#[test]
fn a_short_request_runs_beside_a_full_batch_and_a_longer_one_waits_for_one_prompt() {
    let mut rig = Rig::plain(1, usize::MAX);
    let options = json!({"max_tokens": 50, "draft": "off"});
    let _many = rig.ask(&vec![vec![1]; 128], &options, false);
    let mut longer = rig.ask(&[vec![2]], &options, false);
    let mut short = rig.ask(&[vec![3]], &json!({"max_tokens": 1}), false);
    assert_eq!([rig.steps_to_end(&mut short), rig.steps_to_end(&mut longer)], [1, 99]);
}

#[test]
fn unread_streams_pause_hold_no_slot_and_go_on_with_the_same_tokens() {
    let mut rig = Rig::plain(2, usize::MAX);
    let options = json!({"samples": 64, "max_tokens": 130, "logprobs": 20});
    let mut clients: Vec<_> = (0..3).map(|_| rig.ask(&[vec![1]], &options, true)).collect();
    while rig.worker.step() {}
    assert_eq!(
        [&rig.metrics.paused, &rig.metrics.running, &rig.metrics.cache_bytes].map(|gauge| gauge.get()),
        [3, 0, 0]
    );
    assert!(rig.budget.used() < 3 * BACKLOG_BYTES * 11 / 10);

    rig.steps_to_end(&mut clients[1]);
    clients[1].assert_matches_solo_runs(&rig.model, &[vec![1]], &options);
    clients.clear();
    assert!(!rig.worker.step());
    assert_eq!((rig.budget.used(), rig.metrics.paused.get()), (0, 0));
}

#[test]
fn unread_streams_pause_early_when_memory_is_short() {
    let mut rig = Rig::plain(32, 4 * MIB);
    let options = json!({"samples": 16, "max_tokens": 1000, "logprobs": 20});
    let _clients: Vec<_> = (0..10).map(|_| rig.ask(&[vec![1]], &options, true)).collect();
    while rig.worker.step() {}
    assert_eq!(rig.metrics.paused.get(), 10);
    assert!(rig.budget.used() < 3 * MIB);
}

#[test]
fn an_answer_that_outgrows_the_budget_is_refused_with_the_limit_and_spares_the_others() {
    let mut rig = Rig::plain(32, 2 * MIB);
    let modest = json!({"max_tokens": 400, "logprobs": 20});
    let mut neighbour = rig.ask(&[vec![1]], &modest, false);
    let mut greedy = rig.ask(&[vec![1]], &json!({"samples": 128, "max_tokens": 1000, "logprobs": 20}), false);
    rig.steps_to_end(&mut greedy);
    assert_eq!(greedy.error()["type"], "invalid_request_error");
    assert_mentions(&greedy.error()["message"], &["limit of 1.0 MiB", "stream"]);
    rig.steps_to_end(&mut neighbour);
    neighbour.assert_matches_solo_runs(&rig.model, &[vec![1]], &modest);
}

#[test]
fn a_model_that_gives_nan_fails_only_that_request() {
    let model =
        Fake::new(numbered(24), |history| if history[0] == 7 { vec![f32::NAN; 24] } else { chaotic(history, 24) });
    let mut rig = Rig::new(model, 32, usize::MAX, EngineOptions::default());
    let options = json!({"max_tokens": 9, "logprobs": 0});
    let [mut faulty, mut sound] = [7, 1].map(|token| rig.ask(&[vec![2], vec![token]], &options, false));
    rig.steps_to_end(&mut faulty);
    rig.steps_to_end(&mut sound);
    assert_eq!([&faulty.error()["type"], &faulty.error()["code"]], ["server_error", "model_failed"]);
    sound.assert_matches_solo_runs(&rig.model, &[vec![2], vec![1]], &options);
}

#[test]
fn after_a_panic_in_the_engine_the_waiting_requests_are_served() {
    let model = Fake::new(numbered(24), |history| {
        assert_ne!(history[0], 7, "the test's model panics");
        chaotic(history, 24)
    });
    let mut rig = Rig::new(model, 1, usize::MAX, EngineOptions::default());
    let options = json!({"max_tokens": 9, "logprobs": 0});
    let [mut faulty, mut waiting] = [7, 1].map(|token| rig.ask(&[vec![token]], &options, false));
    rig.steps_to_end(&mut faulty);
    rig.steps_to_end(&mut waiting);
    assert_eq!([&faulty.error()["type"], &faulty.error()["code"]], ["server_error", "internal_error"]);
    waiting.assert_matches_solo_runs(&rig.model, &[vec![1]], &options);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_mix_of_requests_gets_the_solo_results_and_leaves_nothing_held(
        requests in prop::collection::vec(
            (prop::collection::vec((1..3u32, 1..70usize), 1..5), 1..40usize, 1..4usize, any::<[bool; 2]>(), 0..9usize),
            1..6,
        ),
        (batch_size, blocks, step_tokens) in (1..6usize, 9..20usize, 8..100usize),
    ) {
        let options = EngineOptions { cache_bytes: blocks * BLOCK_BYTES, step_tokens, ..EngineOptions::default() };
        let mut rig = Rig::new(Fake::chaotic(24), batch_size, usize::MAX, options);
        let mut clients = Vec::new();
        for (prompts, max_tokens, branches, [is_beam, streams], steps_after) in requests {
            let prompts: Vec<_> = prompts.into_iter().map(|(token, length)| vec![token; length]).collect();
            let beams = if is_beam { branches } else { 1 };
            let options = json!({"max_tokens": max_tokens, "samples": branches, "beams": beams, "logprobs": 1});
            clients.push((rig.ask(&prompts, &options, streams), prompts, options));
            (0..steps_after).for_each(|_| _ = rig.worker.step());
        }
        for (mut client, prompts, options) in clients {
            rig.steps_to_end(&mut client);
            client.assert_matches_solo_runs(&rig.model, &prompts, &options);
        }
        prop_assert!(!rig.worker.step());
        prop_assert_eq!((rig.budget.used(), rig.metrics.cache_bytes.get(), rig.metrics.waiting.get()), (0, 0, 0));
    }
}
