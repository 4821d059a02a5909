//! GGUF files, adapters and tokenizers on the hub, and removing them from the cache.

use nextok::internal::checkpoint::gguf::file_names::{choose, variants};
use serde_json::json;

use super::{CACHE, GENERATE};
use crate::support::folder::Folder;
use crate::support::hub::{COMMIT, Hub, Manner};
use crate::support::program::{json_lines, run};
use crate::support::{assert_mentions, fixture};

fn downloads(hub: &Hub) -> Vec<String> {
    let paths = hub
        .requests()
        .into_iter()
        .filter_map(|request| Some(request.strip_prefix("GET /acme/")?.split(' ').next()?.to_owned()));
    paths.map(|path| path.rsplit('/').next().unwrap().to_owned()).collect()
}

#[test]
fn a_type_chooses_one_file_among_the_names_that_people_give_them() {
    let names = [
        "M-1.5B-Q4_K_M.gguf",
        "M-1.5B-Q4_K.gguf",
        "M-1.5B-UD-Q4_K_XL.gguf",
        "m_q8_0.gguf",
        "M.BF16.gguf",
        "F16/M-F16-00001-of-00002.gguf",
        "F16/M-F16-00002-of-00002.gguf",
        "mmproj-F16.gguf",
        "M-Q6_K.gguf",
        "M-UD-Q6_K.gguf",
        "README.md",
    ];
    let names = names.map(String::from);
    for (variant, index) in
        [("q4_k_m", 0), ("Q4_K", 1), ("Q4_K_XL", 2), ("Q8_0", 3), ("bf16", 4), ("F16", 5), ("M-Q6_K.gguf", 8)]
    {
        assert_eq!(choose(&names, variant, "r").unwrap(), names[index]);
    }
    assert_mentions(choose(&names, "Q6_K", "r").unwrap_err(), &["several", "M-Q6_K.gguf", "M-UD-Q6_K.gguf"]);
    assert_mentions(choose(&names, "Q5_0", "r").unwrap_err(), &["Q5_0", "Q4_K_M", "BF16"]);
    let chosen: Vec<_> = variants(&names).into_iter().map(|variant| choose(&names, variant, "r").unwrap()).collect();
    assert_eq!(chosen, [0, 1, 2, 3, 4, 5, 8, 9].map(|index| &names[index]));
}

#[test]
fn only_the_named_gguf_file_is_downloaded_and_then_it_needs_no_request() {
    let (hub, home) = (Hub::serving("gguf", Manner::Honest), Folder::empty());
    let parts = ["tiny-qwen3-00001-of-00002.gguf", "tiny-qwen3-00002-of-00002.gguf"];
    let expected = run(&format!("{GENERATE} -m {}", fixture("gguf").join(parts[0]).display())).ok();
    assert_eq!(hub.run(&home, &format!("{GENERATE} -m acme/tiny:QWEN3")).ok(), expected);
    assert_eq!(downloads(&hub), parts);

    let requests = hub.requests().len();
    let result = hub.run(&home, &format!("{GENERATE} --json -m acme/tiny:qwen3@{COMMIT}")).json();
    assert_eq!([&result["model"], &result["checkpoint"]], ["acme/tiny:qwen3", COMMIT]);
    assert_eq!(hub.requests().len(), requests);

    hub.run(&home, GENERATE).fails(1, &["acme/tiny:TYPE", "qwen2"]);
    hub.run(&home, "generate a -m acme/tiny:Q4_0").fails(1, &["Q4_0", "qwen2"]);
    hub.run(&home, "generate a -m acme/tiny:qwen2 --offline").fails(1, &["models pull acme/tiny:qwen2"]);
    hub.run(&home, "generate a -m acme/other:Q4_0").fails(1, &["acme/other", "spelling"]);
}

#[test]
fn several_models_are_pulled_listed_and_removed_with_their_copies() {
    let (hub, home) = (Hub::serving("gguf", Manner::Honest), Folder::empty());
    let keeping = |arguments: &str| hub.run_with(&home, arguments, &[("NEXTOK_CACHE_LIMIT", "1GB")]).ok();
    let cached = || {
        let models = json_lines(&keeping("models list --json")).into_iter().filter(|model| model["cached"] == true);
        json!(models.map(|model| json!([model["name"], model["packed_mb"]])).collect::<Vec<_>>())
    };
    assert_eq!(
        keeping("models pull acme/tiny:qwen2 acme/tiny:qwen3").lines().filter(|path| path.ends_with(".gguf")).count(),
        2
    );
    for variant in ["qwen2", "qwen3"] {
        keeping(&format!("{GENERATE} -m acme/tiny:{variant}"));
    }
    assert_eq!(cached(), json!([["acme/tiny:qwen2", 1], ["acme/tiny:qwen3", 1]]));
    assert_mentions(keeping("models list"), &["cached models: 2", "hf/hub", "packed copies: 2"]);

    assert_mentions(keeping("models rm acme/tiny:qwen3"), &["its download (1 MB)", "1 packed copy"]);
    assert_eq!(cached(), json!([["acme/tiny:qwen2", 1]]));
    hub.run(&home, "models rm acme/tiny:qwen3").fails(1, &["not in the cache"]);
    keeping("models rm --packed acme/tiny");
    assert_eq!(cached(), json!([["acme/tiny:qwen2", 0]]));
    hub.run(&home, "models rm acme/tiny@v1").fails(2, &["revisions share"]);
    keeping("models rm acme/tiny");
    assert!(!home.path().join(CACHE).exists());
}

#[test]
fn an_adapter_is_downloaded_once() {
    let (hub, home) = (Hub::serving("adapters/patterns", Manner::Honest), Folder::empty());
    let on_the_base = |adapter: &str| format!("{GENERATE} -m {} --adapter {adapter}", fixture("tiny-gpt2").display());
    let expected = run(&on_the_base(fixture("adapters/patterns").to_str().unwrap())).ok();
    // The adapter names its base by a path from the project's root.
    let mut by_itself = hub.command(&home, GENERATE);
    by_itself.current_dir(env!("CARGO_MANIFEST_DIR"));
    assert_eq!(crate::support::program::finish(by_itself, "").ok(), expected);
    let requests = hub.requests().len();
    assert_eq!(hub.run(&home, &on_the_base("acme/tiny")).ok(), expected);
    assert_eq!((hub.requests().len(), downloads(&hub).len()), (requests, 2));
}

#[test]
fn a_tokenizer_comes_without_the_weights() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::copy_of("tiny-gpt2"));
    home.remove("tokenizer.json");
    assert_eq!(hub.run(&home, "tokenize lamp").ok(), run("tokenize lamp").ok());
    assert_eq!(hub.run(&home, &format!("{GENERATE} -m . --tokenizer acme/tiny")).ok(), run(GENERATE).ok());
    assert_eq!(hub.weight_downloads(), 0);
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
}
