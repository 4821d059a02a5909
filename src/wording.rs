//! A message for the user that may name options.
//!
//! Each front end has its own name for an option: `top_k` is `--top-k` in a terminal, and a bare `top_k` in a batch
//! result. So a message keeps its options as data, and whoever shows it says how they are spelled.

use std::fmt;

#[derive(Debug, Clone, PartialEq)]
enum Part {
    Text(String),
    Option(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Wording(Vec<Part>);

impl Wording {
    /// A message of ours. In the source, it marks an option by putting its name in backquotes.
    pub fn new(marked: impl fmt::Display) -> Self {
        let marked = marked.to_string();
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase() || c == '_');
        let mut parts = Vec::new();
        let mut rest = marked.as_str();
        while let Some((before, after)) = rest.split_once('`') {
            match after.split_once('`').filter(|(name, _)| is_name(name)) {
                Some((name, after_name)) => {
                    parts.extend([Part::Text(before.into()), Part::Option(name.into())]);
                    rest = after_name;
                }
                None => {
                    parts.push(Part::Text(format!("{before}`")));
                    rest = after;
                }
            }
        }
        parts.push(Part::Text(rest.into()));
        Self(parts)
    }

    /// Someone else's text, which names no option whatever it looks like.
    pub fn plain(text: impl fmt::Display) -> Self {
        Self(vec![Part::Text(text.to_string())])
    }

    pub fn then(mut self, rest: Self) -> Self {
        self.0.extend(rest.0);
        self
    }

    pub fn options(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|part| if let Part::Option(name) = part { Some(name.as_str()) } else { None })
    }

    pub fn spelled(&self, spell: impl Fn(&str) -> String) -> String {
        let show = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Option(name) => spell(name),
        };
        self.0.iter().map(show).collect()
    }
}

/// How the library itself spells an option.
pub fn in_backquotes(option: &str) -> String {
    format!("`{option}`")
}

impl fmt::Display for Wording {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.spelled(in_backquotes))
    }
}
