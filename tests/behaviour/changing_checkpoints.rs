//! A checkpoint is read once, at the start, and a change to it meanwhile is noticed.

use nextok::Message;

use crate::support::assert_mentions;
use crate::support::folder::{Folder, WEIGHTS};
use crate::support::inside::Inside;

#[test]
fn a_loaded_model_needs_none_of_its_files() {
    for name in ["tiny-llama", "tiny-qwen2"] {
        let (folder, messages) = (Folder::copy_of(name), [Message::user("a")]);
        let (expected, runtime) = (folder.load().unwrap().chat_tokens(&messages).unwrap(), folder.load().unwrap());
        drop(folder);
        assert_eq!(runtime.chat_tokens(&messages).unwrap(), expected);
    }
}

#[test]
fn a_fingerprint_is_never_of_other_weights_than_those_that_were_loaded() {
    let folder = Folder::copy_of("tiny-gpt2");
    let (asked, unasked) = (folder.load().unwrap(), folder.load().unwrap());
    let fingerprint = asked.identity().unwrap();
    let mut weights = folder.read(WEIGHTS);
    *weights.last_mut().unwrap() ^= 1;
    std::fs::rename(folder.write("new", weights), folder.path().join(WEIGHTS)).unwrap();
    assert_eq!(asked.identity().unwrap(), fingerprint);
    assert_mentions(unasked.identity().unwrap_err(), &[WEIGHTS, "changed"]);
}

#[cfg(target_os = "linux")]
#[test]
fn weights_that_are_cut_short_or_rewritten_while_they_load_give_a_message() {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;
    use std::process::Stdio;

    use crate::support::program::command;
    use crate::support::seeded_model;

    let changes: [fn(&File); 2] =
        [|file| file.write_all_at(&[0; 64], 1 << 20).unwrap(), |file| file.set_len(1 << 20).unwrap()];
    let folder = seeded_model::gpt2(512, 2048, 8, 2);
    for change in changes {
        let file = File::options().write(true).open(folder.path().join(WEIGHTS)).unwrap();
        let mut program = command(&folder, "generate a -m . -n 1 --weights q4");
        let mut child = program.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let maps = format!("/proc/{}/maps", child.id());
        while !fs::read_to_string(&maps).unwrap().contains(WEIGHTS) {
            assert_eq!(child.try_wait().unwrap(), None, "it ended before it was seen to load");
        }
        change(&file);
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
        assert_mentions(String::from_utf8(output.stderr).unwrap(), &["error:", "again"]);
    }
}
