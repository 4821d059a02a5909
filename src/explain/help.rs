//! What `?` shows in the interactive view.

use ratatui::style::Stylize;
use ratatui::text::Line;

use super::table::wrapped;
use super::words::TOKEN_GLOSSARY;

const TERM_COLUMNS: usize = 10;
const KEYS: [(&str, &str); 4] = [
    ("Space ←", "Draw the token marked >, and take the last one back."),
    ("↑ ↓ Enter", "Pick the token marked • by hand."),
    ("t k p m r", "Lower a setting in the row at the bottom. A capital raises it."),
    ("a s q", "Run or pause, take the next seed, and quit."),
];

/// The glossary and the keys, wrapped to this many columns.
pub fn lines(columns: usize) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for (term, meaning) in TOKEN_GLOSSARY.into_iter().chain(KEYS) {
        let mut term = Some(term);
        for text in wrapped(meaning.split(' '), columns.saturating_sub(TERM_COLUMNS)) {
            lines.push(Line::from_iter([
                format!("{:TERM_COLUMNS$}", term.take().unwrap_or_default()).bold(),
                text.into(),
            ]));
        }
    }
    lines
}
