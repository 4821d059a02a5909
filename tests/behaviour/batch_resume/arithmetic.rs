//! Results at `q8` and `q4` from before the rotated formats still resume.
//!
//! The files in `stored-arithmetic` were written by a release with arithmetic 1, so never regenerate them.

use serde_json::json;

use super::RESUME;
use crate::support::folder::Folder;
use crate::support::program::json_lines;

fn first_lines(bytes: &[u8], count: usize) -> Vec<u8> {
    bytes.split_inclusive(|&byte| byte == b'\n').take(count).flatten().copied().collect()
}

#[test]
fn rows_of_an_earlier_arithmetic_are_kept_and_the_first_new_row_is_named() {
    let folder = Folder::copy_of("stored-arithmetic");
    for weights in ["q8", "q4"] {
        let options = format!("--weights {weights} -n 4 --logprobs 0");
        let stored = first_lines(&folder.read(&format!("{weights}.out.jsonl")), 2);
        let fresh = folder.run(&format!("batch in.jsonl {options}")).ok().into_bytes();
        let expected = [&stored, &fresh[first_lines(&fresh, 2).len()..]].concat();

        folder.write("out.jsonl", &stored);
        let ran = folder.run(&format!("{RESUME} {options}")).fails(0, &["arithmetic 2", "row 3", "line 4"]);
        assert_eq!(ran.stderr.matches("warning").count(), 1, "{}", ran.stderr);
        assert!(folder.read("out.jsonl") == expected);

        // The file now has rows of both arithmetics, and it resumes again.
        folder.write("out.jsonl", first_lines(&expected, 3));
        folder.run(&format!("{RESUME} {options} --kv f32")).fails(1, &["cannot resume", "--kv"]);
        folder.run(&format!("{RESUME} {options}")).ok();
        assert!(folder.read("out.jsonl") == expected);

        folder.write("out.jsonl", &stored);
        folder.run(&format!("{RESUME} {options} --top-k 3")).fails(1, &["cannot resume", "--top-k"]);
    }
}

#[test]
fn another_cache_or_a_later_arithmetic_is_refused() {
    let folder = Folder::copy_of("stored-arithmetic");
    folder.run(&format!("{RESUME} -n 1")).ok();
    folder.run(&format!("{RESUME} -n 1 --kv f16")).fails(1, &["cannot resume", "--kv"]);
    let ran = folder.run(&format!("{RESUME} -n 1 --weights q8")).fails(1, &["cannot resume", "--weights"]);
    assert!(!ran.stderr.contains("--kv") && !ran.stderr.contains("arithmetic"), "{}", ran.stderr);

    let mut result = json_lines(&folder.run("batch in.jsonl -n 1 --weights q8").ok()).remove(0);
    result["arithmetic"] = json!(3);
    folder.write("out.jsonl", format!("{result}\n"));
    folder.run(&format!("{RESUME} -n 1 --weights q8")).fails(1, &["cannot resume", "a later release"]);
}
