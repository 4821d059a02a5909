//! `Session`, through the public API alone.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nextok::internal::engine::EngineOptions;
use nextok::{
    Cause, Completion, Context, ErrorKind, Event, Filter, LoadOptions, Model, PrefixCache, Prompt, Request, RequestId,
    Result, ScoreRequest, Session, SessionOptions,
};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::fake::Fake;
use crate::support::program::{json_lines, pipe};
use crate::support::{assert_close, assert_mentions, fixture, seeded, settings, tiny_model};

fn request(prompt: &str, options: Value) -> Request {
    Request::new(prompt).settings(settings(options))
}

/// Each request's events, to the end of the session's work.
fn drain(session: &mut Session) -> BTreeMap<RequestId, Vec<Event>> {
    let mut events = BTreeMap::<_, Vec<_>>::new();
    while let Some((id, event)) = session.next_event().unwrap() {
        events.entry(id).or_default().push(event);
    }
    events
}

#[track_caller]
fn completion(events: &[Event]) -> &Completion {
    let [pieces @ .., Event::Finished(completion)] = events else { panic!("{events:?}") };
    let text = pieces.iter().map(|event| if let Event::Piece(piece) = event { &*piece.text } else { panic!() });
    assert_eq!(String::from_iter(text), completion.text());
    completion
}

#[test]
fn many_prompts_give_the_results_of_batch_and_share_their_steps() {
    let prompts = Vec::from_iter((0..70).map(|number| format!("{} {number}", "The lamp. ".repeat(number % 3 * 4))));
    let rows = prompts.iter().zip(0..).map(|(prompt, seed)| format!("{}\n", json!({"prompt": prompt, "seed": seed})));
    let expected = json_lines(&pipe("batch - -n 5 -b 3", String::from_iter(rows)).ok());

    let mut session = tiny_model().session();
    for (prompt, seed) in prompts.iter().zip(0..) {
        session.submit(request(prompt, json!({"seed": seed, "max_tokens": 5, "draft": "off"}))).unwrap();
    }
    let mut events = BTreeMap::<_, Vec<_>>::new();
    let mut most_in_a_step = 0;
    while session.active_requests() > 0 {
        let step = session.step().unwrap();
        most_in_a_step = step.iter().filter(|(_, event)| !event.is_last()).count().max(most_in_a_step);
        step.into_iter().for_each(|(id, event)| events.entry(id).or_default().push(event));
    }
    assert_eq!((most_in_a_step, events.len(), session.cache_in_use()), (32, 70, 0));
    for (events, expected) in events.values().zip(expected) {
        assert_eq!(json!(completion(events).choices), expected["choices"]);
    }
}

#[test]
fn the_prefix_cache_keeps_what_its_kind_says() {
    let prompts = ["1", "1", "2", "1"].map(|digit| digit.repeat(70));
    let cached = |kind| {
        let mut session = tiny_model().session_with(&SessionOptions::default().prefix_cache(kind));
        prompts.each_ref().map(|prompt| {
            let request = tiny_model().prepare(request(prompt, json!({"max_tokens": 1}))).unwrap();
            session.run(&request, |_| true).unwrap().timings.cached_tokens
        })
    };
    assert_eq!(cached(PrefixCache::Off), [0, 0, 0, 0]);
    assert_eq!(cached(PrefixCache::Lean), [0, 64, 0, 0]);
    assert_eq!(cached(PrefixCache::Retained), [0, 64, 0, 64]);
    assert_eq!(cached(PrefixCache::Conversation), [0, 69, 0, 64]);
}

#[test]
fn scoring_gives_the_log_probabilities_that_generating_reported() {
    let model = tiny_model();
    let options = json!({"temperature": 0, "max_tokens": 6, "logprobs": 2, "ignore_eos": true});
    let choice = model.generate(request("The lamp", options)).unwrap().choices.remove(0);
    let pair = ScoreRequest::tokens(model.tokenize("The lamp").unwrap(), &choice.token_ids[..]);

    let mut session = model.session();
    session.submit("another request in the batch").unwrap();
    let id = session.submit_score(pair.clone().alternatives(2).logits()).unwrap();
    let events = drain(&mut session).remove(&id).unwrap();
    let [tokens @ .., Event::Scored(score)] = &events[..] else { panic!() };
    assert_eq!(tokens.len(), 6);
    for (event, expected) in tokens.iter().zip(choice.logprobs.unwrap()) {
        let Event::TokenScore(token) = event else { panic!() };
        assert_eq!((token.id, token.logprob as f32, token.logits.len()), (expected.id, expected.logprob, 331));
        assert_eq!(token.top, Vec::from_iter(expected.top.iter().map(|top| (top.id, top.logprob))));
    }
    assert!(score.greedy);
    assert_close(&[score.logprob], &[model.score(pair).unwrap().logprobs.iter().sum::<f64>()], 0.0);
    assert!(!model.score(ScoreRequest::new("The lamp", " qqq")).unwrap().greedy);
}

#[test]
fn a_refused_request_leaves_the_session_as_it_was() {
    let options = LoadOptions::default().cache_size(30_000);
    let model = Model::load_with(fixture("tiny-gpt2").to_str().unwrap(), &options).unwrap();
    let mut session = model.session_with(&SessionOptions::default().batch_size(0));
    let id = session.submit(request("a", json!({"max_tokens": 3}))).unwrap();

    let too_long = session.submit("1".repeat(999)).unwrap_err();
    assert_eq!(
        (too_long.known_cause(), Vec::from_iter(too_long.options())),
        (Some(Cause::PromptPastContext), vec!["truncate"])
    );
    assert_eq!(session.submit("a").unwrap_err().kind(), ErrorKind::Memory);
    assert_eq!(session.submit_score(ScoreRequest::tokens([1; 99], [2])).unwrap_err().kind(), ErrorKind::Memory);
    assert_mentions(session.submit(request("a", json!({"regex": "("}))).unwrap_err(), &["regex"]);
    assert_mentions(session.submit(Prompt::Tokens(vec![331])).unwrap_err(), &["token 331"]);
    assert_mentions(session.submit_score(ScoreRequest::tokens([1], [331])).unwrap_err(), &["token 331"]);
    assert_mentions(session.submit_score(ScoreRequest::new("a", "")).unwrap_err(), &["empty"]);
    assert_mentions(session.submit_prepared(&tiny_model().prepare("a").unwrap()).unwrap_err(), &["another model"]);
    assert_eq!(Vec::from_iter(drain(&mut session).into_keys()), [id]);
}

#[derive(Clone)]
struct Faulty {
    panics: bool,
}

impl Filter for Faulty {
    fn name(&self) -> &str {
        "faulty"
    }

    fn apply(&mut self, _: &mut [f32], _: &Context) -> Result<()> {
        assert!(!self.panics, "the test's filter panics");
        Err(nextok::Error::decoding("no `top_k` here"))
    }
}

#[test]
fn a_filters_error_ends_its_request_and_its_panic_ends_the_batch() {
    let plain = || request("a", json!({"seed": 1, "max_tokens": 4}));
    let expected = tiny_model().generate(plain()).unwrap().choices;
    for panics in [false, true] {
        let mut session = tiny_model().session_with(&SessionOptions::default().batch_size(2));
        let [faulty, beside, waiting] =
            [plain().filter(Faulty { panics }), plain(), plain()].map(|one| session.submit(one).unwrap());
        if panics {
            assert!(catch_unwind(AssertUnwindSafe(|| session.step())).is_err());
        }
        let events = drain(&mut session);
        let [Event::Failed(why)] = &events[&faulty][..] else { panic!() };
        // A filter's words are its own, whatever they look like.
        assert_eq!((why.options().count(), why.spelled(|_| String::new())), (0, why.to_string()));
        assert_eq!(matches!(events[&beside][..], [Event::Failed(_)]), panics);
        assert_eq!(completion(&events[&waiting]).choices, expected);
    }
}

#[test]
fn after_a_failed_pass_each_request_in_it_fails_and_the_others_run() {
    let model = Fake::constant(&[0.0, 1.0]).with_memory_for(2);
    let mut session = model.session(2, EngineOptions::default());
    let ids = [99, 1, 1].map(|length| {
        session.submit_prepared(&model.prepare(&vec![1; length], json!({"max_tokens": 3})).unwrap()).unwrap()
    });
    assert_eq!(session.next_event().unwrap_err().kind(), ErrorKind::Memory);
    let events = drain(&mut session);
    assert_eq!(ids.map(|id| matches!(events[&id][..], [Event::Failed(_)])), [true, true, false]);
}

#[test]
fn run_stops_when_told_and_leaves_the_events_of_others_unread() {
    let model = tiny_model();
    let mut session = model.session();
    let options = json!({"seed": 1, "max_tokens": 4, "ignore_eos": true, "draft": "off"});
    let other = session.submit(request("b", options.clone())).unwrap();
    let mut steps = Vec::new();
    let stopped = session.run(&model.prepare(request("a", options.clone())).unwrap(), |events| {
        steps.push(events.len());
        steps.len() < 2
    });
    let stopped = stopped.unwrap();
    assert_eq!((steps, stopped.choices.len(), stopped.timings.decode_steps), (vec![1, 1], 0, 1));
    let events = drain(&mut session);
    assert_eq!(Vec::from_iter(events.keys()), [&other]);
    assert_eq!(completion(&events[&other]).choices, model.generate(request("b", options)).unwrap().choices);
}

#[derive(Debug, Clone, Copy)]
enum Action {
    Submit { length: usize, max_tokens: usize },
    Read,
    Pause,
    Resume,
    Cancel,
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn whatever_is_paused_resumed_or_cancelled_the_rest_get_their_solo_results(
        actions in prop::collection::vec(
            (prop_oneof![
                2 => (1..70usize, 1..20usize).prop_map(|(length, max_tokens)| Action::Submit { length, max_tokens }),
                8 => Just(Action::Read),
                2 => Just(Action::Pause),
                2 => Just(Action::Resume),
                1 => Just(Action::Cancel),
            ], any::<prop::sample::Index>()),
            1..80,
        ),
        batch_size in 1..4usize,
    ) {
        let model = Fake::chaotic(24);
        let mut session = model.session(batch_size, EngineOptions { step_tokens: 40, ..EngineOptions::default() });
        let mut expected = BTreeMap::new();
        let mut events = BTreeMap::<_, Vec<_>>::new();
        let mut paused = Vec::new();
        for (action, which) in actions {
            let id = expected.keys().nth(which.index(expected.len().max(1))).copied();
            match (action, id) {
                (Action::Submit { length, max_tokens }, _) => {
                    let (prompt, options) = (vec![1; length], json!({"max_tokens": max_tokens}));
                    let id = session.submit_prepared(&model.prepare(&prompt, options.clone()).unwrap()).unwrap();
                    expected.insert(id, model.run(&prompt, options).unwrap().choices);
                }
                (Action::Read, _) => {
                    session.next_event().unwrap().into_iter().for_each(|(id, event)| events.entry(id).or_default().push(event));
                }
                (Action::Pause, Some(id)) => {
                    session.pause(id);
                    paused.push(id);
                }
                (Action::Resume, Some(id)) => session.resume(id),
                (Action::Cancel, Some(id)) => {
                    session.cancel(id);
                    prop_assert_eq!(session.cancel(id), None);
                    expected.remove(&id);
                    events.remove(&id);
                }
                _ => {}
            }
        }
        paused.into_iter().for_each(|id| session.resume(id));
        drain(&mut session).into_iter().for_each(|(id, rest)| events.entry(id).or_default().extend(rest));
        prop_assert_eq!(BTreeMap::from_iter(events.iter().map(|(&id, events)| (id, completion(events).choices.clone()))), expected);
        prop_assert_eq!((session.active_requests(), session.cache_in_use()), (0, 0));
    }
}

#[test]
fn a_paused_request_gives_up_its_place_and_its_cache() {
    let mut session = tiny_model().session_with(&SessionOptions::default().batch_size(1));
    let [first, second] =
        ["a", "b"].map(|prompt| session.submit(request(prompt, json!({"max_tokens": 9, "ignore_eos": true}))).unwrap());
    session.step().unwrap();
    assert!(session.cache_in_use() > 0);
    session.pause(first);
    assert_eq!((session.cache_in_use(), Vec::from_iter(drain(&mut session).into_keys())), (0, vec![second]));
    assert_eq!(session.cancel(first).unwrap().prefill_tokens, 1);
}

#[test]
fn a_session_can_move_to_another_thread_and_requests_can_be_shared() {
    let request = tiny_model().prepare("The lamp").unwrap();
    let [one, other] = std::thread::scope(|scope| {
        let request = &request;
        let run = |mut session: Session| scope.spawn(move || session.run(request, |_| true).unwrap().choices);
        [tiny_model().session(), tiny_model().session()].map(run).map(|thread| thread.join().unwrap())
    });
    assert_eq!(one, other);
}

#[test]
fn a_free_place_goes_to_the_group_with_the_fewest_running() {
    let model = Fake::constant(&[0.0, 1.0]);
    let mut session = model.session(2, EngineOptions::default());
    let mut submit = |group, tokens| {
        session
            .submit_prepared(&model.prepare(&[1], json!({"max_tokens": tokens, "draft": "off"})).unwrap().group(group))
            .unwrap()
    };
    let crowd = [50, 1, 1, 1].map(|tokens| submit(7, tokens));
    let late = submit(8, 1);
    let events = std::iter::from_fn(|| session.next_event().unwrap());
    let ended = Vec::from_iter(events.filter(|(_, event)| event.is_last()).map(|(id, _)| id));
    assert_eq!(ended, [crowd[1], late, crowd[2], crowd[3], crowd[0]]);
}

#[test]
fn neither_a_panic_in_runs_callback_nor_another_sessions_id_harms_a_session() {
    let [mut session, mut other] = [(); 2].map(|()| tiny_model().session());
    let id = session.submit(request("a", json!({"max_tokens": 3}))).unwrap();
    assert_eq!(session.cancel(other.submit("b").unwrap()), None);
    let request = tiny_model().prepare("c").unwrap();
    assert!(
        catch_unwind(AssertUnwindSafe(|| session.run(&request, |_| panic!("the test's callback panics")))).is_err()
    );
    assert_eq!(Vec::from_iter(drain(&mut session).into_keys()), [id]);
}
