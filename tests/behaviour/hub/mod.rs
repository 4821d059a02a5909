//! Downloads and the cache, against a hub on the loopback interface.

mod access;
mod cache;
mod locks;
mod proxies;
mod retries;
mod sources;

use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::hub::{COMMIT, Hub, Manner, TOKEN};
use crate::support::program::{json_lines, run};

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
fn pull_replaces_a_file_that_was_damaged_in_the_cache() {
    let (hub, home) = (Hub::start(Manner::Honest), Folder::empty());
    assert_mentions(hub.run(&home, "models pull acme/tiny").ok(), &[COMMIT]);
    home.write(&format!("{CACHE}/snapshots/{COMMIT}/{WEIGHTS}"), "cut");
    hub.run(&home, GENERATE).fails(1, &[WEIGHTS, "models pull acme/tiny"]);
    hub.run(&home, "models pull").ok();
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
}
