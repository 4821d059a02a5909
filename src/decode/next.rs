//! The tokens that may come next.

use llguidance::toktrie::SimpleVob;

pub enum Next {
    Only(SimpleVob),
    AllBut(Vec<u32>),
}

impl Next {
    /// Sets the logits of all other tokens to minus infinity.
    pub fn apply(self, logits: &mut [f32]) {
        match self {
            Self::Only(allowed) => keep_only(&allowed, logits),
            Self::AllBut(banned) => banned.into_iter().for_each(|token| logits[token as usize] = f32::NEG_INFINITY),
        }
    }
}

fn keep_only(allowed: &SimpleVob, logits: &mut [f32]) {
    for (logits, &word) in logits.chunks_mut(u32::BITS as usize).zip(allowed.as_slice()) {
        match word {
            0 => logits.fill(f32::NEG_INFINITY),
            u32::MAX => {}
            _ => (0..)
                .zip(logits)
                .filter(|(bit, _)| word >> bit & 1 == 0)
                .for_each(|(_, logit)| *logit = f32::NEG_INFINITY),
        }
    }
}
