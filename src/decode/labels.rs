//! A fixed set of answers, and how the probabilities of their spellings add up to theirs.

use std::ops::Range;

use crate::error::{Result, fail};

const MAX_LABELS: usize = 1024;
const MAX_LABEL_BYTES: usize = 256;

#[derive(Debug)]
pub struct LabelSet {
    pub names: Vec<String>,
    /// Sorted by their tokens, so those with a common start lie together. No two have the same tokens.
    pub spellings: Vec<Spelling>,
    /// The runs of tokens that the model must read after the prompt to have predicted every token of every spelling.
    /// They are sorted, and none is the start of another. If every spelling is one token, the only run is empty.
    pub paths: Vec<Vec<u32>>,
}

/// One way in which the model may write a label.
#[derive(Debug)]
pub struct Spelling {
    pub tokens: Vec<u32>,
    /// The index of its label in [`LabelSet::names`].
    label: usize,
}

impl LabelSet {
    /// Refuses names that cannot be labels of any model.
    pub fn check_names(names: &[String]) -> Result<()> {
        if !(2..=MAX_LABELS).contains(&names.len()) {
            fail!(Settings, "`labels` needs from 2 to {MAX_LABELS} labels, such as yes,no, and has {}", names.len());
        }
        for (index, name) in names.iter().enumerate() {
            if name.trim().is_empty() {
                fail!(Settings, "`labels` has an empty label; leave it out");
            }
            if name.len() > MAX_LABEL_BYTES {
                fail!(Settings, "`labels` has a label that is longer than the limit of {MAX_LABEL_BYTES} bytes");
            }
            if names[..index].contains(name) {
                fail!(Settings, "`labels` has {name:?} twice; leave one out");
            }
        }
        Ok(())
    }

    /// `encode` gives the tokens of a text that follows a prompt.
    pub fn new(names: Vec<String>, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Self> {
        Self::check_names(&names)?;
        // The typed forms come first, so that with the labels "a" and "A", the spelling "A" counts for the second.
        let typed = names.iter().cloned().enumerate();
        let capitalised = names.iter().map(|name| capitalise(name)).enumerate();
        let mut spellings = Vec::new();
        for (label, text) in typed.chain(capitalised) {
            spellings.push(Spelling { tokens: encode(&format!(" {text}"))?, label });
            spellings.push(Spelling { tokens: encode(&text)?, label });
        }
        spellings.retain(|spelling| !spelling.tokens.is_empty());
        spellings.sort_by(|a, b| a.tokens.cmp(&b.tokens));
        spellings.dedup_by(|later, first| later.tokens == first.tokens);
        if let Some(lost) = (0..names.len()).find(|&label| spellings.iter().all(|spelling| spelling.label != label)) {
            fail!(Settings, "the model cannot tell {:?} from the other `labels`; reword it", names[lost]);
        }

        // No token follows a spelling's last one, so the model need not read that.
        let mut paths: Vec<_> = spellings.iter().map(|one| one.tokens[..one.tokens.len() - 1].to_vec()).collect();
        paths.sort_unstable_by(|a, b| b.cmp(a));
        paths.dedup_by(|shorter, longer| longer.starts_with(shorter));
        paths.reverse();
        Ok(Self { names, spellings, paths })
    }

    /// How many tokens the longest spelling has.
    pub fn longest(&self) -> usize {
        self.spellings.iter().map(|spelling| spelling.tokens.len()).max().unwrap_or(0)
    }

    /// The spellings that begin with `start` and go on after it.
    pub fn extensions_of(&self, start: &[u32]) -> Range<usize> {
        let first = self.spellings.partition_point(|spelling| spelling.tokens[..] <= *start);
        first..first + self.spellings[first..].partition_point(|spelling| spelling.tokens.starts_with(start))
    }

    /// From each spelling's log-probability, gives each label's share, and the probability of all the labels together.
    ///
    /// The probability of "good" includes that of "good enough", so a spelling gives up what the longer ones that begin
    /// with its tokens have.
    pub fn shares(&self, logprobs: &[f64]) -> (Vec<f64>, f64) {
        // Relative to the best, the shares exist even if every probability is too small for a float.
        let best = logprobs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let mut own: Vec<_> = logprobs.iter().map(|logprob| libm::exp(logprob - best)).collect();
        for (index, spelling) in self.spellings.iter().enumerate().rev() {
            let longer: f64 = own[self.extensions_of(&spelling.tokens)].iter().sum();
            own[index] = (own[index] - longer).max(0.0);
        }
        let mut sums = vec![0.0; self.names.len()];
        self.spellings.iter().zip(own).for_each(|(spelling, own)| sums[spelling.label] += own);
        let total: f64 = sums.iter().sum();
        (sums.iter().map(|sum| sum / total).collect(), (total * libm::exp(best)).min(1.0))
    }
}

fn capitalise(name: &str) -> String {
    let (first, rest) = name.split_at(name.ceil_char_boundary(1));
    first.to_uppercase() + rest
}
