//! Downloads and the cache, against a hub on the loopback interface.

use std::collections::BTreeSet;

use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::hub::{COMMIT, Hub, Manner, TOKEN, blob_name};
use crate::support::program::{finish, json_lines, run};

const GENERATE: &str = "generate lamp --greedy -n 5";
const CACHE: &str = "hf/hub/models--acme--tiny";

#[test]
fn a_model_is_downloaded_once_into_the_python_clients_layout() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(home.read(&format!("{CACHE}/refs/main")), COMMIT.as_bytes());
    assert!(home.read(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}")) == Folder::copy_of("tiny-gpt2").read(WEIGHTS));
    assert!(hub.requests().iter().all(|request| request.contains(TOKEN)));

    let requests = hub.requests().len();
    let result = hub.run(&home, &format!("generate a --json -n 1 -m acme/tiny@{COMMIT}")).json();
    assert_eq!([&result["model"], &result["checkpoint"]], ["acme/tiny", COMMIT]);
    let listed = json_lines(&hub.run(&home, "models list --json").ok());
    assert!(listed.iter().all(|model| model["cached"] == (model["name"] == "acme/tiny")));
    assert_eq!(listed.iter().filter(|model| model["name"] == "gpt2" || model["cached"] == true).count(), 2);
    assert_eq!(hub.requests().len(), requests);
}

#[test]
fn a_cache_made_by_the_python_client_needs_no_request() {
    let (hub, home, model) = (Hub::start(Manner::Silent), Folder::empty(), Folder::copy_of("tiny-gpt2"));
    home.write(&format!("{CACHE}/refs/main"), COMMIT);
    for name in ["config.json", "tokenizer.json", WEIGHTS] {
        let file = home.write(&format!("{CACHE}/snapshots/{COMMIT}/{name}"), model.read(name));
        let blob = blob_name(name, &model.read(name));
        home.write(&format!("{CACHE}/blobs/{blob}"), model.read(name));
        #[cfg(unix)]
        std::fs::remove_file(&file).and(std::os::unix::fs::symlink(format!("../../blobs/{blob}"), &file)).unwrap();
        assert!(file.is_file());
    }
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(hub.requests(), [""; 0]);

    hub.behave(Manner::Honest);
    hub.run(&home, "models pull").ok();
    assert_eq!(hub.weight_downloads(), 0);
}

#[test]
fn offline_asks_nothing_and_says_how_to_get_the_model() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    hub.run(&home, "generate a --offline").fails(1, &["not in the cache", "models pull acme/tiny"]);
    let mut command = hub.command(&home, GENERATE);
    command.env("HF_HUB_OFFLINE", "True");
    finish(command, "").fails(1, &["HF_HUB_OFFLINE"]);
    assert_eq!(hub.requests(), [""; 0]);

    let folder = hub.run(&home, "models pull").ok();
    let mut command = hub.command(&home, "models pull");
    command.env("HF_HUB_OFFLINE", "1");
    assert_eq!(finish(command, "").ok(), folder);
}

#[test]
fn each_refusal_has_its_own_next_step_and_never_the_token() {
    let cases = [
        (Manner::Status(401), ["401", "HF_TOKEN"]),
        (Manner::Status(403), ["403", "terms"]),
        (Manner::Status(404), ["404", "spelling"]),
        (Manner::Silent, ["sent nothing", "HF_HUB_DOWNLOAD_TIMEOUT"]),
    ];
    let messages = cases.map(|(manner, mentions)| {
        let home = Folder::empty();
        let mut command = Hub::start(manner).command(&home, GENERATE);
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", if manner == Manner::Silent { "0.5" } else { "60" });
        finish(command, "").fails(1, &mentions).stderr
    });
    assert!(messages.iter().all(|message| !message.contains(TOKEN) && message.lines().count() == 1));
    assert_eq!(BTreeSet::from(messages).len(), 4);
}

#[test]
fn a_spoilt_download_is_never_used_and_the_next_run_mends_it() {
    for manner in [Manner::CutShort, Manner::ErrorPage(200), Manner::ErrorPage(400), Manner::Corrupt] {
        let (hub, home) = (Hub::start(manner), Folder::empty());
        hub.run(&home, GENERATE).fails(1, &[WEIGHTS, "again"]);
        assert!(!home.path().join(format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}")).exists());
        hub.behave(Manner::Honest);
        assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    }
}

#[test]
fn two_first_runs_at_once_both_succeed() {
    let (hub, home) = (Hub::start(Manner::Holding), Folder::empty());
    let outputs = std::thread::scope(|scope| {
        let runs = [(); 2].map(|()| scope.spawn(|| hub.run(&home, GENERATE).ok()));
        while hub.weight_downloads() == 0 && !runs[0].is_finished() {
            std::thread::yield_now();
        }
        // The first download is held for as long as a whole run takes, so that the second run meets it.
        run(GENERATE).ok();
        hub.behave(Manner::Honest);
        runs.map(|run| run.join().unwrap())
    });
    assert_eq!(outputs, [run(GENERATE).ok(), run(GENERATE).ok()]);
    assert_eq!(hub.weight_downloads(), 1);
}

#[test]
fn pull_replaces_a_file_that_was_damaged_in_the_cache() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    assert_mentions(hub.run(&home, "models pull acme/tiny").ok(), &[COMMIT]);
    home.write(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}"), "cut");
    hub.run(&home, GENERATE).fails(1, &[WEIGHTS, "models pull acme/tiny"]);
    hub.run(&home, "models pull").ok();
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
}

#[test]
fn a_download_that_keeps_breaking_goes_on_where_it_stopped() {
    let (hub, home) = (Hub::start(Manner::Flaky), Folder::empty());
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(hub.weight_downloads(), 6);
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    let (hub, home) = (Hub::start(Manner::Redirecting), Folder::empty());
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    let (elsewhere, own): (Vec<_>, Vec<_>) =
        hub.requests().into_iter().partition(|request| request.contains(" /store/"));
    assert!(elsewhere.len() == 1 && !elsewhere[0].contains(TOKEN));
    assert!(own.iter().all(|request| request.contains(TOKEN)));
}

#[test]
fn the_cache_and_the_saved_token_are_where_the_python_client_has_them() {
    let cases = [
        ("HF_HOME", "", ".cache/huggingface"),
        ("HF_HOME", "~/mine", "mine"),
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
