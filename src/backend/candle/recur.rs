//! The recurrent layers on a device. [`crate::kernels::recurrence`] has their maths.
//!
//! Tensors are `[sequences, tokens, …]` here. Neighbouring sequences whose states are saved after equally many tokens
//! share each launch.

use candle_core::{D, DType, Device, Result, Tensor, bail};
use candle_nn::ops::sigmoid;

use super::cache::Cache;
use super::{CandleBackend, Norm, activate, ids};
use crate::backend::{self, Activation, DeltaHeads, Recurring};
use crate::kernels::recurrence::LENGTH_EPSILON;
use crate::step::Span;

pub struct Recurrence {
    /// `[taps, channels]`.
    weights: Tensor,
    bias: Option<Tensor>,
    /// Without it, the layer is a short convolution.
    delta_rule: Option<DeltaRule>,
    pub operations: usize,
}

struct DeltaRule {
    heads: DeltaHeads,
    /// The head of keys for each head of values.
    key_heads: Tensor,
    activation: Activation,
    decay_rates: Tensor,
    step_biases: Tensor,
    norm: Norm,
}

impl Recurrence {
    pub fn upload(recurrence: &backend::Recurrence, device: &Device) -> Result<Self> {
        let upload = |values: &[f32]| Tensor::new(values, device);
        let (convolution, delta_rule) = match recurrence {
            backend::Recurrence::ShortConvolution(convolution) => (convolution, None),
            backend::Recurrence::DeltaRule(rule) => {
                let own = DeltaRule {
                    heads: rule.heads,
                    key_heads: ids((0..rule.heads.values).map(|head| rule.heads.key_of(head)), device)?,
                    activation: rule.activation,
                    decay_rates: upload(&rule.decay_rates)?,
                    step_biases: upload(&rule.step_biases)?,
                    norm: Norm::upload(&rule.norm, device)?,
                };
                (&rule.convolution, Some(own))
            }
        };
        Ok(Self {
            weights: upload(&convolution.weights)?.reshape(((), convolution.channels))?,
            bias: convolution.bias.as_deref().map(upload).transpose()?,
            delta_rule,
            operations: recurrence.operations(),
        })
    }

    pub fn apply(&self, cache: &Cache, rows: &Recurring<CandleBackend>) -> Result<Tensor> {
        let lengths = |span: &Span| span.runs_between_saves().map(|(rows, _)| rows.len()).collect::<Vec<_>>();
        let are_alike = |a: &Span, b: &Span| (a.start == 0) == (b.start == 0) && lengths(a) == lengths(b);
        let batches = rows.step.waves().into_iter().flat_map(|wave| wave.chunk_by(are_alike));
        Tensor::cat(&batches.map(|spans| self.apply_to(cache, rows, spans)).collect::<Result<Vec<_>>>()?, 0)
    }

    /// A state is the convolution's history, and then the delta rule's matrices.
    fn apply_to(&self, cache: &Cache, all: &Recurring<CandleBackend>, spans: &[Span]) -> Result<Tensor> {
        let (sequences, rows) = (spans.len(), spans[0].rows.clone());
        let own = |x: &Tensor| x.narrow(0, rows.start, sequences * rows.len())?.reshape((sequences, rows.len(), ()));
        let (inputs, rates) = (own(&all.inputs)?, all.rates.as_ref().map(own).transpose()?);
        let (taps, channels) = self.weights.dims2()?;
        let history_len = (taps - 1) * channels;
        let mut state = match spans.iter().map(|span| span.state.from.as_ref()).collect::<Option<Vec<_>>>() {
            Some(states) => cache.read_states(all.layer, &states)?,
            None => Tensor::zeros((sequences, all.layer.values.len()), DType::F32, inputs.device())?,
        };

        let mut outputs = Vec::new();
        for (save, (run, _)) in spans[0].runs_between_saves().enumerate() {
            let of_run = |x: &Tensor| x.narrow(1, run.start - rows.start, run.len());
            let inputs = of_run(&inputs)?;
            let part = |index: usize| inputs.narrow(2, index * channels, channels);
            let history = state.narrow(1, 0, history_len)?.reshape((sequences, taps - 1, channels))?;
            let (output, kept) = match (&self.delta_rule, &rates) {
                (None, _) => {
                    let (mixed, history) = self.convolve(&history, &(part(0)? * part(2)?)?)?;
                    ((mixed * part(1)?)?, history)
                }
                (Some(rule), Some(rates)) => {
                    let (mixed, history) = self.convolve(&history, &part(0)?)?;
                    let gates = inputs.narrow(2, channels, inputs.dim(2)? - channels)?;
                    let matrices = state.narrow(1, history_len, gates.dim(2)? * rule.heads.key_size)?;
                    let (output, matrices) = rule.apply(&matrices, mixed, &of_run(rates)?)?;
                    ((output * gates.silu()?)?, Tensor::cat(&[history, matrices], 1)?)
                }
                (Some(_), None) => bail!("the delta rule has no rates"),
            };
            let targets: Vec<_> = spans.iter().map(|span| &span.state.saves[save].1).collect();
            cache.write_states(all.layer, &targets, &kept)?;
            outputs.push(output);
            state = kept;
        }
        Tensor::cat(&outputs, 1)?.reshape((sequences * rows.len(), ()))
    }

    /// Gives the outputs, and each sequence's history after them as one row.
    fn convolve(&self, history: &Tensor, x: &Tensor) -> Result<(Tensor, Tensor)> {
        let (earlier, tokens) = (history.dim(1)?, x.dim(1)?);
        let inputs = Tensor::cat(&[history, &x.contiguous()?], 1)?;
        let term = |tap: usize| inputs.narrow(1, tap, tokens)?.broadcast_mul(&self.weights.get(tap)?);
        let mut sum = (1..=earlier).try_fold(term(0)?, |sum, tap| sum + term(tap)?)?;
        if let Some(bias) = &self.bias {
            sum = sum.broadcast_add(bias)?;
        }
        Ok((sum, inputs.narrow(1, tokens, earlier)?.flatten_from(1)?))
    }
}

impl DeltaRule {
    /// Gives the outputs before their gates, and each sequence's matrices after them as one row.
    fn apply(&self, matrices: &Tensor, convolved: Tensor, rates: &Tensor) -> Result<(Tensor, Tensor)> {
        let DeltaHeads { keys: key_heads, key_size, values: heads, value_size, .. } = self.heads;
        let (sequences, tokens, _) = convolved.dims3()?;
        let qkv = activate(convolved, self.activation)?;
        let unit_vectors = |first: usize| {
            let x = qkv.narrow(2, first, key_heads * key_size)?.reshape((sequences, tokens, key_heads, key_size))?;
            let lengths = (x.sqr()?.sum_keepdim(D::Minus1)? + f64::from(LENGTH_EPSILON))?.sqrt()?;
            x.broadcast_div(&lengths)?.index_select(&self.key_heads, 2)
        };
        let queries = (unit_vectors(0)? / (key_size as f64).sqrt())?;
        let keys = unit_vectors(key_heads * key_size)?;
        let values = qkv.narrow(2, 2 * key_heads * key_size, heads * value_size)?;
        let betas = sigmoid(&rates.narrow(2, 0, heads)?.contiguous()?)?;
        let steps = softplus(&rates.narrow(2, heads, heads)?.broadcast_add(&self.step_biases)?)?;
        let decays = steps.broadcast_mul(&self.decay_rates)?.neg()?.exp()?;

        // Each becomes `[tokens, sequences × heads, 1, size]`, so that one token's part of it is contiguous.
        let by_token = |x: &Tensor| x.transpose(0, 1)?.contiguous()?.reshape((tokens, sequences * heads, 1, ()));
        let (queries, keys, values) = (by_token(&queries)?, by_token(&keys)?, by_token(&values)?);
        let (betas, decays) = (by_token(&betas)?, by_token(&decays)?);
        let mut matrices = matrices.reshape((sequences * heads, key_size, value_size))?;
        let mut outputs = Vec::new();
        for token in 0..tokens {
            let key = keys.get(token)?;
            matrices = matrices.broadcast_mul(&decays.get(token)?)?;
            let delta = (values.get(token)? - key.matmul(&matrices)?)?.broadcast_mul(&betas.get(token)?)?;
            matrices = (matrices + key.reshape(((), key_size, 1))?.broadcast_mul(&delta)?)?;
            outputs.push(queries.get(token)?.matmul(&matrices)?.reshape((sequences, 1, ()))?);
        }
        Ok((self.norm.apply(&Tensor::cat(&outputs, 1)?.contiguous()?)?, matrices.reshape((sequences, ()))?))
    }
}

/// `ln(1 + exp(x))`, in a form that cannot overflow.
fn softplus(x: &Tensor) -> Result<Tensor> {
    x.relu()? + (x.abs()?.neg()?.exp()? + 1.0)?.log()?
}
