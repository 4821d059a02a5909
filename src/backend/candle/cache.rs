//! The paged KV cache on a device, and attention over it.
//!
//! Each [lane](CacheShape) is one tensor `[strips, slots, strip_len]`, keys first, in which block `b` is the slots from
//! `32 b` on. A strip is one head, or part of one in a model whose heads differ in size. New entries are scattered into
//! the tensor in place, and attention gathers the blocks that it needs.
//!
//! A gathered block also has slots that a query must not see: tokens outside its window, and whatever the block's last owner left.
//! A NaN in one of them must not spread, but it survives both adding minus infinity and multiplying by zero. So a
//! hidden slot's score is replaced, and the cache holds only finite values: a bad value is stored as a NaN in its key.
//!
//! A running state lies in the same lanes, which must then be f32. It may leave a NaN anywhere in a block, so with such a
//! model each step clears the slots that follow a sequence's last token.

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::ops::softmax_last_dim;

use super::batches::{Batch, plan};
use super::ids;
use crate::backend::{Attention, CacheLayer, CacheShape, Heads, KvFormat, KvShape, StateLayer};
use crate::kv::{BLOCK_TOKENS, BlockCopy, BlockId, State};
use crate::step::Step;

pub struct Cache {
    pub kv: KvFormat,
    device: Device,
    /// The first and the last axis of a lane.
    strips: usize,
    strip_len: usize,
    lane_count: usize,
    has_states: bool,
    most_blocks: usize,
    blocks: usize,
    lanes: Vec<Tensor>,
    /// One for each group of layers.
    groups: Vec<LayerGroup>,
    /// Zero and minus infinity, which stay on the device so that no layer has to upload them.
    constants: Option<[Tensor; 2]>,
}

/// What the layers of one group have in common within a step.
struct LayerGroup {
    /// Where the step's keys and values go.
    new_slots: Tensor,
    /// The rows that its last layer attended for, and their batches. The next usually has the same.
    planned: (Vec<usize>, Vec<Batch>),
}

impl Cache {
    pub fn new(shape: &CacheShape, most_blocks: usize, device: &Device) -> Self {
        let divides_all = |len: &usize| shape.layers.iter().all(|layer| layer.shape.head_size.is_multiple_of(*len));
        let strip_len = (1..=shape.layers[0].shape.head_size).rfind(divides_all).unwrap_or(1);
        Self {
            kv: shape.kv,
            device: device.clone(),
            strips: shape.lane_elements() / strip_len,
            strip_len,
            lane_count: shape.lanes,
            has_states: shape.groups.have_a_state(),
            most_blocks,
            blocks: 0,
            lanes: Vec::new(),
            groups: Vec::new(),
            constants: None,
        }
    }

    pub fn prepare(&mut self, step: &Step) -> Result<()> {
        self.grow(step.blocks_needed())?;
        if self.constants.is_none() {
            self.constants = Some([Tensor::new(0f32, &self.device)?, Tensor::new(f32::NEG_INFINITY, &self.device)?]);
        }
        if !step.copies.is_empty() {
            let slots = |block: fn(&BlockCopy) -> BlockId| {
                step.copies.iter().flat_map(move |copy| (0..copy.tokens).map(move |at| block(copy) * BLOCK_TOKENS + at))
            };
            let (from, to) = (ids(slots(|copy| copy.from), &self.device)?, self.scatter_ids(slots(|copy| copy.to))?);
            self.lanes.iter().try_for_each(|lane| lane.scatter_set(&to, &lane.index_select(&from, 1)?, 1))?;
        }
        if self.has_states {
            self.clear_unused_slots(step)?;
        }
        let group = |group: usize| {
            let slots = step.spans.iter().flat_map(|span| {
                let slot = move |position| span.blocks[group].at(position) * BLOCK_TOKENS + position % BLOCK_TOKENS;
                (span.start..span.start + span.rows.len()).map(slot)
            });
            Ok(LayerGroup { new_slots: self.scatter_ids(slots)?, planned: Default::default() })
        };
        self.groups = (0..step.spans[0].blocks.len()).map(group).collect::<Result<_>>()?;
        Ok(())
    }

    fn clear_unused_slots(&self, step: &Step) -> Result<()> {
        let mut slots = Vec::new();
        for span in &step.spans {
            let last = span.start + span.rows.len() - 1;
            for first_slot in span.blocks.iter().map(|run| run.at(last) * BLOCK_TOKENS) {
                slots.extend(first_slot + last % BLOCK_TOKENS + 1..first_slot + BLOCK_TOKENS);
            }
        }
        if slots.is_empty() {
            return Ok(());
        }
        let slots = self.scatter_ids(slots.into_iter())?;
        let zeros = Tensor::zeros(slots.shape(), DType::F32, &self.device)?;
        self.lanes.iter().try_for_each(|lane| lane.scatter_set(&slots, &zeros, 1))
    }

    /// One layer's part of some states, as `[states, values]`.
    pub fn read_states(&self, layer: &StateLayer, states: &[&State]) -> Result<Tensor> {
        let (strips, own) = self.strips_of(layer, states)?;
        strips.index_select(&own, 0)?.reshape((states.len(), ()))
    }

    /// `values` has a row for each state, which may be shorter than the layer's part.
    pub fn write_states(&self, layer: &StateLayer, states: &[&State], values: &Tensor) -> Result<()> {
        let (strips, own) = self.strips_of(layer, states)?;
        let values = values.pad_with_zeros(1, 0, layer.values.len() - values.dim(1)?)?.reshape(((), self.strip_len))?;
        strips.scatter_set(&own.unsqueeze(1)?.broadcast_as(values.shape())?.contiguous()?, &values.contiguous()?, 0)
    }

    /// The layer's lane as one list of strips, and the indexes in it of the states' values.
    fn strips_of(&self, layer: &StateLayer, states: &[&State]) -> Result<(Tensor, Tensor)> {
        let own = states.iter().flat_map(|state| {
            (layer.values.start / self.strip_len..layer.values.end / self.strip_len).map(move |index| {
                let (run, slot) = (index / BLOCK_TOKENS, index % BLOCK_TOKENS);
                (run % self.strips * self.blocks + state[run / self.strips]) * BLOCK_TOKENS + slot
            })
        });
        Ok((self.lanes[layer.lane].reshape(((), self.strip_len))?, ids(own, &self.device)?))
    }

    /// Doubles, so that all the copying costs no more than writing did.
    fn grow(&mut self, needed: usize) -> Result<()> {
        if needed <= self.blocks {
            return Ok(());
        }
        // candle's GPU kernels count a tensor's elements in 32 bits.
        let addressable = i32::MAX as usize / (self.strips * BLOCK_TOKENS * self.strip_len);
        if needed > addressable {
            bail!("a layer's KV cache may hold {} tokens; lower `cache_size`", addressable * BLOCK_TOKENS);
        }
        self.blocks = (2 * self.blocks).min(self.most_blocks).min(addressable).max(needed);
        for index in 0..self.lane_count {
            let shape = (self.strips, self.blocks * BLOCK_TOKENS, self.strip_len);
            let larger = exact_zeros(shape.into(), self.kv, &self.device)?;
            match self.lanes.get_mut(index) {
                Some(lane) => larger.slice_set(&std::mem::replace(lane, larger.clone()), 1, 0)?,
                None => self.lanes.push(larger),
            }
            // Metal frees the smaller lane only now. Otherwise the old cache and the new would be held together.
            self.device.synchronize()?;
        }
        Ok(())
    }

    /// A scatter takes an index for every element, and on a GPU they must be contiguous.
    fn scatter_ids(&self, slots: impl Iterator<Item = usize>) -> Result<Tensor> {
        let slots = ids(slots, &self.device)?;
        slots.reshape((1, (), 1))?.broadcast_as((self.strips, slots.elem_count(), self.strip_len))?.contiguous()
    }

    pub fn store(&self, layer: CacheLayer, heads: Heads, qkv: &Tensor) -> Result<()> {
        let Some([zero, _]) = &self.constants else { bail!("the cache was not prepared") };
        let by_strip = qkv.reshape((qkv.dim(0)?, (), self.strip_len))?.transpose(0, 1)?;
        let [_, keys, values] = heads
            .columns()
            .map(|(_, columns)| by_strip.narrow(0, columns.start / self.strip_len, columns.len() / self.strip_len));
        let (keys, values) = (keys?, values?);
        let zeros = zero.broadcast_as(values.shape())?;
        // Zero where a value is finite, and NaN elsewhere.
        let flaws = values.sub(&values)?;
        let finite_values = flaws.eq(&zeros)?.where_cond(&values, &zeros)?;
        let mut entries = Tensor::cat(&[keys.add(&flaws)?, finite_values], 0)?;
        if self.kv == KvFormat::F16 {
            // An entry beyond the range of f16 becomes its largest. A clamp may drop a NaN, so that is added back.
            let largest = half::f16::MAX.to_f32();
            entries = entries.clamp(-largest, largest)?.add(&entries.sub(&entries)?)?.to_dtype(DType::F16)?;
        }
        let entries = entries.pad_with_zeros(0, 0, self.strips - entries.dim(0)?)?;
        self.lanes[layer.lane].scatter_set(&self.groups[layer.group].new_slots, &entries, 1)
    }

    /// The keys and the values in some blocks, as `[2, kv_heads × sequences, length, head_size]`.
    fn gather(&self, layer: CacheLayer, blocks: &Tensor, length: usize) -> Result<Tensor> {
        let KvShape { kv_heads, head_size, .. } = layer.shape;
        let by_block = self.lanes[layer.lane].reshape((self.strips, self.blocks, ()))?;
        let gathered = by_block.index_select(blocks, 1)?.to_dtype(DType::F32)?;
        let own = gathered.narrow(0, 0, layer.shape.elements() / self.strip_len)?;
        let by_head = own.reshape((2 * kv_heads, head_size / self.strip_len, (), self.strip_len))?;
        by_head.transpose(1, 2)?.reshape((2, (), length, head_size))
    }

    /// `qkv` has only the wanted rows, and there is at least one.
    pub fn attend(&mut self, attention: Attention, qkv: &Tensor) -> Result<Tensor> {
        let Attention { layer, query_heads, scale, rows, .. } = attention;
        if self.groups[layer.group].planned.0 != rows {
            self.groups[layer.group].planned = (rows.to_vec(), plan(attention, &self.device)?);
        }
        let KvShape { kv_heads, head_size, .. } = layer.shape;
        let Some([_, minus_infinity]) = &self.constants else { bail!("the cache was not prepared") };
        let all_queries = (qkv.narrow(1, 0, query_heads * head_size)? * f64::from(scale))?;
        let (mut results, mut first) = (Vec::new(), 0);
        for &Batch { sequences, queries, ref blocks, ref mask } in &self.groups[layer.group].planned.1 {
            let (batch, length) = (kv_heads * sequences, mask.dim(3)?);
            let gathered = self.gather(layer, blocks, length)?;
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
