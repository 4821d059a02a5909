//! Turns tokens' bytes into text that is safe to show: whole characters, and nothing that may yet become a stop text.

use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct TextStream {
    stops: Arc<[String]>,
    text: String,
    /// The start of a character whose end has not come yet.
    partial: Vec<u8>,
    /// How much of `text` can no longer be part of a stop text.
    settled: usize,
    /// How much of `text` has been given out by `take_new`.
    taken: usize,
    /// Whether a leading space is still to be dropped. The first byte clears it.
    drops_space: bool,
}

impl TextStream {
    pub fn new(stops: &[String]) -> Self {
        Self { stops: stops.into(), text: String::new(), partial: Vec::new(), settled: 0, taken: 0, drops_space: false }
    }

    /// If `drops` is set, a space at the very start is left out.
    pub fn dropping_first_space(self, drops: bool) -> Self {
        Self { drops_space: drops, ..self }
    }

    pub fn without_stops(self) -> Self {
        Self { stops: Arc::default(), ..self }
    }

    /// Gives the stop text that these bytes complete, if any. The text then ends before it.
    pub fn push(&mut self, mut bytes: &[u8]) -> Option<String> {
        if !bytes.is_empty() && std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend(bytes);
        let last_invalid = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last_invalid).is_err_and(|why| why.error_len().is_none());
        let whole = self.partial.len() - if unfinished { last_invalid.len() } else { 0 };
        self.text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);

        let open = &self.text[self.settled..];
        let matches = self.stops.iter().filter_map(|stop| Some((open.find(stop)?, stop)));
        if let Some((at, stop)) = matches.min() {
            self.settled += at;
            self.text.truncate(self.settled);
            self.partial.clear();
            return Some(stop.clone());
        }
        let may_start_a_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&open[at..]));
        self.settled += open.char_indices().map(|(at, _)| at).find(may_start_a_stop).unwrap_or(open.len());
        None
    }

    pub fn would_stop(&self, bytes: &[u8]) -> bool {
        !self.stops.is_empty() && self.clone().push(bytes).is_some()
    }

    /// Settles whatever was held back. An unfinished character becomes U+FFFD.
    pub fn end(&mut self) {
        self.text.push_str(&String::from_utf8_lossy(&self.partial));
        self.partial.clear();
        self.settled = self.text.len();
    }

    /// The text that has settled since the last call.
    pub fn take_new(&mut self) -> &str {
        &self.text[std::mem::replace(&mut self.taken, self.settled)..self.settled]
    }

    pub fn text(&self) -> &str {
        &self.text[..self.settled]
    }
}
