//! A step as lines of at most 80 columns that need no colour.

use std::collections::BTreeMap;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::decode::{Candidate, Extension, Fate, Trace};

const TOKEN_COLUMNS: usize = 15;
const BAR_COLUMNS: usize = 7;
/// How many of the last bytes of a beam's output a table needs. It is more than their column can show.
pub const BYTES_BEFORE: usize = 256;

/// How a line may be styled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tone {
    Heading,
    Chosen,
    Plain,
    Faint,
}

pub type Line = (Tone, String);

/// Shows spaces, line ends, parts of characters, and whatever else would be invisible or move the cursor.
pub fn visible(bytes: &[u8]) -> String {
    let mut shown = String::new();
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                ' ' => shown.push('␣'),
                '\n' | '\r' | '\t' | '\\' => shown.extend(letter.escape_default()),
                _ if letter.is_whitespace() || letter.width().unwrap_or(0) == 0 => {
                    shown.extend(letter.escape_unicode())
                }
                _ => shown.push(letter),
            }
        }
        shown.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02X}")));
    }
    shown
}

/// The letters that come first in `letters` and fit in `columns`, with an ellipsis for the rest.
fn clipped(letters: impl Iterator<Item = char> + Clone, columns: usize) -> Vec<char> {
    let width = |letter: char| letter.width().unwrap_or(0);
    if letters.clone().map(width).sum::<usize>() <= columns {
        return letters.collect();
    }
    let mut used = 1;
    let fits = |&letter: &char| {
        used += width(letter);
        used <= columns
    };
    letters.take_while(fits).chain(['…']).collect()
}

fn cell(text: &str, columns: usize) -> String {
    let text: String = clipped(text.chars(), columns).into_iter().collect();
    let padding = " ".repeat(columns.saturating_sub(text.width()));
    text + &padding
}

/// Joins the parts with spaces, and starts a new line where the next part would not fit.
pub fn wrapped<'a>(parts: impl Iterator<Item = &'a str>, columns: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for part in parts {
        match lines.last_mut().filter(|line| line.chars().count() + part.chars().count() < columns) {
            Some(line) => *line += &format!(" {part}"),
            None => lines.push(part.into()),
        }
    }
    lines
}

/// The end of a text, with its spaces left as they are.
fn tail(text: &[u8], columns: usize) -> String {
    let shown = visible(&text[text.len().saturating_sub(8 * columns)..]).replace('␣', " ");
    clipped(shown.chars().rev(), columns).into_iter().rev().collect()
}

fn percent(share: f64) -> String {
    if share > 0.0 && share < 0.0005 { "<0.1%".into() } else { format!("{:.1}%", share * 100.0) }
}

fn bar(share: f64) -> String {
    let eighths = (share * (8 * BAR_COLUMNS) as f64).round() as usize;
    let drawn = "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
    format!("{:>6} {drawn:BAR_COLUMNS$}", percent(share))
}

fn row(candidate: &Candidate, is_chosen: bool) -> Line {
    let Candidate { model_prob, prob, shaped_prob, total, cut_by, bytes, .. } = candidate;
    let (mark, tone) = match (is_chosen, cut_by) {
        (true, _) => ('>', Tone::Chosen),
        (_, Some(_)) => (' ', Tone::Faint),
        _ => (' ', Tone::Plain),
    };
    let (token, model) = (cell(&visible(bytes), TOKEN_COLUMNS), bar(*model_prob));
    let draw = if cut_by.is_some() { cell("     -", BAR_COLUMNS + 7) } else { bar(*prob) };
    let cut_by = cell(&visible(cut_by.as_deref().unwrap_or_default().as_bytes()), 16);
    let [shaped, total] = [shaped_prob, total].map(|share| share.map(percent).unwrap_or_default());
    let line = format!("{mark} {token} {model} {shaped:>6} {total:>6} {draw} {cut_by}");
    (tone, line.trim_end().to_owned())
}

/// `before` is the text that the token follows.
pub fn heading(step: usize, before: &[u8]) -> Line {
    let after = if before.is_empty() { String::new() } else { format!(", after \"{}\"", tail(before, 58)) };
    (Tone::Heading, format!("Step {step}{after}"))
}

/// The header, and a line for each candidate.
pub fn candidates(trace: &Trace) -> Vec<Line> {
    let header = format!("  {:TOKEN_COLUMNS$} {:14} shaped  total {:14} cut by", "token", " model", "  draw");
    let rows = trace.candidates.iter().map(|candidate| row(candidate, candidate.id == trace.chosen));
    [(Tone::Faint, header)].into_iter().chain(rows).collect()
}

/// What the rows leave out: the chosen token and the last kept one if they come later, and what moved any logit.
pub fn summary(trace: &Trace, vocabulary: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    if trace.drawn.rank > trace.candidates.len() {
        lines.extend([(Tone::Faint, format!("  … and at rank {}:", trace.drawn.rank)), row(&trace.drawn, true)]);
    }
    let last_kept = trace.around_cut.iter().find(|candidate| candidate.cut_by.is_none());
    if let Some(Candidate { bytes, rank, .. }) = last_kept.filter(|last| last.id != trace.chosen) {
        let token = cell(&visible(bytes), TOKEN_COLUMNS);
        lines.push((Tone::Faint, format!("  the last token kept is {}, at rank {rank}", token.trim_end())));
    }
    lines.extend(moves(trace));
    let cutting = trace.cutting_filters().into_iter();
    let cuts: Vec<_> =
        cutting.map(|filter| format!("{} leaves {}", visible(filter.name.as_bytes()), filter.kept)).collect();
    let text = format!("  entropy {:.2} nats, {} of {vocabulary} kept", trace.entropy, trace.kept);
    match cuts.join(", ") {
        cuts if cuts.is_empty() => lines.push((Tone::Plain, text)),
        cuts if text.len() + cuts.len() < 78 => lines.push((Tone::Plain, format!("{text}: {cuts}"))),
        cuts => {
            lines.push((Tone::Plain, text + ":"));
            let cuts = wrapped(cuts.split_inclusive(", ").map(str::trim_end), 78);
            lines.extend(cuts.iter().map(|line| (Tone::Plain, format!("  {}", cell(line, 78).trim_end()))));
        }
    }
    lines
}

/// A line for each bias or penalty that moved a candidate.
fn moves(trace: &Trace) -> Vec<Line> {
    let mut moved = BTreeMap::<_, Vec<_>>::new();
    for Candidate { lowered_by, raised_by, bytes, .. } in &trace.candidates {
        for (names, verb) in [(lowered_by, "lowered"), (raised_by, "raised")] {
            names.iter().for_each(|name| moved.entry((name, verb)).or_default().push(visible(bytes)));
        }
    }
    let line = |((name, verb), tokens): ((&String, _), Vec<_>)| {
        let text = format!("  {} {verb} {}", visible(name.as_bytes()), tokens.join(" "));
        (Tone::Faint, cell(&text, 80).trim_end().to_owned())
    };
    moved.into_iter().map(line).collect()
}

pub fn beams(extensions: &[Extension]) -> Vec<Line> {
    let header = format!("  {:>4}  {:30} {:TOKEN_COLUMNS$} {:>8}  fate", "from", "so far", "token", "sum");
    let mut kept = 1..;
    let row = |Extension { parent, sum, fate, before, bytes, .. }: &Extension| {
        let (mark, tone, fate) = match fate {
            Fate::Kept => ('>', Tone::Plain, format!("beam {}", kept.next().unwrap_or_default())),
            Fate::Finished => ('*', Tone::Chosen, "finished".into()),
            Fate::Dropped => (' ', Tone::Faint, "dropped".into()),
        };
        let (before, token) = (cell(&tail(before.as_bytes(), 30), 30), cell(&visible(bytes), TOKEN_COLUMNS));
        (tone, format!("{mark} {:>4}  {before} {token} {sum:>8.2}  {fate}", parent + 1))
    };
    [(Tone::Faint, header)].into_iter().chain(extensions.iter().map(row)).collect()
}
