//! Groups of layers. A block holds the keys and values of one group, so that a group with a sliding window can give its
//! old blocks back while the others keep theirs.
//!
//! ```text
//!  position     0    32   64   96   128  160
//!  no window    │ ██ │ ██ │ ██ │ ██ │ ██ │ █  │
//!  window of 64 │    │    │    │ ██ │ ██ │ █  │
//! ```

use super::state::STATES_PER_SEQUENCE;
use super::{BLOCK_TOKENS, blocks_for};

/// How many positions a token attends to, its own included. `None` if it attends to all.
pub type Window = Option<usize>;

/// The first position that the token at `position` attends to.
pub fn first_visible(window: Window, position: usize) -> usize {
    window.map_or(0, |tokens| (position + 1).saturating_sub(tokens))
}

/// The first block that a sequence keeps once it has `cached` tokens. It keeps enough to go on from the start of its last
/// block, because that is where the prefix cache can find it again.
pub(super) fn first_kept(window: Window, cached: usize) -> usize {
    first_visible(window, cached - cached % BLOCK_TOKENS) / BLOCK_TOKENS
}

/// The most blocks of one group that a sequence needs at once, if it grows by one block's tokens in a step: the window
/// before its last block, that block, and the one that it grows into.
pub(super) fn most_held(window: Window) -> usize {
    window.map_or(usize::MAX, |tokens| blocks_for(tokens - 1) + 2)
}

/// What the bookkeeping of blocks must know of a model.
#[derive(Debug, Clone)]
pub struct LayerGroups {
    /// One for each group.
    pub windows: Vec<Window>,
    /// LongRoPE gives a sequence of more tokens than this other keys, at all of its positions.
    pub longrope_switch: Option<usize>,
    /// How many blocks one [running state](super::state) takes. It is 0 for a model without recurrent layers.
    pub state_blocks: usize,
}

impl LayerGroups {
    pub fn have_a_window(&self) -> bool {
        self.windows.iter().any(Option::is_some)
    }

    pub fn have_a_state(&self) -> bool {
        self.state_blocks > 0
    }

    /// Whether a sequence holds all that it takes to go on from any of its earlier tokens.
    pub fn can_be_cut_anywhere(&self) -> bool {
        !self.have_a_window() && !self.have_a_state()
    }

    /// The most blocks that one sequence needs on its way to this length.
    pub fn blocks_for(&self, tokens: usize) -> usize {
        let of_keys: usize = self.windows.iter().map(|&window| blocks_for(tokens).min(most_held(window))).sum();
        of_keys + STATES_PER_SEQUENCE * self.state_blocks
    }
}
