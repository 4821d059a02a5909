//! `--draft self` and `--draft-model`, as a user meets them.

use clap::ValueEnum;
use nextok::Draft;

use crate::support::folder::Folder;
use crate::support::program::{pipe, run};
use crate::support::{assert_mentions, fixture};

const GENERATE: &str = "generate lamp -n 40 -s 1 --ignore-eos";

fn path(name: &str) -> String {
    fixture(name).display().to_string()
}

#[test]
fn a_result_does_not_depend_on_the_guesser_and_does_not_name_it() {
    let generate =
        |flags: &str| run(&format!("{GENERATE} -m {} --json --logprobs 1 {flags}", path("tiny-qwen3"))).json();
    let [mut plain, mut by_copy, mut by_model] =
        ["--draft off", "--draft SELF", &format!("--draft-model {}", path("tiny-qwen2"))].map(generate);
    assert!(by_copy["timings"]["accepted_tokens"].as_u64() > Some(0));
    [&mut plain, &mut by_copy, &mut by_model].into_iter().for_each(|result| result["timings"] = 0.into());
    assert_eq!([&by_copy, &by_model], [&plain; 2]);
}

#[test]
fn a_row_may_name_any_mode_in_any_letter_case() {
    let batch = |draft: &str| pipe("batch - --input-format csv -s 1 -n 20", format!("prompt,draft\nlamp,{draft}\n"));
    let (plain, refusal) = (batch("off").json(), batch("other").stdout);
    for mode in Draft::value_variants() {
        let name = mode.to_possible_value().unwrap().get_name().to_owned();
        assert_eq!(batch(&name.to_uppercase()).json()["choices"], plain["choices"]);
        assert_mentions(&refusal, &[&name]);
    }
}

#[test]
fn a_draft_model_with_another_vocabulary_is_refused() {
    run(&format!("{GENERATE} --draft-model {}", path("tiny-llama")))
        .fails(1, &["tiny-llama has another vocabulary than", "tiny-gpt2", "--draft-model"]);
    run(&format!("score x.txt --draft-model {}", path("tiny-gpt2"))).fails(2, &["--draft-model"]);
}

#[test]
fn a_guesser_that_cannot_be_used_gives_a_warning_and_the_same_text() {
    let draft_model = format!("--draft-model {}", path("tiny-gpt2"));
    for (common, flags, warning) in [
        ("--weights q8", "--draft self", "integers already"),
        ("--device candle-cpu", "--draft self", "only the CPU"),
        ("--beams 2", &draft_model, "without --beams"),
        ("--beams 2", "--draft self", "without --beams"),
        ("--draft ngram", &draft_model, "only with --draft auto"),
    ] {
        let ran = run(&format!("{GENERATE} {common} {flags}"));
        assert_mentions(&ran.stderr, &["warning", warning]);
        assert_eq!(ran.ok(), run(&format!("{GENERATE} {common}")).ok());
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_terminal_gets_the_whole_text_of_a_burst() {
    let folder = Folder::empty();
    let shown = |draft: &str| {
        let arguments = format!("{GENERATE} -q --draft {draft}");
        crate::support::program::finish(crate::support::program::command_on_a_terminal(&folder, &arguments), "").ok()
    };
    assert_eq!(shown("self"), shown("off"));
}
