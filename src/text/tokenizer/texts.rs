//! A model's tokens by id, in one piece of memory.
//!
//! The `tokenizers` crate has them too, but fetching each from its scattered maps takes a fifth of the start-up time.

use std::ops::Range;

/// No model has more tokens, so a higher id is never asked for.
const MAX_IDS: usize = 1 << 22;

#[derive(Default)]
pub struct TokenTexts {
    all: String,
    places: Vec<Option<Range<u32>>>,
}

impl TokenTexts {
    pub fn of(tokens: &[(String, u32)]) -> Self {
        let count = tokens.iter().map(|&(_, id)| id as usize + 1).max().unwrap_or(0);
        let mut texts = Self { all: String::new(), places: vec![None; count.min(MAX_IDS)] };
        for (text, id) in tokens {
            if let Some(place) = texts.places.get_mut(*id as usize) {
                let start = texts.all.len() as u32;
                texts.all.push_str(text);
                *place = Some(start..texts.all.len() as u32);
            }
        }
        texts
    }

    pub fn get(&self, id: u32) -> Option<&str> {
        let place = self.places.get(id as usize)?.as_ref()?;
        Some(&self.all[place.start as usize..place.end as usize])
    }

    /// One more than the highest id.
    pub fn count(&self) -> usize {
        self.places.len()
    }
}
