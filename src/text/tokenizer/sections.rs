//! Encodes a long text a section at a time, since the `tokenizers` crate takes 150 bytes of memory for each byte.
//!
//! ```text
//!  start                       cut         end
//!    |------------ window ------------------|
//!    |------ tokens kept ------|- overlap --|
//!                              |------------ next window ---- ...
//! ```
//!
//! A window's last tokens may be wrong, since it does not see what follows, so the overlap is encoded again with the
//! next. A cut is any border between two tokens from which the overlap, encoded by itself, gives the same tokens. That
//! needs no knowledge of words, and so works for any script.

use tokenizers::Encoding;

use crate::error::Result;

const WINDOW_BYTES: usize = 16 << 10;
const OVERLAP_BYTES: usize = 1 << 10;
/// What follows a run of white space can change all its tokens, so a window grows by up to this to see the run's end.
const LONGEST_BLANK_BYTES: usize = 64 << 10;
/// After this many borders have failed, a larger window is tried.
const CUTS_TRIED: usize = 16;

/// A section's tokens, with where each starts and ends in its bytes.
pub struct Section {
    pub ids: Vec<u32>,
    pub offsets: Vec<(usize, usize)>,
}

impl Section {
    /// Leaves out the tokens of the first `lead` bytes.
    pub fn of(encoding: &Encoding, lead: usize) -> Self {
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets()).skip_while(|(_, (start, _))| *start < lead);
        let (ids, offsets) =
            tokens.map(|(&id, &(start, end))| (id, (start.saturating_sub(lead), end.saturating_sub(lead)))).unzip();
        Self { ids, offsets }
    }
}

/// At least the first `wanted` tokens of `text`. `encode` is given a part of it, and whether that is its start.
pub fn encode_in_sections(
    text: &str,
    wanted: usize,
    encode: impl Fn(&str, bool) -> Result<Section>,
) -> Result<Vec<u32>> {
    let (mut tokens, mut start, mut size) = (Vec::new(), 0, WINDOW_BYTES);
    while start < text.len() && tokens.len() < wanted {
        let window = window(&text[start..], size);
        let Section { ids, offsets } = encode(window, start == 0)?;
        if start + window.len() == text.len() {
            tokens.extend(ids);
            break;
        }
        // Tokens that share a character share its offsets, and there is no cutting between those.
        let borders = (1..ids.len()).rev().filter(|&index| offsets[index].0 >= offsets[index - 1].1);
        let borders = borders.filter(|&index| (1..=size - OVERLAP_BYTES).contains(&offsets[index].0));
        let changes_nothing = |&index: &usize| {
            let overlap = window.get(offsets[index].0..).map(|overlap| encode(overlap, false));
            overlap.is_some_and(|overlap| overlap.is_ok_and(|overlap| overlap.ids == ids[index..]))
        };
        match borders.take(CUTS_TRIED).find(changes_nothing) {
            Some(index) => {
                tokens.extend(&ids[..index]);
                start += offsets[index].0;
                size = WINDOW_BYTES;
            }
            None => size *= 2,
        }
    }
    Ok(tokens)
}

fn window(text: &str, size: usize) -> &str {
    let end = text.ceil_char_boundary(size);
    let beyond = &text[end..text.ceil_char_boundary(end + LONGEST_BLANK_BYTES)];
    let blank = beyond.len() - beyond.trim_start().len();
    // The overlap goes on past the run, so that it holds the whole of whatever token comes next.
    let extra = if blank > 0 && blank < beyond.len() { blank + OVERLAP_BYTES / 4 } else { 0 };
    &text[..text.ceil_char_boundary(end + extra)]
}
