//! The quantized types of GGUF files, and the one form into which all of them unpack.
//!
//! A row of weights is a sequence of *blocks* of 32. The types whose names end in `_K` or `_XS` store eight blocks
//! together as a *super-block*, with one f16 scale for all of them and a small integer multiplier for each part.

use std::array::from_fn;

use half::f16;

pub const BLOCK_WEIGHTS: usize = 32;
pub const SUPER_BLOCKS: usize = 8;

/// The levels of the IQ4 types. They lie closer together near zero, where most weights are.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quant {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
}

/// 32 weights. Each is `scale * level + floor`, where [`Quant::level`] gives the level of its code.
pub struct Block {
    pub codes: [u8; BLOCK_WEIGHTS],
    pub scale: Factor,
    pub floor: Factor,
}

/// A block's scale or its floor: `base` times a multiplier for each half of the block.
#[derive(Clone, Copy)]
pub struct Factor {
    pub base: f16,
    pub multipliers: [i8; 2],
}

impl Factor {
    const ZERO: Self = Self { base: f16::ZERO, multipliers: [0; 2] };

    /// The base is the first two of `bytes`.
    #[inline(always)]
    fn new(bytes: &[u8], multipliers: [i8; 2]) -> Self {
        Self { base: f16::from_le_bytes([bytes[0], bytes[1]]), multipliers }
    }

    #[inline(always)]
    fn plain(bytes: &[u8]) -> Self {
        Self::new(bytes, [1; 2])
    }

    #[inline(always)]
    fn of_half(self, half: usize) -> f32 {
        self.base.to_f32() * f32::from(self.multipliers[half])
    }
}

impl Quant {
    pub const ALL: [Self; 12] = {
        use Quant::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K, Iq4Nl, Iq4Xs]
    };

    #[inline(always)]
    const fn name_and_unit_bytes(self) -> (&'static str, usize) {
        match self {
            Self::Q8_0 => ("Q8_0", 34),
            Self::Q4_0 => ("Q4_0", 18),
            Self::Q4_1 => ("Q4_1", 20),
            Self::Q5_0 => ("Q5_0", 22),
            Self::Q5_1 => ("Q5_1", 24),
            Self::Q2K => ("Q2_K", 84),
            Self::Q3K => ("Q3_K", 110),
            Self::Q4K => ("Q4_K", 144),
            Self::Q5K => ("Q5_K", 176),
            Self::Q6K => ("Q6_K", 210),
            Self::Iq4Nl => ("IQ4_NL", 18),
            Self::Iq4Xs => ("IQ4_XS", 136),
        }
    }

    pub fn name(self) -> &'static str {
        self.name_and_unit_bytes().0
    }

    #[inline(always)]
    pub fn has_super_blocks(self) -> bool {
        matches!(self, Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K | Self::Iq4Xs)
    }

    #[inline(always)]
    pub fn has_floors(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q2K | Self::Q4K | Self::Q5K)
    }

    /// The weights in one *unit*, which is a super-block if the type has them and otherwise a block. A row has a whole
    /// number of units.
    #[inline(always)]
    pub fn unit_weights(self) -> usize {
        if self.has_super_blocks() { SUPER_BLOCKS * BLOCK_WEIGHTS } else { BLOCK_WEIGHTS }
    }

    #[inline(always)]
    pub fn unit_bytes(self) -> usize {
        self.name_and_unit_bytes().1
    }

    /// The code whose level is 0. `None` for the types that look their levels up.
    #[inline(always)]
    pub fn zero_code(self) -> Option<u8> {
        match self {
            Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K => Some(0),
            Self::Q4_0 => Some(8),
            Self::Q5_0 => Some(16),
            Self::Q2K | Self::Q3K | Self::Q6K => Some(32),
            Self::Q8_0 => Some(128),
            Self::Iq4Nl | Self::Iq4Xs => None,
        }
    }

    #[inline(always)]
    pub fn level(self, code: u8) -> f32 {
        match self.zero_code() {
            Some(zero) => f32::from(code) - f32::from(zero),
            None => IQ4_LEVELS[usize::from(code & 15)].into(),
        }
    }

    /// Block `index` of a sequence of units. The codes of Q2_K and Q3_K are widened to those of Q6_K.
    #[inline(always)]
    pub fn block(self, units: &[u8], index: usize) -> Block {
        let (unit, j) = if self.has_super_blocks() { (index / SUPER_BLOCKS, index % SUPER_BLOCKS) } else { (index, 0) };
        let unit = &units[unit * self.unit_bytes()..][..self.unit_bytes()];
        let (codes, scale, floor) = match self {
            // scale 2 | codes 32
            Self::Q8_0 => (bit_field(&unit[2..], 0, 255).map(|code| code ^ 128), Factor::plain(unit), Factor::ZERO),
            // scale 2 | nibbles 16
            Self::Q4_0 | Self::Iq4Nl => (nibbles(&unit[2..]), Factor::plain(unit), Factor::ZERO),
            // scale 2 | floor 2 | nibbles 16
            Self::Q4_1 => (nibbles(&unit[4..]), Factor::plain(unit), Factor::plain(&unit[2..])),
            // scale 2 | fifth bits 4 | nibbles 16
            Self::Q5_0 => (five_bits(&unit[2..]), Factor::plain(unit), Factor::ZERO),
            // scale 2 | floor 2 | fifth bits 4 | nibbles 16
            Self::Q5_1 => (five_bits(&unit[4..]), Factor::plain(unit), Factor::plain(&unit[2..])),
            // multipliers 16 | two-bit codes 64 | scale 2 | floor 2
            Self::Q2K => {
                let pairs = [unit[2 * j], unit[2 * j + 1]];
                (
                    bit_field(&unit[16 + j / 4 * 32..], j % 4 * 2, 3).map(|code| code + 32),
                    Factor::new(&unit[80..], pairs.map(|pair| (pair & 15) as i8)),
                    Factor::new(&unit[82..], pairs.map(|pair| -((pair >> 4) as i8))),
                )
            }
            // third bits 32 | two-bit codes 64 | multipliers 12 | scale 2
            Self::Q3K => {
                let codes = joined(bit_field(&unit[32 + j / 4 * 32..], j % 4 * 2, 3), bit_field(unit, j, 1), 2);
                let multiplier = |half: usize| {
                    let low = unit[96 + half % 8] >> (half / 8 * 4) & 15;
                    let high = unit[104 + half % 4] >> (half / 4 * 2) & 3;
                    (low | high << 4) as i8 - 32
                };
                let scale = Factor::new(&unit[108..], [2 * j, 2 * j + 1].map(multiplier));
                (codes.map(|code| code + 28), scale, Factor::ZERO)
            }
            // scale 2 | floor 2 | multipliers 12 | nibbles 128
            Self::Q4K => {
                let [scale, floor] = six_bit_factors(unit, j);
                (bit_field(&unit[16 + j / 2 * 32..], j % 2 * 4, 15), scale, floor)
            }
            // scale 2 | floor 2 | multipliers 12 | fifth bits 32 | nibbles 128
            Self::Q5K => {
                let [scale, floor] = six_bit_factors(unit, j);
                let low = bit_field(&unit[48 + j / 2 * 32..], j % 2 * 4, 15);
                (joined(low, bit_field(&unit[16..], j, 1), 4), scale, floor)
            }
            // nibbles 128 | high pairs of bits 64 | multipliers 16 | scale 2
            Self::Q6K => {
                let low = bit_field(&unit[j / 4 * 64 + j % 2 * 32..], j % 4 / 2 * 4, 15);
                let high = bit_field(&unit[128 + j / 4 * 32..], j % 4 * 2, 3);
                let multipliers = [unit[192 + 2 * j], unit[193 + 2 * j]].map(u8::cast_signed);
                (joined(low, high, 4), Factor::new(&unit[208..], multipliers), Factor::ZERO)
            }
            // scale 2 | the multipliers' high bits 2 | their low bits 4 | nibbles 128
            Self::Iq4Xs => {
                let low = unit[4 + j / 2] >> (j % 2 * 4) & 15;
                let high = unit[2 + j / 4] >> (j % 4 * 2) & 3;
                (nibbles(&unit[8 + 16 * j..]), Factor::new(unit, [(low | high << 4) as i8 - 32; 2]), Factor::ZERO)
            }
        };
        Block { codes, scale, floor }
    }

    /// Fills `into` with the weights of `units` from index `start` on.
    pub fn widen(self, units: &[u8], mut start: usize, mut into: &mut [f32]) {
        const HALF: usize = BLOCK_WEIGHTS / 2;
        while !into.is_empty() {
            let Block { codes, scale, floor } = self.block(units, start / BLOCK_WEIGHTS);
            for half in start % BLOCK_WEIGHTS / HALF..2 {
                let (now, later) = into.split_at_mut(into.len().min(HALF - start % HALF));
                let (scale, floor) = (scale.of_half(half), floor.of_half(half));
                for (weight, &code) in now.iter_mut().zip(&codes[start % BLOCK_WEIGHTS..]) {
                    *weight = scale * self.level(code) + floor;
                }
                start += now.len();
                into = later;
            }
        }
    }
}

/// The same bits of each of 32 bytes.
#[inline(always)]
fn bit_field(bytes: &[u8], shift: usize, mask: u8) -> [u8; BLOCK_WEIGHTS] {
    let mut codes = *bytes.first_chunk().expect("a unit has these bytes");
    for code in &mut codes {
        *code = *code >> shift & mask;
    }
    codes
}

/// The low halves of 16 bytes, and then their high halves.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; BLOCK_WEIGHTS] {
    let bytes: &[u8; 16] = bytes.first_chunk().expect("a unit has these bytes");
    bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
}

/// A word of fifth bits, and then nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; BLOCK_WEIGHTS] {
    const ONES: u64 = u64::MAX / 255;
    // The byte is copied eight times, each copy keeps another of its bits, and a carry brings that bit to the top.
    let spread = |byte: u8| (((u64::from(byte) * ONES) & 0x8040_2010_0804_0201) + 127 * ONES) >> 7 & ONES;
    let fifth_bits: [[u8; 8]; 4] = from_fn(|byte| spread(bytes[byte]).to_le_bytes());
    joined(nibbles(&bytes[4..]), bytemuck::cast(fifth_bits), 4)
}

#[inline(always)]
fn joined(mut low: [u8; BLOCK_WEIGHTS], high: [u8; BLOCK_WEIGHTS], low_bits: usize) -> [u8; BLOCK_WEIGHTS] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}

/// The scale and the floor of block `j` of Q4_K or Q5_K. Sixteen multipliers of six bits share twelve bytes.
#[inline(always)]
fn six_bit_factors(unit: &[u8], j: usize) -> [Factor; 2] {
    let bytes = &unit[4..16];
    let (scale, floor) = match j {
        0..4 => (bytes[j] & 63, bytes[j + 4] & 63),
        _ => (bytes[j + 4] & 15 | bytes[j - 4] >> 6 << 4, bytes[j + 4] >> 4 | bytes[j] >> 6 << 4),
    };
    [Factor::new(unit, [scale as i8; 2]), Factor::new(&unit[2..], [-(floor as i8); 2])]
}
