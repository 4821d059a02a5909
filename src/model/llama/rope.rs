//! The angles of rotary positions (Su et al., 2021). They are rounded to f32 where transformers rounds them.

use std::f32::consts::TAU;

use serde::Deserialize;

use crate::checkpoint::config::{Json, is_on};
use crate::error::{Result, fail, fault};
use crate::model::config::deserialize;

/// `rope_parameters`, or the older `rope_scaling`.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Rope {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    attention_factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    /// GGUF has Llama 3's scaling as one number for each pair, by which its frequency is divided.
    gguf_divisors: Option<Vec<f32>>,
}

impl Rope {
    /// Gathers what transformers does from a whole `config.json`, in which the numbers may stand in several places.
    pub fn parse(config: &Json) -> Result<Self> {
        let option = if is_on(config, "rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let mut parameters = match config.get(option).filter(|_| is_on(config, option)) {
            Some(given) => given.as_object().cloned().ok_or_else(|| fault!(Model, "{option} must be an object"))?,
            None => Json::new(),
        };
        if parameters.values().any(|value| value.is_object()) {
            fail!(Model, "{option} for each kind of layer is not supported; use a checkpoint with one for all");
        }
        parameters.retain(|_, value| !value.is_null());
        let outer = |name: &str| config.get(name).cloned().unwrap_or_default();
        for name in ["rope_theta", "partial_rotary_factor"] {
            parameters.entry(name).or_insert(outer(name));
        }
        // For this one, the value outside wins.
        const CONTEXT: &str = "original_max_position_embeddings";
        let context = parameters.entry(CONTEXT).or_insert(outer("max_position_embeddings"));
        if is_on(config, CONTEXT) {
            *context = outer(CONTEXT);
        }
        deserialize(parameters).map_err(|why| fault!(Model, "{option}: {why}"))
    }

    pub fn frequencies(&self, head_size: usize) -> Result<Vec<f32>> {
        let kind = self.rope_type.as_ref().or(self.older_type.as_ref()).map_or("default", String::as_str);
        // transformers reads the factor only for the scaled kinds.
        if kind != "default" && self.partial_rotary_factor.is_some_and(|share| share != 1.0) {
            fail!(Model, "partial_rotary_factor is not supported; use a checkpoint without it");
        }
        let theta = self.rope_theta.unwrap_or(10_000.0);
        let plain = (0..head_size / 2).map(|pair| 1.0 / libm::powf(theta, (2 * pair) as f32 / head_size as f32));
        let numbers = [self.factor, self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings];
        let mut frequencies: Vec<_> = match (kind, numbers) {
            // Dynamic scaling starts only past max_position_embeddings, where our context ends.
            ("default" | "dynamic", _) => plain.collect(),
            ("yarn", [Some(1.0), ..]) if self.attention_factor.is_none_or(|factor| factor == 1.0) => plain.collect(),
            ("linear", [Some(factor), ..]) => plain.map(|frequency| frequency / factor).collect(),
            // Slow pairs are slowed further, fast ones are left alone, and those between are blended.
            ("llama3", [Some(factor), Some(low), Some(high), Some(context)]) => {
                let kept = |frequency: f32| ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                plain
                    .map(|frequency| (1.0 - kept(frequency)) * frequency / factor + kept(frequency) * frequency)
                    .collect()
            }
            ("linear" | "llama3", _) => {
                fail!(Model, "the rope_type {kind} lacks one of its factors")
            }
            (other, _) => {
                fail!(Model, "rope_type {other:?} is not supported; those that are: default, dynamic, linear, llama3")
            }
        };
        for (frequency, divisor) in frequencies.iter_mut().zip(self.gguf_divisors.iter().flatten()) {
            *frequency /= divisor;
        }
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            fail!(Model, "rope_theta and the factors of its scaling must be above 0");
        }
        Ok(frequencies)
    }
}

/// The cosines and the sines, by position and then pair.
pub fn angles(frequencies: &[f32], positions: &[u32]) -> [Vec<f32>; 2] {
    let angles =
        positions.iter().flat_map(|&position| frequencies.iter().map(move |frequency| position as f32 * frequency));
    let (sin, cos) = angles.map(libm::sincosf).unzip();
    [cos, sin]
}
