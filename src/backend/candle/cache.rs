//! The paged KV cache on a device, and attention over it.
//!
//! A layer is one tensor `[2 kv_heads, slots, head_size]`, keys first, in which block `b` is the slots from `32 b` on.
//! New entries are scattered into it in place, and attention gathers the blocks that it needs.
//!
//! A gathered block also has slots that a query must not see: later tokens, and whatever the block's last owner left.
//! A NaN in one of them must not spread, but it survives both adding minus infinity and multiplying by zero. So a
//! hidden slot's score is replaced, and the cache holds only finite values: a bad value is stored as a NaN in its key.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::ops::softmax_last_dim;

use crate::backend::{Attention, AttentionShape, KvFormat};
use crate::kv::{BLOCK_TOKENS, BlockCopy, BlockId, blocks_for};
use crate::step::{Span, Step};

/// Bounds the memory that gathering takes.
const MOST_GATHERED_BLOCKS: usize = 1024;

pub struct Cache {
    pub shape: AttentionShape,
    device: Device,
    most_blocks: usize,
    blocks: usize,
    layers: Vec<Tensor>,
    /// Where this step's keys and values go.
    new_slots: Option<Tensor>,
    /// Zero and minus infinity, which stay on the device so that no layer has to upload them.
    constants: Option<[Tensor; 2]>,
    /// The rows that the last layer attended for, and their groups. The next usually has the same.
    planned: (Vec<usize>, Vec<Group>),
}

/// Neighbouring sequences with equally many queries, padded to one length so that they share each launch.
struct Group {
    sequences: usize,
    /// Of all its sequences.
    queries: usize,
    blocks: Tensor,
    /// `[1, queries, 1, padded length]`: 1 where a query may look, and 0 elsewhere.
    mask: Tensor,
}

impl Cache {
    pub fn new(shape: AttentionShape, most_blocks: usize, device: &Device) -> Self {
        let (device, planned) = (device.clone(), Default::default());
        Self { shape, device, most_blocks, blocks: 0, layers: Vec::new(), new_slots: None, constants: None, planned }
    }

    pub fn prepare(&mut self, step: &Step) -> Result<()> {
        self.grow(step.spans.iter().flat_map(|span| &span.blocks).max().map_or(0, |highest| highest + 1))?;
        if self.constants.is_none() {
            self.constants = Some([Tensor::new(0f32, &self.device)?, Tensor::new(f32::NEG_INFINITY, &self.device)?]);
        }
        if !step.copies.is_empty() {
            let slots = |block: fn(&BlockCopy) -> BlockId| {
                step.copies.iter().flat_map(move |copy| (0..copy.tokens).map(move |at| block(copy) * BLOCK_TOKENS + at))
            };
            let (from, to) = (ids(slots(|copy| copy.from), &self.device)?, self.scatter_ids(slots(|copy| copy.to))?);
            self.layers.iter().try_for_each(|layer| layer.scatter_set(&to, &layer.index_select(&from, 1)?, 1))?;
        }
        let slots = step.spans.iter().flat_map(|span| {
            let slot = |position: usize| span.blocks[position / BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS;
            (span.start..span.start + span.rows.len()).map(slot)
        });
        (self.new_slots, self.planned) = (Some(self.scatter_ids(slots)?), Default::default());
        Ok(())
    }

    /// Doubles, so that all the copying costs no more than writing did.
    fn grow(&mut self, needed: usize) -> Result<()> {
        if needed <= self.blocks {
            return Ok(());
        }
        let AttentionShape { layers, kv_heads, head_size, .. } = self.shape;
        // candle's GPU kernels count a tensor's elements in 32 bits.
        let addressable = i32::MAX as usize / (2 * kv_heads * BLOCK_TOKENS * head_size);
        if needed > addressable {
            bail!("a layer's KV cache may hold {} tokens; lower `cache_size`", addressable * BLOCK_TOKENS);
        }
        self.blocks = (2 * self.blocks).min(self.most_blocks).min(addressable).max(needed);
        for index in 0..layers {
            let larger =
                exact_zeros((2 * kv_heads, self.blocks * BLOCK_TOKENS, head_size).into(), self.shape.kv, &self.device)?;
            match self.layers.get_mut(index) {
                Some(layer) => larger.slice_set(&std::mem::replace(layer, larger.clone()), 1, 0)?,
                None => self.layers.push(larger),
            }
            // Metal frees the smaller layer only now. Otherwise the old cache and the new would be held together.
            self.device.synchronize()?;
        }
        Ok(())
    }

    /// A scatter takes an index for every element, and on a GPU they must be contiguous.
    fn scatter_ids(&self, slots: impl Iterator<Item = usize>) -> Result<Tensor> {
        let slots = ids(slots, &self.device)?;
        let shape = (2 * self.shape.kv_heads, slots.elem_count(), self.shape.head_size);
        slots.reshape((1, (), 1))?.broadcast_as(shape)?.contiguous()
    }

    pub fn store(&self, layer: usize, qkv: &Tensor) -> Result<()> {
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        let Some((slots, [zero, _])) = self.new_slots.as_ref().zip(self.constants.as_ref()) else {
            bail!("the cache was not prepared")
        };
        let by_head = qkv.reshape((qkv.dim(0)?, (), head_size))?.transpose(0, 1)?;
        let keys = by_head.narrow(0, heads, kv_heads)?;
        let values = by_head.narrow(0, heads + kv_heads, kv_heads)?;
        let zeros = zero.broadcast_as(values.shape())?;
        // Zero where a value is finite, and NaN elsewhere.
        let flaws = values.sub(&values)?;
        let finite_values = flaws.eq(&zeros)?.where_cond(&values, &zeros)?;
        let mut entries = Tensor::cat(&[keys.add(&flaws)?, finite_values], 0)?;
        if self.shape.kv == KvFormat::F16 {
            // An entry beyond the range of f16 becomes its largest. A clamp may drop a NaN, so that is added back.
            let largest = half::f16::MAX.to_f32();
            entries = entries.clamp(-largest, largest)?.add(&entries.sub(&entries)?)?.to_dtype(DType::F16)?;
        }
        self.layers[layer].scatter_set(slots, &entries, 1)
    }

    /// `qkv` has only the wanted rows, and there is at least one.
    pub fn attend(&mut self, Attention { step, layer, scale, rows }: Attention, qkv: &Tensor) -> Result<Tensor> {
        if self.planned.0 != rows {
            self.planned = (rows.to_vec(), plan(step, rows, &self.device)?);
        }
        let AttentionShape { heads, kv_heads, head_size, .. } = self.shape;
        let Some([_, minus_infinity]) = &self.constants else { bail!("the cache was not prepared") };
        let all_queries = (qkv.narrow(1, 0, heads * head_size)? * f64::from(scale))?;
        let by_block = self.layers[layer].reshape((2 * kv_heads, self.blocks, BLOCK_TOKENS * head_size))?;
        let (mut results, mut first) = (Vec::new(), 0);
        for &Group { sequences, queries, ref blocks, ref mask } in &self.planned.1 {
            let (batch, length) = (kv_heads * sequences, mask.dim(3)?);
            let gathered =
                by_block.index_select(blocks, 1)?.to_dtype(DType::F32)?.reshape((2, batch, length, head_size))?;
            // The heads that share keys and values count as more queries of one head.
            let q = all_queries.narrow(0, first, queries)?.reshape((queries, kv_heads, ()))?.transpose(0, 1)?;
            let scores = q.reshape((batch, (), head_size))?.matmul(&gathered.get(0)?.t()?)?;
            let scores = scores.reshape((kv_heads, queries, (), length))?;
            let hidden = minus_infinity.broadcast_as(scores.shape())?;
            let weights = softmax_last_dim(&mask.broadcast_as(scores.shape())?.where_cond(&scores, &hidden)?)?;
            let mixed = weights.reshape((batch, (), length))?.matmul(&gathered.get(1)?)?;
            results.push(mixed.reshape((kv_heads, queries, ()))?.transpose(0, 1)?.reshape((queries, ()))?);
            first += queries;
        }
        Tensor::cat(&results, 0)
    }
}

/// Zeros that take no more memory than their size, so that the cache keeps to its budget. On Metal, candle rounds a
/// buffer that it fills itself up to a power of two, but not one that is uploaded.
fn exact_zeros(shape: Shape, kv: KvFormat, device: &Device) -> Result<Tensor> {
    let kind = if kv == KvFormat::F16 { DType::F16 } else { DType::F32 };
    match device.is_metal() {
        true => Tensor::zeros(shape, kind, &Device::Cpu)?.to_device(device),
        false => Tensor::zeros(shape, kind, device),
    }
}

pub fn ids(values: impl IntoIterator<Item = usize>, device: &Device) -> Result<Tensor> {
    Tensor::from_iter(values.into_iter().map(|value| value as u32), device)
}

fn plan(step: &Step, rows: &[usize], device: &Device) -> Result<Vec<Group>> {
    let within = |span: &Span| {
        let [first, end] = [span.rows.start, span.rows.end].map(|bound| rows.partition_point(|&row| row < bound));
        &rows[first..end]
    };
    let length = |span: &Span| blocks_for(span.start + span.rows.len());
    let spans: Vec<_> = step.spans.iter().filter(|span| !within(span).is_empty()).collect();
    let group = |spans: &[&Span]| {
        let padded = spans.iter().map(|span| length(span)).max().unwrap_or(0);
        let blocks = spans.iter().flat_map(|span| span.blocks.iter().copied().cycle().take(padded));
        let mut mask = Vec::new();
        for &row in spans.iter().flat_map(|span| within(span)) {
            let (start, visible) = (mask.len(), step.positions[row] as usize + 1);
            mask.resize(start + visible, 1u8);
            mask.resize(start + padded * BLOCK_TOKENS, 0);
        }
        let queries = mask.len() / (padded * BLOCK_TOKENS);
        let mask = Tensor::from_vec(mask, (1, queries, 1, padded * BLOCK_TOKENS), device)?;
        Ok(Group { sequences: spans.len(), queries, blocks: ids(blocks, device)?, mask })
    };
    let alike = spans.chunk_by(|a, b| within(a).len() == within(b).len());
    let bounded = alike.flat_map(|spans| {
        spans.chunks(MOST_GATHERED_BLOCKS.div_ceil(spans.iter().map(|span| length(span)).max().unwrap_or(1)))
    });
    bounded.map(group).collect()
}
