//! Refusals, and where the token goes.

use std::collections::BTreeSet;
use std::io::Read;
use std::time::Duration;

use nextok::internal::checkpoint::hub::client::{Client, Settings};

use super::GENERATE;
use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::hub::{Hub, Manner, Reply, TOKEN, is_weight_download};
use crate::support::program::run;

#[test]
fn each_refusal_has_its_own_next_step_and_never_the_token() {
    let cases = [
        (Manner::Status(401), ["(401)", "HF_TOKEN"]),
        (Manner::Status(403), ["(403)", "terms"]),
        (Manner::Status(404), ["(404)", "spelling"]),
        (Manner::Silent, ["sent nothing", "HF_HUB_DOWNLOAD_TIMEOUT"]),
    ];
    let messages = cases.map(|(manner, mentions)| {
        let home = Folder::empty();
        let timeout = [("HF_HUB_DOWNLOAD_TIMEOUT", if manner == Manner::Silent { "0.2" } else { "60" })];
        Hub::start(manner).run_with(&home, "generate a --quiet", &timeout).fails(1, &mentions).stderr
    });
    assert!(messages.iter().all(|message| !message.contains(TOKEN) && message.lines().count() == 1));
    assert_eq!(BTreeSet::from(messages).len(), 4);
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
fn a_rejected_token_is_dropped_and_reported() {
    let hub = Hub::start(Manner::Honest);
    let rejection = "X-Error-Message: Invalid credentials in Authorization header";
    hub.script(|request| request.contains(TOKEN).then(|| Reply::Empty(401, rejection.into())));
    let ran = hub.run(&Folder::empty(), &format!("{GENERATE} --quiet"));
    assert_mentions(&ran.stderr, &["warning", "rejected the token", "HF_TOKEN"]);
    assert_eq!(ran.ok(), run(GENERATE).ok());
    assert_eq!(hub.requests().iter().filter(|request| request.contains(TOKEN)).count(), 1);

    let private = Hub::start(Manner::Status(401));
    private.run(&Folder::empty(), GENERATE).fails(1, &["rejected the token", "(401)"]);
    let anonymous = private.run_with(&Folder::empty(), GENERATE, &[("HF_TOKEN", "")]).fails(1, &["set HF_TOKEN"]);
    assert!(!anonymous.stderr.contains("rejected"));
}

#[test]
fn a_refusal_gives_the_hubs_own_reason() {
    let cases = [
        (403, "X-Error-Code: EgressLimitReached".to_owned(), "EgressLimitReached"),
        (403, "X-Error-Message: Access to this resource is disabled.".to_owned(), "resource is disabled"),
        (403, format!("X-Error-Message: {TOKEN} may not read café"), "may not read café"),
        (403, "X-Error-Code: GatedRepo\r\nX-Error-Message: Your request awaits review".to_owned(), "awaits review"),
        (404, "X-Error-Code: RevisionNotFound".to_owned(), "RevisionNotFound"),
    ];
    for (status, headers, reason) in cases {
        let hub = Hub::start(Manner::Honest);
        hub.script(move |request| request.contains(WEIGHTS).then(|| Reply::Empty(status, headers.clone())));
        let message = hub.run(&Folder::empty(), GENERATE).fails(1, &[&format!("({status})"), reason]).stderr;
        assert!(!message.contains("terms") && !message.contains(TOKEN), "{message}");
    }
}

fn redirect_to(address: &str, request: &str) -> Reply {
    Reply::Empty(302, format!("Location: {address}{}", request.split(' ').nth(1).unwrap()))
}

#[test]
fn a_mirror_may_send_a_gated_file_on_to_the_hub_with_the_token() {
    let (mirror, hub) = (Hub::start(Manner::Honest), Hub::start(Manner::Redirecting));
    let address = hub.address.clone();
    mirror.script(move |request| Some(redirect_to(&address, request)));
    let client = Client::new(Settings {
        endpoint: mirror.address.clone(),
        public_hub: hub.address.clone(),
        token: Some(TOKEN.into()),
        timeout: Duration::from_secs(60),
        proxies: Default::default(),
    });
    let (path, mut bytes) = (format!("acme/tiny/resolve/main/{WEIGHTS}"), Vec::new());
    client.read(&path, 0).unwrap().bytes.read_to_end(&mut bytes).unwrap();
    assert!(bytes == Folder::copy_of("tiny-gpt2").read(WEIGHTS));
    assert_eq!(client.describe(&path, None).unwrap().size, Some(bytes.len() as u64));
    assert!(hub.requests().iter().all(|request| request.contains(TOKEN) != request.contains(" /store/")));
}

#[test]
fn another_port_of_the_same_host_gets_no_token() {
    let (hub, other) = (Hub::start(Manner::Honest), Hub::start(Manner::Honest));
    let address = other.address.clone();
    hub.script(move |request| is_weight_download(request).then(|| redirect_to(&address, request)));
    assert_eq!(hub.run(&Folder::empty(), GENERATE).ok(), run(GENERATE).ok());
    assert!(other.weight_downloads() == 1 && !other.requests()[0].contains(TOKEN));
}

#[test]
fn a_relative_redirect_is_followed_with_its_query() {
    let hub = Hub::start(Manner::Honest);
    hub.script(|request| match request.split(' ').nth(1)? {
        "/acme/tiny/resolve/main/config.json" => Some(Reply::Empty(307, "Location: ../../moved?to=a|b".into())),
        "/acme/tiny/moved?to=a|b" => Some(Reply::Empty(307, "Location: /store/config.json".into())),
        _ => None,
    });
    assert_eq!(hub.run(&Folder::empty(), GENERATE).ok(), run(GENERATE).ok());
    assert!(hub.requests()[2].starts_with("HEAD /store/config.json"));
}
