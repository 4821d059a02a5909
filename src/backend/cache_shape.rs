//! How the keys and values of a model's layers are laid out in blocks.
//!
//! Layers with the same window form groups of one size. A block has a *lane* for each layer of a group, so any block can
//! serve any group. Gemma 3 270M has one group of three layers without a window, and five groups of three with one.
//!
//! A running state lies in the same blocks, as f32. Its recurrent layers take the lanes in turn, and in each lane they
//! follow one another, across the ends of blocks:
//!
//! ```text
//!            block 0         block 1         block 2
//!  lane 0  │ layer 0 ······┊··· layer 2 ···┊······        │
//!  lane 1  │ layer 1 ······┊··· layer 3 ···┊······        │
//! ```

use std::ops::Range;

use crate::kv::{BLOCK_TOKENS, LayerGroups, Window};

/// The type in which keys and values are cached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KvFormat {
    #[default]
    F32,
    F16,
}

impl KvFormat {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
        }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
        }
    }
}

/// What one layer stores.
#[derive(Debug, Clone, Copy)]
pub struct KvShape {
    pub kv_heads: usize,
    pub head_size: usize,
    pub window: Window,
}

impl KvShape {
    /// The keys' and the values' together, for one token.
    pub fn elements(&self) -> usize {
        2 * self.kv_heads * self.head_size
    }
}

/// One layer's part of the cache.
#[derive(Debug, Clone, Copy)]
pub struct CacheLayer {
    pub shape: KvShape,
    pub group: usize,
    pub lane: usize,
}

/// One recurrent layer's part of a state.
#[derive(Debug, Clone)]
pub struct StateLayer {
    pub lane: usize,
    /// Its values among all that the state's blocks have in that lane. Both ends are multiples of a lane's elements.
    pub values: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct CacheShape {
    pub kv: KvFormat,
    /// One for each layer that stores keys and values, in order.
    pub layers: Vec<CacheLayer>,
    /// One for each recurrent layer, in order.
    pub state_layers: Vec<StateLayer>,
    pub groups: LayerGroups,
    /// How many layers a block has room for.
    pub lanes: usize,
}

impl CacheShape {
    /// There must be at least one layer. `longrope_switch` is [`LayerGroups::longrope_switch`].
    pub fn new(shapes: &[KvShape], kv: KvFormat, longrope_switch: Option<usize>) -> Self {
        let lanes = group_size(shapes);
        let mut groups: Vec<(Window, usize)> = Vec::new();
        let place = |&shape: &KvShape| {
            let with_room = groups.iter().position(|&(window, filled)| window == shape.window && filled < lanes);
            let group = with_room.unwrap_or_else(|| {
                groups.push((shape.window, 0));
                groups.len() - 1
            });
            groups[group].1 += 1;
            CacheLayer { shape, group, lane: groups[group].1 - 1 }
        };
        let layers = shapes.iter().map(place).collect();
        let windows = groups.into_iter().map(|(window, _)| window).collect();
        let groups = LayerGroups { windows, longrope_switch, state_blocks: 0 };
        Self { kv, layers, state_layers: Vec::new(), groups, lanes }
    }

    /// Adds recurrent layers, each of which keeps so many values.
    pub fn with_states(mut self, sizes: impl IntoIterator<Item = usize>) -> Self {
        let mut filled = vec![0; self.lanes];
        for (size, lane) in sizes.into_iter().zip((0..self.lanes).cycle()) {
            let start = filled[lane];
            filled[lane] += size.next_multiple_of(self.lane_elements());
            self.state_layers.push(StateLayer { lane, values: start..filled[lane] });
        }
        self.groups.state_blocks = filled.into_iter().max().unwrap_or(0).div_ceil(self.state_values_per_lane());
        self
    }

    /// How many values of a state one block has in one lane.
    pub fn state_values_per_lane(&self) -> usize {
        BLOCK_TOKENS * self.lane_elements() * self.kv.bytes() / size_of::<f32>()
    }

    pub fn bytes_per_state(&self) -> usize {
        self.groups.state_blocks * self.bytes_per_block()
    }

    /// What a token takes while it is within every window.
    pub fn bytes_per_token(&self) -> usize {
        self.groups.windows.len() * self.bytes_per_block() / BLOCK_TOKENS
    }

    pub fn bytes_per_block(&self) -> usize {
        BLOCK_TOKENS * self.lanes * self.lane_elements() * self.kv.bytes()
    }

    /// A lane has room for the widest layer.
    pub fn lane_elements(&self) -> usize {
        self.layers.iter().map(|layer| layer.shape.elements()).max().unwrap_or(0)
    }
}

/// The largest groups that leave few lanes empty, since each group is more to keep track of in every step.
fn group_size(shapes: &[KvShape]) -> usize {
    let mut windows: Vec<_> = shapes.iter().map(|shape| shape.window).collect();
    windows.sort_unstable();
    let counts: Vec<_> = windows.chunk_by(PartialEq::eq).map(<[_]>::len).collect();
    let wastes_little = |&size: &usize| counts.iter().all(|count| count.next_multiple_of(size) - count <= count / 8);
    (1..=shapes.len()).rfind(|size| counts.iter().all(|count| count >= size) && wastes_little(size)).unwrap_or(1)
}
