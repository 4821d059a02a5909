//! `NaN`, `Infinity` and `-Infinity`, which Python's `json` writes although JSON has no such numbers.

use std::borrow::Cow;

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Replaces the three words, in that order, wherever they stand outside a string.
pub fn replace_non_finite<'a>(json: &'a str, replacements: [&str; 3]) -> Cow<'a, str> {
    if !WORDS.iter().any(|word| json.contains(word)) {
        return json.into();
    }
    let (mut replaced, mut copied) = (String::new(), 0);
    let (mut in_string, mut escaped) = (false, false);
    for (at, letter) in json.char_indices() {
        in_string ^= letter == '"' && !escaped;
        escaped = in_string && letter == '\\' && !escaped;
        if !in_string
            && at >= copied
            && let Some(found) = WORDS.iter().position(|word| json[at..].starts_with(word))
        {
            replaced.extend([&json[copied..at], replacements[found]]);
            copied = at + WORDS[found].len();
        }
    }
    (replaced + &json[copied..]).into()
}
