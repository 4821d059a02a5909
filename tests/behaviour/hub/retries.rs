//! Downloads that break, stall or are told to wait.

use super::{CACHE, GENERATE};
use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::hub::{COMMIT, Hub, Manner, Reply, is_weight_download};
use crate::support::program::run;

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
fn a_download_that_keeps_breaking_goes_on_where_it_stopped() {
    let (hub, home) = (Hub::start(Manner::Flaky), Folder::empty());
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(hub.weight_downloads(), 6);
}

#[test]
fn one_passing_failure_of_either_request_is_waited_out_and_reported() {
    let expected = run(GENERATE).ok();
    for method in ["HEAD", "GET"] {
        let cases = [
            (Reply::Empty(429, "Retry-After: 1".into()), "(429); waiting 1s"),
            (Reply::Empty(429, "RateLimit: \"resolvers\";r=0;t=0\r\nRetry-After: 999".into()), "(429); waiting 1s"),
            (Reply::Empty(503, "Retry-After: soon".into()), "(503); waiting"),
            (Reply::Empty(408, String::new()), "(408); waiting"),
            (Reply::Stall, "sent nothing"),
        ];
        for (reply, notice) in cases {
            let timeout = [("HF_HUB_DOWNLOAD_TIMEOUT", if matches!(reply, Reply::Stall) { "1" } else { "60" })];
            let (hub, mut reply) = (Hub::start(Manner::Honest), Some(reply));
            hub.script(move |request| reply.take_if(|_| request.starts_with(method) && request.contains(WEIGHTS)));
            let ran = hub.run_with(&Folder::empty(), GENERATE, &timeout);
            assert_mentions(&ran.stderr, &[WEIGHTS, notice]);
            assert_eq!(ran.ok(), expected);
        }
    }
}

#[test]
fn progress_resets_the_count_of_failures() {
    let (hub, mut downloads) = (Hub::start(Manner::Flaky), 0);
    hub.script(move |request| {
        downloads += usize::from(is_weight_download(request));
        (is_weight_download(request) && downloads % 4 != 0).then(|| Reply::Empty(503, "Retry-After: 0".into()))
    });
    assert_eq!(hub.run(&Folder::empty(), GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(hub.weight_downloads(), 6 * 4);
}

#[test]
fn a_hub_that_keeps_failing_or_asks_for_hours_is_given_up_on() {
    for (wait, attempts, advice) in [(0, 6, "wait a few minutes"), (7200, 1, "try again in 7200s")] {
        let hub = Hub::start(Manner::Honest);
        hub.script(move |_| Some(Reply::Empty(429, format!("Retry-After: {wait}"))));
        hub.run(&Folder::empty(), GENERATE).fails(1, &["(429)", advice]);
        assert_eq!(hub.requests().len(), attempts);
    }
}

#[test]
fn a_range_that_is_refused_starts_the_file_again() {
    let (hub, home) = (Hub::start(Manner::Flaky), Folder::empty());
    let mut refusal = Some(Reply::Empty(416, String::new()));
    hub.script(move |request| refusal.take_if(|_| request.to_lowercase().contains("range:")));
    assert_eq!(hub.run(&home, GENERATE).ok(), run(GENERATE).ok());
    assert_eq!(hub.weight_downloads(), 2 + 6);
}
