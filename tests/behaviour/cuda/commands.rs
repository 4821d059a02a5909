//! The program on the emulated device.

use serde_json::Value;

use crate::support::folder::Folder;
use crate::support::program::{json_lines, run};
use crate::support::{assert_mentions, fixture, seeded_model};

fn without_device(text: &[u8]) -> Vec<Value> {
    let mut results = json_lines(str::from_utf8(text).unwrap());
    results.iter_mut().for_each(|result| assert!(result.as_object_mut().unwrap().remove("device").is_some()));
    results
}

#[test]
fn a_batch_begun_on_one_of_our_backends_resumes_on_the_other() {
    for (first, second, weights) in [("cpu", "cuda-emulated", "q4"), ("cuda-emulated", "cpu", "f16")] {
        let folder = Folder::empty();
        folder.write("in.txt", "The lamp\nA letter\nNo name on it\nThe keeper\n");
        let batch = format!("batch in.txt -n 5 --seed 3 --logprobs 2 --weights {weights}");
        folder.run(&format!("{batch} -o whole.jsonl --device {first}")).ok();
        let whole = folder.read("whole.jsonl");
        folder.write("out.jsonl", whole.split_inclusive(|&byte| byte == b'\n').take(2).collect::<Vec<_>>().concat());

        folder.run(&format!("{batch} -o out.jsonl --resume --device candle-cpu")).fails(1, &["--device"]);
        let resumed = folder.run(&format!("{batch} -o out.jsonl --resume --device {second}"));
        assert!(resumed.status == 0 && !resumed.stderr.contains("warning"), "{resumed:?}");
        let results = folder.read("out.jsonl");
        assert_eq!(without_device(&results), without_device(&whole));
        let devices = json_lines(str::from_utf8(&results).unwrap()).into_iter().map(|result| result["device"].clone());
        assert_eq!(devices.collect::<Vec<_>>(), [first, first, second, second]);

        // A real GPU's results are as good.
        folder.write("out.jsonl", String::from_utf8(results).unwrap().replace("cuda-emulated", "cuda-native"));
        folder.run(&format!("{batch} -o out.jsonl --resume --device {second}")).ok();
    }
}

#[test]
fn a_model_that_our_kernels_lack_runs_on_candles_and_says_so() {
    let (gguf, large_heads) = (fixture("gguf/quantized-llama.gguf"), seeded_model::gpt2(520, 8, 1, 1));
    for (model, lack) in [(&*gguf, "quantized types of GGUF"), (large_heads.path(), "heads of more than 512")] {
        let ran = run(&format!("generate a -n 2 --json --quiet --device cuda-emulated -m {}", model.display()));
        assert_mentions(&ran.stderr, &[lack, "candle"]);
        assert_eq!(ran.json()["device"], "candle-cpu");
    }
    // The warning's advice works.
    let converted = |device| {
        run(&format!("generate a -n 2 --json --seed 1 --weights q8 --device {device} -m {}", gguf.display())).json()
    };
    let (got, expected) = (converted("cuda-emulated"), converted("cpu"));
    assert_eq!((&got["device"], &got["choices"]), (&"cuda-emulated".into(), &expected["choices"]));
}

#[test]
fn the_emulation_runs_only_when_it_is_asked_for() {
    assert_ne!(run("generate a -n 1 --json").json()["device"], "cuda-emulated");
    let outcome = run("bench -p 4 -n 2 -r 1 --profile --json --device cuda-emulated").json();
    assert_eq!(outcome["device"], "cuda-emulated");
    assert!(outcome["profile"].is_object() && outcome["parallel_calls"].is_null(), "{outcome}");
}
