//! A packed copy makes a start faster, and never changes a result.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nextok::internal::checkpoint::packed::LAYOUT;
use serde_json::{Value, json};

use crate::support::folder::{Folder, WEIGHTS};
use crate::support::program::{Ran, command, finish};
use crate::support::{assert_mentions, fixture, seeded_model};

const GENERATE: &str = "generate lamp -n 3 -s 1 --logprobs 3 --json -m";

fn keeping(folder: &Folder, arguments: &str) -> Command {
    let mut command = command(folder, arguments);
    command.env_remove("NEXTOK_CACHE_LIMIT");
    command
}

fn run(folder: &Folder, arguments: &str) -> Ran {
    finish(keeping(folder, arguments), "")
}

fn with_a_copy(folder: &Folder, model: &str) -> Value {
    run(folder, &format!("{GENERATE} {model}")).json()["choices"].clone()
}

fn without(folder: &Folder, model: &str) -> Value {
    folder.run(&format!("{GENERATE} {model}")).json()["choices"].clone()
}

fn files(folder: &Folder) -> Vec<PathBuf> {
    let files = fs::read_dir(folder.path().join("cache/packed")).into_iter().flatten();
    files.map(|file| file.unwrap().path()).collect()
}

/// Zeroes the first records, and hides that as a fault of the disk would.
fn rot(copy: &PathBuf) {
    let (mut bytes, modified) = (fs::read(copy).unwrap(), copy.metadata().unwrap().modified().unwrap());
    bytes[..8192].fill(0);
    fs::write(copy, bytes).unwrap();
    File::options().write(true).open(copy).unwrap().set_modified(modified).unwrap();
}

/// The records of a copy, without the index, which names this run's paths.
fn records(copy: &PathBuf) -> Vec<u8> {
    let bytes = fs::read(copy).unwrap();
    let index = u64::from_le_bytes(*bytes[bytes.len() - 40..].first_chunk().unwrap());
    bytes[..bytes.len() - 40 - index as usize].to_vec()
}

/// If a digest changes, copies that users have would be misread, so `LAYOUT` must go up with it.
#[test]
fn a_copy_of_any_source_gives_the_same_bits_and_has_the_bytes_of_its_layout() {
    let adapter = format!("tiny-llama --adapter {}", fixture("adapters/saved-head").display());
    let models = [
        "tiny-gpt2",
        "tiny-gpt2 --weights f16",
        "tiny-gpt2 --weights bf16",
        "odd-gpt2 --weights q8",
        "tiny-llama --weights q4",
        "tiny-qwen3 --weights q4",
        "gguf/quantized-gpt2.gguf",
        "gguf/quantized-llama.gguf",
        &adapter,
    ];
    let mut all = blake3::Hasher::new();
    for model in models.map(|model| format!("{}/{model}", fixture("").display())) {
        let folder = Folder::empty();
        let expected = without(&folder, &model);
        assert!(files(&folder).is_empty());
        assert_eq!(
            [with_a_copy(&folder, &model), with_a_copy(&folder, &model)],
            [expected.clone(), expected],
            "{model}"
        );
        let [copy] = &files(&folder)[..] else { panic!("{model} left {:?}", files(&folder)) };
        all.update(&records(copy));
    }
    assert_eq!((LAYOUT, &all.finalize().to_hex()[..16]), (1, "425f08266cdbdd7a"));
}

#[test]
fn the_parts_of_one_stored_tensor_have_records_of_their_own() {
    for name in ["tiny-qwen35", "gguf/multimodal-qwen35.gguf"] {
        let (folder, model) = (Folder::empty(), format!("{} --weights q4", fixture(name).display()));
        let expected = without(&folder, &model);
        assert_eq!(
            [with_a_copy(&folder, &model), with_a_copy(&folder, &model)],
            [expected.clone(), expected],
            "{name}"
        );
    }
}

#[test]
fn a_later_run_reads_the_copy_and_pull_finds_damage_in_it() {
    let folder = Folder::copy_of("tiny-gpt2");
    let first = run(&folder, &format!("{GENERATE} ."));
    assert_mentions(&first.stderr, &["cache/packed", "10.0 GB", "NEXTOK_CACHE_LIMIT"]);
    assert_eq!([run(&folder, &format!("{GENERATE} .")).stderr, run(&folder, "models pull .").stderr], ["", ""]);

    rot(&files(&folder)[0]);
    assert_ne!(with_a_copy(&folder, "."), without(&folder, "."));
    assert_mentions(run(&folder, "models pull .").stderr, &["removed the damaged packed copy"]);
    assert_eq!(with_a_copy(&folder, "."), without(&folder, "."));
}

#[test]
fn a_copy_that_was_cut_lengthened_or_written_to_is_replaced() {
    let folder = Folder::copy_of("tiny-gpt2");
    let expected = with_a_copy(&folder, ".");
    let copy = &files(&folder)[0];
    let (whole, expected_records) = (fs::read(copy).unwrap(), records(copy));
    let zeroed =
        |range: std::ops::Range<usize>| [&whole[..range.start], &vec![0; range.len()], &whole[range.end..]].concat();
    let end = whole.len();
    // Each with whether it keeps the time of the copy.
    let damaged = [
        (vec![], true),
        (whole[..end / 2].to_vec(), true),
        (whole[..end - 1].to_vec(), true),
        (whole[64..].to_vec(), true),
        ([&whole[..], &[0]].concat(), true),
        (zeroed(end - 100..end - 99), true),
        (zeroed(0..8192), false),
    ];
    for (bytes, keeps_time) in damaged {
        let modified = copy.metadata().unwrap().modified().unwrap();
        fs::write(copy, bytes).unwrap();
        if keeps_time {
            File::options().write(true).open(copy).unwrap().set_modified(modified).unwrap();
        }
        assert_eq!(with_a_copy(&folder, "."), expected);
        assert!(records(copy) == expected_records);
    }
}

#[test]
fn a_model_or_an_adapter_that_is_saved_again_replaces_its_stale_copy() {
    let folder = Folder::copy_of("tiny-gpt2");
    let (before, weights) = (with_a_copy(&folder, "."), folder.path().join(WEIGHTS));
    let modified = weights.metadata().unwrap().modified().unwrap();
    folder.edit_tensors(|tensors| tensors.get_mut("transformer.h.1.mlp.c_fc.weight").unwrap().1[5000] += 9.0);
    File::options().write(true).open(weights).unwrap().set_modified(modified).unwrap();
    assert_eq!(with_a_copy(&folder, "."), without(&folder, "."));
    assert_ne!(with_a_copy(&folder, "."), before);
    assert_eq!(files(&folder).len(), 1);

    let adapter = Folder::copy_of("adapters/patterns");
    let adapted = format!(". --adapter {}", adapter.path().display());
    for alpha in [5, 6] {
        adapter.amend("adapter_config.json", json!({"lora_alpha": alpha}));
        assert_eq!(with_a_copy(&folder, &adapted), without(&folder, &adapted));
    }
    assert_eq!(files(&folder).len(), 2);
}

#[test]
fn the_least_recently_used_copies_make_room() {
    let folder = Folder::empty();
    ["a", "b", "c"].iter().for_each(|name| {
        folder.write(&format!("{name}.gguf"), fs::read(fixture("gguf/tiny-gpt2.gguf")).unwrap());
    });
    with_a_copy(&folder, "a.gguf");
    let size = files(&folder)[0].metadata().unwrap().len();
    let kept_after = |name: &str, limit: u64| {
        let mut command = keeping(&folder, &format!("{GENERATE} {name}.gguf"));
        command.env("NEXTOK_CACHE_LIMIT", limit.to_string());
        finish(command, "").ok();
        let mut names: Vec<_> =
            files(&folder).iter().map(|file| file.file_name().unwrap().to_str().unwrap()[..1].to_owned()).collect();
        names.sort();
        names.concat()
    };
    assert_eq!(["b", "a", "c"].map(|name| kept_after(name, size * 5 / 2)), ["ab", "ab", "ac"]);
    assert_eq!(kept_after("b", size / 2), "ac");

    let mut command = keeping(&folder, "generate a");
    command.env("NEXTOK_CACHE_LIMIT", "lots");
    finish(command, "").fails(2, &["NEXTOK_CACHE_LIMIT", "lots", "20GB"]);
}

#[test]
#[cfg(unix)]
fn a_disk_that_takes_no_copy_loses_only_the_speed() {
    let folder = Folder::copy_of("tiny-gpt2");
    let (program, mut shell) = (keeping(&folder, &format!("{GENERATE} .")), Command::new("sh"));
    shell.args(["-c", "ulimit -f 100; exec \"$0\" \"$@\""]).arg(program.get_program()).args(program.get_args());
    shell.current_dir(folder.path()).env("NEXTOK_CACHE", "cache");
    // The limit has room for only one copy, but a copy that cannot be written must not push out another.
    with_a_copy(&folder, ". --weights f16");
    let other = files(&folder);
    shell.env("NEXTOK_CACHE_LIMIT", "400kB");
    assert_eq!(finish(shell, "").json()["choices"], without(&folder, "."));
    assert_eq!(files(&folder), other);

    let mut blocked = keeping(&folder, &format!("{GENERATE} ."));
    blocked.env("NEXTOK_CACHE", "config.json/cache");
    let blocked = finish(blocked, "");
    assert_eq!(blocked.stderr, "");
    assert_eq!(blocked.json()["choices"], without(&folder, "."));
}

#[test]
fn runs_that_write_at_once_leave_one_whole_copy() {
    let folder = Folder::copy_of("tiny-gpt2");
    let expected = without(&folder, ".");
    std::thread::scope(|scope| {
        (0..6).for_each(|_| _ = scope.spawn(|| assert_eq!(with_a_copy(&folder, "."), expected)))
    });
    assert_eq!((run(&folder, "models pull .").stderr, files(&folder).len()), (String::new(), 1));
    assert_eq!(with_a_copy(&folder, "."), expected);
}

#[test]
fn a_run_that_is_killed_while_it_writes_changes_no_later_output() {
    let folder = seeded_model::gpt2(256, 2048, 4, 2);
    let expected = with_a_copy(&folder, ".");
    let size = files(&folder)[0].metadata().unwrap().len();
    let mut left_unfinished = 0;
    for quarter in 0..=4 {
        fs::remove_file(&files(&folder)[0]).unwrap();
        let mut writer = keeping(&folder, &format!("{GENERATE} .")).stdout(Stdio::null()).spawn().unwrap();
        let has_come_far =
            || files(&folder).iter().any(|file| file.metadata().is_ok_and(|file| file.len() >= size * quarter / 4));
        while !has_come_far() && writer.try_wait().unwrap().is_none() {
            std::thread::yield_now();
        }
        writer.kill().and_then(|()| writer.wait()).unwrap();
        left_unfinished += files(&folder).iter().filter(|file| file.extension().unwrap() == "unfinished").count();
        assert_eq!(with_a_copy(&folder, "."), expected);
        assert_eq!(files(&folder).len(), 1);
    }
    println!("{left_unfinished} of the kills left a file unfinished");

    // A busy machine may let every writer above finish, so here is certainly one that did not.
    let copy = &files(&folder)[0];
    fs::rename(copy, copy.with_extension("unfinished")).unwrap();
    assert_eq!((with_a_copy(&folder, "."), files(&folder)), (expected, vec![copy.clone()]));
}

#[test]
fn rm_removes_copies_and_never_a_file_of_the_user() {
    let folder = Folder::copy_of("gguf");
    let own = folder.write("cache/packed/notes.txt", "mine");
    for model in ["tiny-gpt2.gguf", "tiny-gpt2.gguf --weights q8", "tiny-llama.gguf", "odd-llama.gguf"] {
        with_a_copy(&folder, model);
    }
    folder.remove("odd-llama.gguf");
    assert_mentions(run(&folder, "models rm odd-llama.gguf").ok(), &["1 packed copy"]);
    assert_mentions(run(&folder, "models list").ok(), &["packed copies: 3", "at most 10000 MB", "cache/packed"]);
    assert_mentions(run(&folder, "models rm tiny-gpt2.gguf").ok(), &["2 packed copies", "its own files stay"]);
    assert!(folder.path().join("tiny-gpt2.gguf").exists());
    run(&folder, "models rm tiny-llama.gguf gpt2").fails(1, &["gpt2 is not in the cache"]);
    assert_mentions(run(&folder, "models rm --packed").ok(), &["1 packed copy"]);
    assert_eq!(files(&folder), [own]);
    run(&folder, "models rm").fails(2, &["MODEL"]);
}
