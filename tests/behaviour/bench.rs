//! What `bench` and the timings count, on a clock that the fake model winds.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nextok::internal::api::inside::{model_of, runtime_of, session_on};
use nextok::internal::backend::Cost;
use nextok::internal::bench::{Case, Curve, Limits, Point, Repeats, Summary};
use nextok::internal::engine::EngineOptions;
use nextok::{LoadOptions, Settings, Weights};
use serde_json::json;

use crate::support::fake::{Fake, numbered, run_together};
use crate::support::folder::Folder;
use crate::support::program::{command, json_lines, run};
use crate::support::{assert_close, assert_mentions, best_isa, fixture, load, settings, tiny_model};

const THREE_RUNS: Repeats = Repeats { count: 3, is_profiled: false, give_up: || false };

/// Reading a 64-token prompt takes 100 ms, and each later token 10 ms.
fn clocked() -> (Fake, EngineOptions) {
    let now = Arc::new(AtomicU64::new(0));
    let wound = Arc::clone(&now);
    let model = Fake::new(numbered(5), move |history| {
        wound.fetch_add(if history.len() == 64 { 100 } else { 10 }, Relaxed);
        vec![-9.0, 0.0, 1.0, 2.0, 3.0]
    });
    let clock = Arc::new(move || Duration::from_millis(now.load(Relaxed)));
    (model, EngineOptions { clock, ..EngineOptions::default() })
}

#[test]
fn the_first_token_belongs_to_prefill() {
    let (model, options) = clocked();
    let plan = model.plan(&[1; 64], json!({"max_tokens": 11, "temperature": 0})).unwrap();
    let timings = run_together(&mut model.engine(1, options), &[plan])[0].1;
    assert_eq!([timings.prefill_ms, timings.prefill_tokens_per_s, timings.decode_tokens_per_s], [100.0, 640.0, 100.0]);
}

#[test]
fn cached_and_computed_tokens_are_counted_apart() {
    let (model, options) = clocked();
    let (mut engine, plan) = (model.engine(1, options), model.plan(&[1; 64], json!({"max_tokens": 1})).unwrap());
    let [cold, warm] = [(); 2].map(|()| run_together(&mut engine, std::slice::from_ref(&plan))[0].1);
    assert_eq!([cold.cached_tokens, cold.prefill_tokens, warm.cached_tokens, warm.prefill_tokens], [0, 64, 32, 32]);
    assert_eq!(warm.prefill_tokens_per_s, 320.0);
}

#[test]
fn bench_sums_over_a_batch_and_counts_steps_for_beams() {
    for (batch, beams, first_token, decode) in [(1, 1, 100.0, 100.0), (3, 1, 300.0, 100.0), (1, 2, 100.0, 50.0)] {
        let (model, options) = clocked();
        let case = Case { depth: 0, prompt_tokens: 64, decode_steps: 10, batch, beams, kv_cache: true };
        let plans = case.plans(&model.language, &Settings::default()).unwrap();
        let got = case.measure(|options| model.session(case.batch, options), options, &plans, THREE_RUNS).unwrap();
        let figures = [got.ttft_ms.p50, got.prefill_tokens_per_s, got.decode_tokens_per_s, got.inter_token_ms.p99];
        assert_close(&figures, &[first_token, 640.0, decode, 10.0 * (batch * beams) as f64], 1e-6);
    }
}

#[test]
fn the_depth_is_in_the_cache_and_is_not_timed() {
    let (model, options) = clocked();
    let case = Case { depth: 43, prompt_tokens: 21, decode_steps: 10, batch: 2, beams: 1, kv_cache: true };
    let plans = case.plans(&model.language, &Settings::default()).unwrap();
    let got = case.measure(|options| model.session(case.batch, options), options, &plans, THREE_RUNS).unwrap();
    assert_close(&[got.ttft_ms.p50, got.prefill_tokens_per_s, got.decode_tokens_per_s], &[200.0, 210.0, 100.0], 1e-6);

    let runtime = load(&fixture("tiny-gpt2"), LoadOptions::default(), best_isa());
    // This clock counts the model's float operations, one a millisecond.
    let network = Arc::clone(&runtime.network);
    let clock = Arc::new(move || Duration::from_millis(network.meter().total().float_operations));
    let case = Case { depth: 37, prompt_tokens: 1, decode_steps: 0, batch: 1, beams: 1, kv_cache: true };
    let plans = case.plans(&runtime.language, &settings(json!({"top_p": 0.9}))).unwrap();
    let options = EngineOptions { clock, ..EngineOptions::default() };
    let got = case
        .measure(
            |options| session_on(tiny_model(), &runtime.language, runtime.engine_with(options), 1),
            options,
            &plans,
            THREE_RUNS,
        )
        .unwrap();
    let one_token = f64::from(2 * (2 * 12 * 48 * 48) + 2 * 48 * 331 + 2 * 38 * 4 * 48);
    assert_close(&[got.ttft_ms.p50, 1e3 / got.prefill_tokens_per_s], &[one_token; 2], 1e-3);
}

#[test]
fn a_profile_gives_each_part_its_own_work() {
    let model = model_of(load(&fixture("tiny-gpt2"), LoadOptions::default(), best_isa()));
    let case = Case { depth: 0, prompt_tokens: 3, decode_steps: 1, batch: 1, beams: 1, kv_cache: true };
    let limits = Limits { gb_per_s: 1.0, gflop_per_s: 1.0, gop_per_s: 1.0 };
    let repeats = Repeats { is_profiled: true, ..THREE_RUNS };
    let outcome = case.run(&model, &settings(json!({"top_p": 0.9})), repeats, limits).unwrap();
    let parts = outcome.measurement.profiled.unwrap().profile.decode.figures(&limits);
    let operations =
        parts.iter().map(|part| part.achieved.map_or(0.0, |rate| rate.gflop_per_s * part.ms_per_pass * 1e6));
    let square = 2.0 * 2.0 * 48.0 * 48.0;
    let expected = [0.0, 3.0 * square, 2.0 * 4.0 * 4.0 * 48.0, square, 8.0 * square, 2.0 * 48.0 * 331.0, 0.0, 0.0];
    assert_close(&operations.collect::<Vec<_>>(), &expected, 1e-3);
    assert!(!runtime_of(&model).network.meter().is_profiling());
}

#[test]
fn a_profile_has_the_promised_fields_and_adds_up_to_the_rates() {
    let plain = json_lines(&run("bench -p 4 -n 2 -r 1 --json").ok()).remove(0);
    assert!(
        ["profile", "parallel_calls", "decode_balance", "kv", "arithmetic"]
            .iter()
            .all(|name| plain.get(name).is_none())
    );

    let case = json_lines(&run("bench -p 9 -d 5 -n 3 -b 2 -t 1 -r 3 --weights q8 --profile --json").ok()).remove(0);
    assert_eq!(
        [&case["depth"], &case["kv"], &case["arithmetic"], &case["decode_balance"]],
        [&json!(5), &json!("f16"), &json!(2), &json!(1.0)]
    );
    for (phase, tokens) in [("prefill", 18.0), ("decode", 2.0)] {
        let parts = case["profile"][phase].as_object().unwrap();
        assert_eq!(
            Vec::from_iter(parts.keys()),
            ["embedding", "qkv", "attention", "attention_output", "mlp", "head", "sampling", "other"]
        );
        let total: f64 = parts.values().map(|ms| ms.as_f64().unwrap()).sum();
        assert_close(&[total * case[format!("{phase}_tokens_per_s")].as_f64().unwrap() / 1e3], &[tokens], 1e-6);
    }
    let on_candle = json_lines(&run("bench -p 4 -n 2 -r 1 --device candle-cpu --profile --json").ok()).remove(0);
    assert!(on_candle["profile"]["decode"]["mlp"].as_f64().unwrap() > 0.0 && on_candle["decode_balance"].is_null());
}

#[test]
fn sweeps_and_profiles_reach_the_table_and_the_plot() {
    let folder = Folder::empty();
    let table = folder.run("bench -p 4 -n 2 -d 0,33 -b 1,2 -r 1 --profile --plot out.svg").ok();
    assert_mentions(
        table,
        &[
            "The knee",
            "depth 33",
            "One decoding step (batch 2, depth 33)",
            "attention_output",
            "parallel calls",
            "% of ",
        ],
    );
    let plot = String::from_utf8(folder.read("out.svg")).unwrap();
    assert_mentions(
        plot,
        &["Latency against context", "Latency against throughput", "knee at batch", "attention_output"],
    );
    assert_mentions(run("bench -p 4 -n 2 -r 1 --profile --format csv").ok(), &["profile.decode.mlp"]);
    run("bench -p 4 -n 2 -d 123").fails(2, &["128", "--depth"]);
    run("bench -p 4 -n 2 -d 1 --no-kv-cache").fails(2, &["--depth", "--no-kv-cache"]);
}

/// A step that takes 8 ms and 1 ms more for each sequence has its knee where the two are equal.
#[test]
fn the_knee_is_where_a_larger_batch_stops_paying() {
    let knee = |batches: &[usize]| {
        let point = |&swept: &usize| Point {
            swept,
            x: swept as f64 * 1e3 / (8 + swept) as f64,
            latency_ms: (8 + swept) as f64,
        };
        Curve { label: String::new(), points: batches.iter().map(point).collect() }.knee_in_words()
    };
    assert_eq!(
        [knee(&[1, 4, 8, 16, 64]), knee(&[1, 2, 4]), knee(&[16, 32])],
        ["batch 8", "batch 4 or above", "batch 16 or below"]
    );
}

#[test]
fn a_wide_spread_is_warned_of() {
    let model = model_of(load(&fixture("tiny-gpt2"), LoadOptions::default(), best_isa()));
    let case = Case { depth: 0, prompt_tokens: 3, decode_steps: 1, batch: 1, beams: 1, kv_cache: true };
    let limits = Limits { gb_per_s: 1.0, gflop_per_s: 1.0, gop_per_s: 1.0 };
    let mut outcome = case.run(&model, &Settings::default(), THREE_RUNS, limits).unwrap();
    let mut warning = |prefill, decode| {
        outcome.measurement.prefill_spread = prefill;
        outcome.measurement.decode_spread = decode;
        Summary::new(std::slice::from_ref(&outcome)).spread_warning()
    };
    assert_eq!(warning(0.02, 0.09), None);
    assert_mentions(warning(0.12, 0.3).unwrap(), &["decode rate varies by ±30%", "1 more"]);
}

#[test]
fn several_models_run_and_a_folder_with_a_comma_is_one() {
    let folder = Folder::empty();
    for (name, file) in ["a", "b", "c,d", "runs/a"]
        .into_iter()
        .flat_map(|name| ["config.json", "tokenizer.json", "model.safetensors"].map(|file| (name, file)))
    {
        folder.write(&format!("{name}/{file}"), std::fs::read(fixture("tiny-gpt2").join(file)).unwrap());
    }
    let cases = json_lines(&folder.run("bench -m ./a,./b -m ./c,d -p 4 -n 1 -r 1 --json").ok());
    assert_eq!(Vec::from_iter(cases.iter().map(|case| case["model"].as_str().unwrap())), ["a", "b", "c,d"]);
    let cases = json_lines(&folder.run("bench -m ./a,./b,./runs/a -p 4 -n 1 -r 1 --json").ok());
    assert_eq!(Vec::from_iter(cases.iter().map(|case| case["model"].as_str().unwrap())), ["./a", "b", "./runs/a"]);
    assert_eq!(folder.run("bench -m ./a,./missing -p 4 -n 1 --json").fails(1, &["missing"]).stdout, "");
    folder.run("bench -m ./a, -p 4").fails(2, &["--model", "empty"]);
}

#[test]
fn every_combination_runs_and_has_the_promised_fields() {
    let cases = json_lines(&run("bench -p 4,9 -n 0,2 -b 1,2 -t 1,2 -r 1 --format json").ok());
    let key = |case: &serde_json::Value| {
        ["prompt_tokens", "decode_steps", "batch", "threads"].map(|name| case[name].as_u64())
    };
    assert_eq!(cases.iter().map(key).collect::<std::collections::BTreeSet<_>>().len(), 16);
    for case in &cases {
        let numbers = ["/prefill_tokens_per_s", "/ttft_ms/p95", "/load_ms", "/peak_memory_mb", "/machine/cores"];
        assert!(numbers.iter().all(|name| case.pointer(name).unwrap().as_f64().unwrap() > 0.0), "{case}");
        for name in ["/decode_tokens_per_s", "/inter_token_ms/p99", "/sampling_ms"] {
            assert_eq!(case.pointer(name).unwrap().as_f64().unwrap() > 0.0, case["decode_steps"] != 0, "{name}");
        }
        assert_eq!([&case["weights"], &case["settings"]["temperature"]], [&json!("f32"), &json!(0.0)]);
    }
}

#[test]
fn the_table_names_the_model_and_a_case_beyond_the_context_is_refused() {
    assert_mentions(run("bench -p 4 -n 2 -r 1").ok(), &["tiny-gpt2", "Prefill", "Decode", "GB/s"]);
    run("bench -p 4,100 -n 29").fails(2, &["128", "--prompt-tokens"]);
}

#[test]
fn cost_counts_what_each_phase_reads_and_computes() {
    let cost = |weights, kv_cache| {
        let model = model_of(load(&fixture("tiny-gpt2"), LoadOptions::default().weights(weights), best_isa()));
        let case = Case { depth: 0, prompt_tokens: 3, decode_steps: 1, batch: 1, beams: 1, kv_cache };
        let limits = Limits { gb_per_s: 1.0, gflop_per_s: 1.0, gop_per_s: 1.0 };
        case.run(&model, &settings(json!({"top_p": 0.9})), THREE_RUNS, limits)
            .unwrap()
            .measurement
            .costs
            .map(|(cost, _)| cost)
    };
    // Two layers of width 48, and 331 tokens. Before a prompt's last token, the last layer gives only keys and values.
    let (layer, qkv, head, pair) = (2 * 12 * 48 * 48, 2 * 3 * 48 * 48, 2 * 48 * 331, 4 * 48);
    let [prefill, decode] = cost(Weights::F32, true);
    assert_eq!(prefill.float_operations, 4 * layer + 2 * qkv + head + (1 + 2 + 3 + 3) * pair);
    assert_eq!((decode.float_operations, decode.integer_operations), (2 * layer + head + 2 * 4 * pair, 0));
    // Matrices are padded to 32 inputs and 64 outputs.
    assert_eq!(decode.bytes, 4 * (2 * (64 * (192 + 64 + 192) + 192 * 64) + 64 * 384 + 2 * 4 * 2 * 48));
    assert_eq!(cost(Weights::Q8, true)[1].integer_operations, 2 * layer + head);
    assert_eq!(cost(Weights::F32, false)[1].float_operations, 5 * layer + 3 * qkv + head + (10 + 4) * pair);
}

#[test]
fn the_heads_shortcut_is_built_before_the_first_timed_run() {
    let model = model_of(load(&fixture("tiny-gpt2"), LoadOptions::default(), best_isa()));
    let case = Case { depth: 0, prompt_tokens: 3, decode_steps: 1, batch: 1, beams: 1, kv_cache: true };
    let limits = Limits { gb_per_s: 1.0, gflop_per_s: 1.0, gop_per_s: 1.0 };
    let outcome = case.run(&model, &Settings::default(), THREE_RUNS, limits).unwrap();
    assert_eq!(outcome.measurement.costs[0].0.integer_operations, 2 * 48 * 331);
}

#[test]
fn a_sweep_is_refused_before_it_starts_if_one_case_would_not_fit() {
    let ran = run("bench -p 64 -n 2 -b 1,99 -r 1 --cache-size 1MiB --format json");
    assert_eq!(ran.fails(1, &["--cache-size"]).stdout, "");
    // Forty beams fit only because they share the prompt.
    run("bench -p 96 -n 2 --beams 40 -r 1 --cache-size 2MiB").ok();
}

#[test]
#[cfg(unix)]
fn ctrl_c_keeps_the_finished_cases() {
    let folder = Folder::empty();
    let mut sweep =
        command(&folder, "bench -p 4 -n 1,120 -b 1,4096 -r 9 --cache-size 9GB --format json --plot out.svg");
    let mut child = sweep.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.nth(1).unwrap().unwrap();
    Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_mentions(String::from_utf8(folder.read("out.svg")).unwrap(), &["steps 120"]);
}

#[test]
fn the_slower_limit_binds() {
    let limits = Limits { gb_per_s: 10.0, gflop_per_s: 100.0, gop_per_s: 400.0 };
    let achieved = |[bytes, float_operations, integer_operations]: [u64; 3]| {
        let got = limits.compare(Cost { bytes, float_operations, integer_operations }, 1e-9);
        (got.bound_by.unwrap(), [got.gb_per_s, got.gflop_per_s, got.share_of_limit * 100.0].map(f64::round))
    };
    assert_eq!(achieved([8, 20, 40]), ("memory", [8.0, 60.0, 80.0]));
    assert_eq!(achieved([1, 20, 200]), ("arithmetic", [1.0, 220.0, 70.0]));
}

#[test]
fn a_stored_baseline_is_compared_however_it_was_saved() {
    let (folder, stored) = (Folder::empty(), std::fs::read_to_string(fixture("stored-bench.jsonl")).unwrap());
    let utf16 = format!("\u{feff}{}", stored.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let earlier = json_lines(&stored).remove(0)["decode_tokens_per_s"].as_f64().unwrap();
    for saved in [utf16, format!("{:#}", json!(json_lines(&stored))).into_bytes()] {
        folder.write("old.json", saved);
        let ran = folder.run("bench -p 4,5 -n 2 -t 1 -r 1 --baseline old.json --format json");
        assert_mentions(&ran.stderr, &["1 of 2 cases are not in the baseline"]);
        let cases = json_lines(&ran.ok());
        let now = cases[0]["decode_tokens_per_s"].as_f64().unwrap();
        assert_eq!(
            [&cases[0]["baseline"]["decode_change"], &cases[1]["baseline"]],
            [&json!(now / earlier - 1.0), &json!(null)]
        );
    }
    folder.write("table.txt", "Prefill\n");
    folder.run("bench --baseline table.txt").fails(1, &["table.txt", "--format json"]);
    folder.write("other.json", "{}");
    folder.run("bench --baseline other.json").fails(1, &["missing field \"model\""]);
    folder.run("bench --plot out.png").fails(2, &[".svg"]);
    folder.run("bench --plot nowhere/out.svg").fails(2, &["folder"]);
}

#[test]
fn a_baseline_of_an_earlier_arithmetic_is_compared_and_one_with_another_cache_is_not() {
    let folder = Folder::copy_of("stored-arithmetic");
    let compare = |rest: &str| folder.run(&format!("bench -p 4 -n 2 -t 1 -r 1 --weights q8 --json {rest}"));
    let now = compare("--baseline bench.jsonl").json();
    assert!(now["baseline"]["decode_change"].is_number());
    folder.write("now.jsonl", now.to_string());
    assert!(compare("--baseline now.jsonl").json()["baseline"].is_object());
    compare("--baseline now.jsonl --kv f32").fails(0, &["1 of 1 cases are not in the baseline"]);
    compare("--baseline now.jsonl --depth 1").fails(0, &["1 of 1 cases are not in the baseline"]);
}

#[test]
#[cfg(unix)]
fn a_models_name_stays_text_in_every_format() {
    let (folder, name) = (Folder::empty(), "=a|<b>&*c");
    for file in ["config.json", "tokenizer.json", "model.safetensors"] {
        folder.write(&format!("{name}/{file}"), std::fs::read(fixture("tiny-gpt2").join(file)).unwrap());
    }
    let bench = |rest: &str| folder.run(&format!("bench -m ./{name} -p 4 -n 2 -r 1 --weights f16,q4 {rest}")).ok();
    let csv = bench("--format csv --plot out.svg");
    let rows: Vec<BTreeMap<String, String>> =
        csv::Reader::from_reader(csv.as_bytes()).deserialize().flatten().collect();
    assert_eq!([&rows[0]["model"], &rows[1]["weights"]], [&format!("'{name}"), "q4"]);
    let header = csv.lines().next().unwrap();
    assert!(
        header.starts_with("model,weights,device,threads,prompt_tokens,") && header.ends_with(",depth,kv,arithmetic")
    );
    assert_eq!([&rows[0]["kv"], &rows[1]["kv"]], ["f32", "f16"]);
    assert!(rows[1]["ttft_ms.p99"].parse::<f64>().unwrap() > 0.0);
    assert_mentions(
        String::from_utf8(folder.read("out.svg")).unwrap(),
        &["=a|&lt;b&gt;&amp;*c", "weights q4", "Decode"],
    );
    assert_mentions(
        bench("--format markdown"),
        &[r"=a\|\<b\>\&\*c", "| weights | kv | tokens/s |", "|--:|", "| q4 | f16 |"],
    );
}
