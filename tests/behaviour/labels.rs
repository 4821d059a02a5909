//! Labels get the probabilities that scoring each of their spellings gives, from one reading of the prompt.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use nextok::internal::api::inside::runtime_of;
use nextok::{ErrorKind, Event, Labels, Model, PrefixCache, Prompt, Request, ScoreRequest, SessionOptions};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::support::folder::Folder;
use crate::support::program::{json_lines, pipe};
use crate::support::{assert_close, assert_mentions, fixture, seeded, settings, tiny_model};

/// Plain attention, a SentencePiece vocabulary with a sliding window, LongRoPE, and a running state with and without a window.
static MODELS: LazyLock<[Model; 5]> = LazyLock::new(|| {
    ["tiny-gpt2", "tiny-gemma3", "tiny-phi3", "tiny-qwen35", "tiny-lfm3"]
        .map(|name| Model::load(fixture(name).to_str().unwrap()).unwrap())
});

/// The tokens of a continuation, and its probability.
fn score(model: &Model, prompt: &str, continuation: &str) -> (Vec<u32>, f64) {
    let (mut session, mut tokens) = (model.session(), Vec::new());
    session.submit_score(ScoreRequest::new(prompt, continuation)).unwrap();
    loop {
        match session.next_event().unwrap().unwrap().1 {
            Event::TokenScore(token) => tokens.push(token.id),
            Event::Scored(score) => return (tokens, score.logprob.exp()),
            other => panic!("{other:?}"),
        }
    }
}

/// Each label's probability before it is normalised, for labels in lower case.
fn naive(model: &Model, prompt: &str, labels: &[String]) -> Vec<f64> {
    let mut spellings = BTreeMap::new();
    for (index, label) in labels.iter().enumerate() {
        let capital = label[..1].to_uppercase() + &label[1..];
        for text in [label.clone(), format!(" {label}"), format!(" {capital}"), capital] {
            let (tokens, probability) = score(model, prompt, &text);
            spellings.insert(tokens, (index, probability));
        }
    }
    let extends = |longer: &Vec<u32>, start: &Vec<u32>| longer != start && longer.starts_with(start);
    let mut sums = vec![0.0; labels.len()];
    for (tokens, &(label, probability)) in &spellings {
        let is_next = |longer: &Vec<u32>| {
            extends(longer, tokens) && !spellings.keys().any(|other| extends(longer, other) && extends(other, tokens))
        };
        sums[label] +=
            probability - spellings.iter().filter(|(other, _)| is_next(other)).map(|(_, one)| one.1).sum::<f64>();
    }
    sums
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Few letters make labels that begin with one another. The prompts end on either side of a block, of the windows
    /// and of LongRoPE's switch.
    #[test]
    fn shares_are_those_of_scoring_each_spelling(
        model in 0..5usize,
        length in prop_oneof![1..40usize, 17..21usize, 29..34usize],
        labels in prop::collection::btree_set("[ae1]{1,3}( e)?", 2..6),
    ) {
        let (model, labels, prompt) = (&MODELS[model], Vec::from_iter(labels), "qzxj".repeat(10)[..length].to_owned());
        let expected = naive(model, &prompt, &labels);
        let mass: f64 = expected.iter().sum();
        let got = model.generate(Request::new(prompt).labels(&model.labels(&labels).unwrap())).unwrap();
        let (names, shares): (Vec<_>, Vec<_>) = got.labels.iter().cloned().unzip();
        assert_eq!(names, labels);
        assert_close(&shares, &Vec::from_iter(expected.iter().map(|one| one / mass)), 1e-12);
        assert_close(&[got.label_mass.unwrap() / mass], &[1.0], 1e-12);
        let best = shares.iter().copied().fold(0.0, f64::max);
        assert_eq!(got.text(), labels[shares.iter().position(|&share| share == best).unwrap()]);
    }
}

#[test]
fn other_requests_change_nothing() {
    let model = tiny_model();
    let labels = model.labels(["good", "good enough", "bad"]).unwrap();
    let request = |index: usize| Request::new(format!("{}{index}", "The keeper. ".repeat(index % 7))).labels(&labels);
    let mut session = model.session_with(&SessionOptions::default().batch_size(9));
    let ids: Vec<_> = (0..20).map(|index| session.submit(request(index)).unwrap()).collect();
    let mut finished = 0;
    while let Some((id, event)) = session.next_event().unwrap() {
        let Event::Finished(together) = event else { continue };
        let alone = model.generate(request(ids.iter().position(|&own| own == id).unwrap())).unwrap();
        assert_eq!((&together.labels, together.label_mass), (&alone.labels, alone.label_mass));
        finished += 1;
    }
    assert_eq!(finished, 20);
}

#[test]
fn a_running_state_is_saved_only_where_spellings_part() {
    let model = &MODELS[3];
    let labels = model.labels(["qxzjvqxzjv", "xzjvwxzjvw"]).unwrap();
    let mut session = model.session();
    session.submit(Request::new("a").labels(&labels)).unwrap();
    let state = runtime_of(model).network.shape().cache.bytes_per_state();
    let mut most = 0;
    while session.active_requests() > 0 {
        session.step().unwrap();
        most = most.max(session.cache_in_use());
    }
    // A state for each token of a label would make ten.
    assert!((state..5 * state).contains(&most), "{most} bytes, and {state} a state");
}

#[test]
fn the_prompt_is_computed_once() {
    // A model of its own, since its meter counts every pass. No prefix is reused, so that none can hide a second reading.
    let model = Model::load(fixture("tiny-gpt2").to_str().unwrap()).unwrap();
    let labels = model.labels(["no", "not", "ok"]).unwrap();
    let meter = runtime_of(&model).network.meter();
    let work = |labels: Option<&Labels>| {
        let request = Request::from(Prompt::Tokens(vec![5; 100])).settings(settings(json!({"max_tokens": 1})));
        let mut session = model.session_with(&SessionOptions::default().prefix_cache(PrefixCache::Off));
        let before = meter.total().float_operations;
        session.run(&model.prepare(labels.into_iter().fold(request, Request::labels)).unwrap(), |_| true).unwrap();
        meter.total().float_operations - before
    };
    assert!(work(Some(&labels)) < work(None) * 3 / 2);
}

#[test]
fn a_spelling_that_is_another_label_counts_for_that_one() {
    let model = tiny_model();
    let got = model.generate(Request::new("The").labels(&model.labels(["a", "A"]).unwrap())).unwrap();
    let both = |letter: &str| score(model, "The", letter).1 + score(model, "The", &format!(" {letter}")).1;
    let shares = Vec::from_iter(got.labels.iter().map(|(_, share)| share * got.label_mass.unwrap()));
    assert_close(&shares, &[both("a"), both("A")], 1e-12);
}

#[test]
fn labels_too_unlikely_for_a_float_still_have_shares() {
    let folder = Folder::copy_of("tiny-gpt2");
    folder.edit_tensors(|tensors| {
        let (_, (_, scale)) = tensors.iter_mut().find(|(name, _)| name.ends_with("ln_f.weight")).unwrap();
        scale.iter_mut().for_each(|value| *value *= 1000.0);
    });
    folder.write("in.txt", "a\n");
    let result = folder.run("batch in.txt -m . --labels qzqzqzqz,xjxjxjxj").fails(0, &["under 0.1%"]).json();
    assert_eq!(result["label_mass"], 0.0);
    assert_eq!(result["labels"][result["choices"][0]["text"].as_str().unwrap()], 1.0);
}

#[test]
fn the_library_refuses_what_cannot_be_labelled() {
    let (model, other) = (tiny_model(), &MODELS[1]);
    let labels = model.labels(["yes", "no"]).unwrap();
    assert_mentions(other.generate(Request::new("a").labels(&labels)).unwrap_err(), &["another model"]);
    let with = |json| model.generate(Request::new("x".repeat(128)).labels(&labels).settings(settings(json)));
    assert_mentions(with(json!({})).unwrap_err(), &["128 tokens", "longest label", "`truncate`"]);
    assert_eq!(with(json!({"samples": 2})).unwrap_err().kind(), ErrorKind::Settings);
    let truncated = with(json!({"truncate": true, "temperature": 1.5})).unwrap();
    assert_eq!(json!(truncated.settings), json!({"truncate": true}));
    assert!(truncated.truncated_tokens > 0);
}

#[test]
fn batch_gives_what_score_gives_for_a_chat() {
    let folder = Folder::copy_of("tiny-qwen2");
    folder.write("in.csv", "prompt\ntea?\n");
    let result = folder.run_with("batch in.csv -m . --system be --labels", " yes, no").json();
    let spellings = ["yes", " yes", "Yes", " Yes", "no", " no", "No", " No"];
    let messages = json!([{"role": "system", "content": "be"}, {"role": "user", "content": "tea?"}]);
    for (flags, field, prompt) in [("--system be", "prompt", json!("tea?")), ("", "messages", messages)] {
        let pairs = spellings.map(|spelling| format!("{}\n", json!({field: prompt, "continuation": spelling})));
        folder.write("pairs.jsonl", pairs.concat());
        let scores = json_lines(&folder.run(&format!("score --pairs pairs.jsonl -m . {flags}")).ok());
        let sum = |scores: &[Value]| scores.iter().map(|score| score["logprob"].as_f64().unwrap().exp()).sum::<f64>();
        let got = [&result["labels"]["yes"], &result["labels"]["no"]].map(|share| share.as_f64().unwrap());
        assert_close(&got, &[sum(&scores[..4]) / sum(&scores), sum(&scores[4..]) / sum(&scores)], 1e-12);
        assert_close(&[result["label_mass"].as_f64().unwrap() / sum(&scores)], &[1.0], 1e-12);
    }
}

#[test]
fn beside_a_prompt_a_pairs_messages_pass_through() {
    let row = json!({"prompt": "a", "continuation": "b", "messages": [{"role": "user", "content": "c"}]});
    let result = pipe("score --pairs -", row.to_string()).json();
    assert_eq!(result["extra"], json!({"messages": row["messages"]}));
    assert_eq!(result["logprob"], tiny_model().score(ScoreRequest::new("a", "b")).unwrap().logprob);
}

#[test]
fn a_warning_comes_only_when_the_labels_get_little_probability() {
    let model = tiny_model();
    // The model's likeliest tokens that are words, against two that it does not expect.
    let top = model.generate(Request::new("a").settings(settings(json!({"max_tokens": 1, "logprobs": 200})))).unwrap();
    let texts = top.choices[0].logprobs.as_ref().unwrap()[0].top.iter().map(|token| token.text.trim().to_owned());
    let words = texts.filter(|text| !text.is_empty() && text.chars().all(|letter| letter.is_ascii_alphanumeric()));
    let likely = Vec::from_iter(std::collections::BTreeSet::from_iter(words)).join(",");
    let ran = pipe(&format!("batch - -q --labels {likely}"), "\"a\"");
    assert_eq!((ran.status, &*ran.stderr), (0, ""));
    pipe("batch - -q --labels qzq,xjx", "\"a\"").fails(0, &["warning", "1 of 1 rows", "label_mass", "reword"]);
    pipe("batch - -q --labels qzq,xjx", "\"a \"").fails(0, &["ends with a space"]);
}

#[test]
fn wrong_labels_are_refused_before_a_model_is_loaded() {
    for (flags, mention) in [
        ("--labels yes", "from 2"),
        ("--labels a,,b", "empty"),
        ("--labels a,b,a", "twice"),
        ("--labels a,b --regex a", "--regex"),
        ("--labels a,b --beams 2", "--beams"),
        (&format!("--labels a,{}", "b".repeat(257)), "256 bytes"),
    ] {
        pipe(&format!("batch - -m ./none {flags}"), "\"a\"").fails(2, &["--labels", mention]);
    }
    pipe("batch - --labels a,b --top-k 2", "\"a\"").fails(0, &["no effect: --top-k"]);
    let folder = Folder::empty();
    folder.write("in.txt", "a");
    let labels = &folder.run_with("batch in.txt --labels x,y --labels", r#"-1, "a, b""#).json()["labels"];
    assert!(labels.as_object().unwrap().keys().eq(["-1", "a, b"]));
}
