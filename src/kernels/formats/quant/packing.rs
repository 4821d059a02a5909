//! How the codes of one block of 16 outputs share their bytes.
//!
//! A *line* has four bytes for each output, and so would hold one quad of eight-bit codes. Narrower codes take the low
//! bits of the lines, and the quads that are left over are pieced together from the bits above. For six bits:
//!
//! ```text
//!  bit      7 6   5 4 3 2 1 0
//! line 0  │ 3 3 │ 0 0 0 0 0 0 │
//! line 1  │ 3 3 │ 1 1 1 1 1 1 │      Each digit is the quad that the bit belongs to.
//! line 2  │ 3 3 │ 2 2 2 2 2 2 │      Three more lines hold quads 4 to 7.
//! ```

use crate::kernels::simd::{Codes, Dot, QUADS};
use crate::quant::{BLOCK_WEIGHTS, IQ4_LEVELS};

/// Some bits of a quad's codes: its line, how far to shift that right, and the bits to keep of each byte.
type Piece = (usize, u32, u8);
const NONE: Piece = (0, 0, 0);

/// What the codes are multiplied as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Levels {
    /// Codes of up to six bits, less this number. Their products are summed in 16 bits where that is faster.
    Small { centre: u8 },
    /// Codes of eight bits, less 128.
    Bytes,
    /// Indices into [`IQ4_LEVELS`].
    Table,
}

pub trait Packing {
    const LEVELS: Levels;
    /// How many scales a block has: one, or one for each half.
    const RUNS: usize = 1;
    const LINES: usize;
    const PIECES: [[Piece; 3]; QUADS];

    /// The form for many rows, in which each quad has a line of its own.
    type Wide: Packing;

    /// Adds one output's codes to `lines`, which start as zero.
    #[inline(always)]
    fn encode(codes: [u8; BLOCK_WEIGHTS], lane: usize, lines: &mut [Codes]) {
        let mut words = [0; QUADS];
        for (pieces, &quad) in Self::PIECES.iter().zip(codes.as_chunks().0) {
            for &(line, shift, mask) in pieces {
                words[line] |= (u32::from_le_bytes(quad) & u32::from_le_bytes([mask; 4])) << shift;
            }
        }
        for (line, word) in lines[..Self::LINES].iter_mut().zip(words) {
            line[lane] = word;
        }
    }

    fn decode(lines: &[Codes], lane: usize) -> [u8; BLOCK_WEIGHTS] {
        let piece = |(line, shift, mask): Piece| lines[line][lane] >> shift & u32::from_le_bytes([mask; 4]);
        bytemuck::cast(Self::PIECES.map(|pieces| pieces.into_iter().map(piece).sum::<u32>().to_le_bytes()))
    }

    /// One quad's codes, each in a byte.
    #[inline(always)]
    fn load_quad<D: Dot>(d: D, lines: &[Codes], quad: usize) -> D::Ints {
        let [first, second, third] = Self::PIECES[quad];
        let mut codes = d.load_bits(&lines[first.0], first.1, first.2);
        if second.2 != 0 {
            codes = d.add_ints(codes, d.load_bits(&lines[second.0], second.1, second.2));
        }
        if third.2 != 0 {
            codes = d.add_ints(codes, d.load_bits(&lines[third.0], third.1, third.2));
        }
        codes
    }

    /// One quad's line in the wide form.
    #[inline(always)]
    fn widen_quad<D: Dot>(d: D, lines: &[Codes], quad: usize, into: &mut Codes) {
        const TABLE: [u8; 16] = {
            let mut table = [0; 16];
            let mut code = 0;
            while code < 16 {
                table[code] = IQ4_LEVELS[code].cast_unsigned() ^ 128;
                code += 1;
            }
            table
        };
        let mut codes = Self::load_quad(d, lines, quad);
        if const { matches!(Self::LEVELS, Levels::Table) } {
            codes = d.look_up(codes, &TABLE);
        }
        d.store_ints(codes, bytemuck::cast_mut(into));
    }
}

const fn whole(line: usize, shift: u32, mask: u8) -> [Piece; 3] {
    [(line, shift, mask), NONE, NONE]
}

const NIBBLES: [[Piece; 3]; QUADS] = [
    whole(0, 0, 15),
    whole(0, 4, 15),
    whole(1, 0, 15),
    whole(1, 4, 15),
    whole(2, 0, 15),
    whole(2, 4, 15),
    whole(3, 0, 15),
    whole(3, 4, 15),
];

const WHOLE_LINES: [[Piece; 3]; QUADS] = [
    whole(0, 0, 255),
    whole(1, 0, 255),
    whole(2, 0, 255),
    whole(3, 0, 255),
    whole(4, 0, 255),
    whole(5, 0, 255),
    whole(6, 0, 255),
    whole(7, 0, 255),
];

pub struct FourBits;
pub struct FiveBits;
pub struct SixBits;
pub struct EightBits;
pub struct FourBitIndices;
/// The codes of `P`, each in a byte of its own.
pub struct Unpacked<P>(P);

impl Packing for FourBits {
    const LEVELS: Levels = Levels::Small { centre: 0 };
    const LINES: usize = 4;
    const PIECES: [[Piece; 3]; QUADS] = NIBBLES;
    type Wide = Unpacked<Self>;
}

impl Packing for FiveBits {
    const LEVELS: Levels = Levels::Small { centre: 16 };
    const LINES: usize = 5;
    const PIECES: [[Piece; 3]; QUADS] = [
        whole(0, 0, 31),
        whole(1, 0, 31),
        whole(2, 0, 31),
        whole(3, 0, 31),
        whole(4, 0, 31),
        [(0, 5, 0b111), (1, 3, 0b11000), NONE],
        [(2, 5, 0b111), (3, 3, 0b11000), NONE],
        [(4, 5, 0b111), (1, 2, 0b01000), (3, 1, 0b10000)],
    ];
    type Wide = Unpacked<Self>;
}

impl Packing for SixBits {
    const LEVELS: Levels = Levels::Small { centre: 32 };
    const RUNS: usize = 2;
    const LINES: usize = 6;
    const PIECES: [[Piece; 3]; QUADS] = [
        whole(0, 0, 63),
        whole(1, 0, 63),
        whole(2, 0, 63),
        [(0, 6, 0b11), (1, 4, 0b1100), (2, 2, 0b110000)],
        whole(3, 0, 63),
        whole(4, 0, 63),
        whole(5, 0, 63),
        [(3, 6, 0b11), (4, 4, 0b1100), (5, 2, 0b110000)],
    ];
    type Wide = Unpacked<Self>;
}

impl Packing for EightBits {
    const LEVELS: Levels = Levels::Bytes;
    const LINES: usize = QUADS;
    const PIECES: [[Piece; 3]; QUADS] = WHOLE_LINES;
    type Wide = Self;
}

impl Packing for FourBitIndices {
    const LEVELS: Levels = Levels::Table;
    const LINES: usize = 4;
    const PIECES: [[Piece; 3]; QUADS] = NIBBLES;
    type Wide = EightBits;
}

impl<P: Packing> Packing for Unpacked<P> {
    const LEVELS: Levels = P::LEVELS;
    const RUNS: usize = P::RUNS;
    const LINES: usize = QUADS;
    const PIECES: [[Piece; 3]; QUADS] = WHOLE_LINES;
    type Wide = Self;
}

/// Runs the body with `P` as the packing of a [`Quant`](crate::quant::Quant).
macro_rules! with_packing {
    ($quant:expr, |$alias:ident| $body:expr) => {
        with_packing!(@ $quant, $alias, $body,
            Q4_0 Q4_1 Q4K => FourBits, Q5_0 Q5_1 Q5K => FiveBits, Q2K Q3K Q6K => SixBits, Q8_0 => EightBits,
            Iq4Nl Iq4Xs => FourBitIndices)
    };
    (@ $quant:expr, $alias:ident, $body:expr, $($($variant:ident)+ => $type:ident),+) => {
        match $quant {
            $($($crate::quant::Quant::$variant)|+ => {
                type $alias = $crate::kernels::formats::quant::packing::$type;
                $body
            })+
        }
    };
}

pub(in crate::kernels) use with_packing;
