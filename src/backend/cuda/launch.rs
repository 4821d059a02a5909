//! One launch of a kernel, and the kernels' arguments. Each struct mirrors one in `kernels/`, which explains it.

use bytemuck::{Pod, Zeroable};

use crate::backend::Activation;

/// A place in the device's memory. 0 is null.
pub type Address = u64;

/// How many threads a block of any kernel has.
pub const THREADS: usize = 256;

/// `MOST_CANDIDATES` in `candidates.cuh`.
const MOST_CANDIDATES: usize = 255;
const MOST_ARGUMENT_WORDS: usize = size_of::<Product>() / size_of::<u64>();

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Launch {
    pub kernel: &'static str,
    /// How many blocks it has in x and in y.
    pub grid: [u32; 2],
    pub arguments: [u64; MOST_ARGUMENT_WORDS],
    /// How much of `arguments` is in use.
    pub argument_bytes: usize,
}

impl Launch {
    pub fn new<T: Pod>(kernel: &'static str, grid: [usize; 2], arguments: T) -> Self {
        Self {
            kernel,
            grid: grid.map(|blocks| blocks as u32),
            arguments: words(arguments),
            argument_bytes: size_of::<T>(),
        }
    }

    /// The list of fused operations at the end of the arguments. Only products and `rowwise` have one.
    pub(super) fn row_operations(&mut self) -> &mut RowOperations {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.arguments);
        bytemuck::from_bytes_mut(&mut bytes[self.argument_bytes - size_of::<RowOperations>()..self.argument_bytes])
    }
}

/// The bytes of `value`, and then zeros.
fn words<T: Pod, const N: usize>(value: T) -> [u64; N] {
    let mut words = [0; N];
    bytemuck::cast_slice_mut(&mut words)[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    words
}

/// Declares structs with the layout of those in `kernels/`. `Pod` refuses one with hidden padding.
macro_rules! kernel_structs {
    ($($name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),+ }
    )+};
}

kernel_structs! {
    Columns { first: Address, stride: u32, count: u32 }
    Norm { gain: Address, bias: Address, epsilon: f32, size: u32 }
    RowPosition { blocks: Address, first_block: u32, position: u32 }
    CacheLayer { rows: Address, offset: u32, kv_heads: u32, head_size: u32, is_f16: u32 }
    BlockCopy { from: Address, to: Address }
    BlockCopies { copies: Address, pieces_per_block: u32, padding: u32 }

    Gather { from: Columns, indices: Address }
    Scale { factor: f32 }
    Multiply { factors: Columns }
    Add { y: Columns, factor: f32, padding: u32 }
    Rotate { cosines: Address, sines: Address, stride: u32, pairs: u32, head_size: u32, padding: u32 }
    SplitOutliers { outliers: Columns, centre: Address, channels: Address }
    RowOperation { kind: u64, x: Columns, operands: [u64; 4] }
    RowOperations { count: u64, list: [RowOperation; 6] }

    Product {
        weights: Address,
        multipliers: Address,
        bias: Address,
        norm: Norm,
        x: Columns,
        y: Columns,
        rows: u32,
        is_gated: u32,
        accumulates: u32,
        activation: u32,
        soft_cap: f32,
        padding: u32,
        finished_blocks: Address,
        fused: RowOperations,
    }
    Attention { cache: CacheLayer, queries: Columns, y: Columns, scale: f32, window: u32, is_one_segment: u32, padding: u32 }

    Candidate { token: u32, logit: f32 }
    Shortlist { demoted: Address, demoted_count: u32, count: u32 }
    Selection { logits: Columns, shortlists: Address, found: Address }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Candidates {
    pub count: u64,
    pub list: [Candidate; MOST_CANDIDATES],
}

/// The operands of one kind of `RowOperation`.
pub trait Operands: Pod {
    /// Its place in `RowOperation::Kind`.
    const KIND: u64;

    fn on(self, x: Columns) -> RowOperation {
        RowOperation { kind: Self::KIND, x, operands: words(self) }
    }
}

macro_rules! kinds {
    ($($operands:ident = $kind:literal),+) => {
        $(impl Operands for $operands { const KIND: u64 = $kind; })+
    };
}

kinds!(Gather = 0, Norm = 1, Scale = 2, Multiply = 3, Add = 4, Rotate = 5, CacheLayer = 6, SplitOutliers = 7);

impl RowOperations {
    /// False if there is no room.
    pub fn push(&mut self, operation: RowOperation) -> bool {
        let Some(free) = self.list.get_mut(self.count as usize) else { return false };
        *free = operation;
        self.count += 1;
        true
    }
}

pub fn activation_code(activation: Activation) -> u32 {
    match activation {
        Activation::Identity => 0,
        Activation::GeluTanh => 1,
        Activation::GeluErf => 2,
        Activation::GeluErfLibm => 3,
        Activation::Relu => 4,
        Activation::Silu => 5,
    }
}
