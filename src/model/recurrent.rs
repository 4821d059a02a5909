//! The description of a mixer that keeps a running state. [`Recurrence`] has its maths.

use super::weights::{Linear, Norm};
use crate::backend::{Activation, DeltaHeads, Recurrence};

#[derive(Clone)]
pub struct Recurrent<L = Linear, R = Rule> {
    pub input: L,
    /// Gives each token's rates of forgetting and of learning, if the rule has those.
    pub rates: Option<L>,
    pub rule: R,
}

/// How a token changes the state.
#[derive(Clone)]
pub enum Rule {
    ShortConvolution(Convolution),
    GatedDelta {
        heads: DeltaHeads,
        convolution: Convolution,
        activation: Activation,
        /// The whole names of two tensors with a number for each head.
        log_decay_rates: &'static str,
        step_biases: &'static str,
        norm: Norm,
    },
}

/// It takes each channel alone.
#[derive(Clone, Copy)]
pub struct Convolution {
    pub name: &'static str,
    pub channels: usize,
    /// How many tokens it sees. There are at least two.
    pub taps: usize,
    pub has_bias: bool,
}

impl Convolution {
    fn parameters(&self) -> usize {
        self.channels * (self.taps + usize::from(self.has_bias))
    }
}

impl Rule {
    pub fn state_size(&self) -> usize {
        match self {
            Self::ShortConvolution(own) => Recurrence::short_convolution_state(own.channels, own.taps),
            Self::GatedDelta { heads, convolution, .. } => heads.values * heads.state_of_one(convolution.taps),
        }
    }
}

impl Recurrent {
    pub fn parameters(&self) -> usize {
        let of_rule = match &self.rule {
            Rule::ShortConvolution(convolution) => convolution.parameters(),
            Rule::GatedDelta { heads, convolution, norm, .. } => {
                convolution.parameters() + 2 * heads.values + norm.parameters()
            }
        };
        self.input.parameters() + self.rates.as_ref().map_or(0, Linear::parameters) + of_rule
    }
}
