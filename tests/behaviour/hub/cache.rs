//! What the cache knows, where it lies, and what is asked when it knows too little.

use super::{CACHE, GENERATE};
use crate::support::folder::Folder;
use crate::support::hub::{COMMIT, Hub, Manner, Reply, blob_name};
use crate::support::program::{finish, run};
use crate::support::{assert_mentions, fixture};

const CHAT_MODEL: &str = "tiny-llama";
const CHAT: &str = "generate lamp --chat --greedy -n 5 --quiet";
const COMPLETE: &str = "generate lamp --greedy -n 5 --quiet";
const TEMPLATE: &str = "chat_template.jinja";

/// A cache as Python or an earlier release leaves it, with no marks of absent files.
fn cache_without(left_out: &[&str]) -> Folder {
    let (home, model) = (Folder::empty(), Folder::copy_of(CHAT_MODEL));
    home.write(&format!("{CACHE}/refs/main"), COMMIT);
    let names = std::fs::read_dir(model.path()).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| !left_out.contains(&name.as_str())) {
        let file = home.write(&format!("{CACHE}/snapshots/{COMMIT}/{name}"), model.read(&name));
        let blob = blob_name(&name, &model.read(&name));
        home.write(&format!("{CACHE}/blobs/{blob}"), model.read(&name));
        #[cfg(unix)]
        std::fs::remove_file(&file).and(std::os::unix::fs::symlink(format!("../../blobs/{blob}"), &file)).unwrap();
        assert!(file.is_file());
    }
    home
}

fn from_the_folder(arguments: &str) -> String {
    run(&format!("{arguments} -m {}", fixture(CHAT_MODEL).display())).ok()
}

#[test]
fn optional_files_that_python_did_not_cache_are_fetched_once_from_the_cached_commit() {
    let (hub, home) = (Hub::serving(CHAT_MODEL, Manner::Honest), cache_without(&[TEMPLATE, "tokenizer_config.json"]));
    let first = hub.run(&home, CHAT);
    assert_eq!(first.stderr, "");
    assert_eq!(first.ok(), from_the_folder(CHAT));
    let requests = hub.requests();
    assert!(requests.iter().all(|request| request.contains(COMMIT) && !request.contains("safetensors")));
    assert_eq!(requests.iter().filter(|request| request.starts_with("GET")).count(), 2);

    let second = hub.run(&home, CHAT);
    assert_eq!((second.status, second.stderr, hub.requests()), (0, String::new(), requests));
    hub.run(&home, "models pull").ok();
    assert_eq!(hub.requests().iter().filter(|request| request.starts_with("GET")).count(), 2);
}

#[test]
fn a_file_is_absent_once_a_mark_says_so_and_until_pull_finds_it() {
    let (hub, home) = (Hub::serving(CHAT_MODEL, Manner::Honest), cache_without(&[TEMPLATE]));
    hub.script(|request| request.contains(TEMPLATE).then(|| Reply::Empty(404, "X-Error-Code: EntryNotFound".into())));
    hub.run(&home, COMPLETE).ok();
    let mark = format!("{CACHE}/.no_exist/{COMMIT}/{TEMPLATE}");
    assert_eq!(home.read(&mark), b"");

    hub.script(|_| None);
    let requests = hub.requests();
    hub.run(&home, CHAT).fails(1, &["no chat template"]);
    assert_eq!(hub.run(&home, &format!("{COMPLETE} --offline")).stderr, "");
    assert_eq!(hub.requests(), requests);

    hub.run(&home, "models pull").ok();
    assert!(!home.path().join(mark).exists());
    assert_eq!(hub.run(&home, CHAT).ok(), from_the_folder(CHAT));
}

#[test]
fn a_cache_without_marks_runs_with_a_warning_when_the_hub_cannot_say() {
    let (home, expected) = (cache_without(&[TEMPLATE]), from_the_folder(COMPLETE));
    let cases = [
        (Manner::Honest, ("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE"),
        (Manner::Silent, ("HF_HUB_DOWNLOAD_TIMEOUT", "0.2"), "sent nothing"),
        (Manner::Status(401), ("HF_TOKEN", ""), "(401)"),
        (Manner::Status(403), ("HF_TOKEN", ""), "(403)"),
        (Manner::Status(404), ("HF_TOKEN", ""), "(404)"),
        (Manner::Status(503), ("HF_TOKEN", ""), "(503)"),
    ];
    for (manner, variable, reason) in cases {
        let hub = Hub::serving(CHAT_MODEL, manner);
        let ran = hub.run_with(&home, COMPLETE, &[variable]);
        assert_mentions(&ran.stderr, &["warning", TEMPLATE, reason, "models pull acme/tiny"]);
        assert!(!ran.stderr.contains("safetensors") && ran.stderr.lines().count() == 1, "{}", ran.stderr);
        assert_eq!(ran.ok(), expected);
        assert!(hub.requests().len() <= 3 && !home.path().join(CACHE).join(".no_exist").exists());
    }
}

#[test]
fn a_ref_may_end_in_a_line_break() {
    let (hub, home) = (Hub::start(Manner::Silent), cache_without(&[]));
    home.write(&format!("{CACHE}/refs/main"), format!("{COMMIT}\n"));
    assert_eq!(hub.run(&home, &format!("{CHAT} --offline")).ok(), from_the_folder(CHAT));
}

#[test]
fn offline_asks_nothing_and_says_how_to_get_the_model() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    hub.run(&home, "generate a --offline").fails(1, &["not in the cache", "models pull acme/tiny"]);
    for variable in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        hub.run_with(&home, GENERATE, &[(variable, "True")]).fails(1, &["not in the cache", variable]);
    }
    assert_eq!(hub.requests(), [""; 0]);

    let folder = hub.run_with(&home, "models pull", &[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")]).ok();
    assert_eq!(hub.run_with(&home, "models pull", &[("HF_HUB_OFFLINE", "1")]).ok(), folder);
}

#[test]
fn the_cache_and_the_saved_token_are_where_the_python_client_has_them() {
    let cases = [
        ("HF_HOME", "", ".cache/huggingface"),
        ("HF_HOME", "~/mine", "mine"),
        ("HF_HOME", "$HOME/mine", "mine"),
        ("HF_HOME", "${HOME}/$NEXTOK_NOT_SET", "$NEXTOK_NOT_SET"),
        ("XDG_CACHE_HOME", "$HOME/all", "all/huggingface"),
        ("XDG_CACHE_HOME", "~/all", "all/huggingface"),
    ];
    for (variable, value, folder) in cases {
        let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
        home.write(&format!("{folder}/token"), "hf_saved\r\n");
        let mut command = hub.command(&home, "models pull");
        command.env_remove("HF_HOME").env_remove("XDG_CACHE_HOME").env("HF_TOKEN", "").env(variable, value);
        command.env("HOME", home.path()).env("USERPROFILE", home.path());
        finish(command, "").ok();
        assert_eq!(home.read(&format!("{folder}/hub/models--acme--tiny/refs/main")), COMMIT.as_bytes());
        assert!(hub.requests().iter().all(|request| request.contains("Bearer hf_saved")));
    }
}

#[test]
fn the_saved_token_stays_in_the_home_when_the_cache_moves() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    home.write("hf/token", "hf_saved");
    home.write("disk/token", "hf_stray");
    let root = home.path().to_str().unwrap();
    hub.run_with(&home, "models pull", &[("HF_TOKEN", ""), ("ROOT", root), ("HF_HUB_CACHE", "$ROOT/disk/models")]).ok();
    assert_eq!(home.read("disk/models/models--acme--tiny/refs/main"), COMMIT.as_bytes());
    assert!(hub.requests().iter().all(|request| request.contains("Bearer hf_saved")));
}
