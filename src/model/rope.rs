//! Rotary positions (Su et al., 2021), and the ways to stretch them over a longer context. The angles are rounded to f32
//! where transformers rounds them.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use super::config::{Config, deserialize};
use crate::checkpoint::config::{Json, is_on, is_truthy};
use crate::error::{Result, fail, fault};
use crate::step::Step;

const TRAINED_CONTEXT: &str = "original_max_position_embeddings";

#[derive(Clone)]
pub struct Rope {
    /// Radians a position, for each pair of a head's elements that is turned.
    frequencies: Vec<f32>,
    /// LongRoPE has other frequencies for a sequence of more than so many tokens.
    long: Option<(usize, Vec<f32>)>,
    /// What the cosines and the sines are multiplied by.
    amplitude: f32,
    head_size: usize,
}

impl Rope {
    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    pub fn is_partial(&self) -> bool {
        2 * self.pairs() < self.head_size
    }

    pub fn longrope_switch(&self) -> Option<usize> {
        self.long.as_ref().map(|(tokens, _)| *tokens)
    }

    /// The cosines and the sines, by row and then pair.
    pub fn angles(&self, step: &Step) -> [Vec<f32>; 2] {
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        for span in &step.spans {
            let frequencies = self.long.as_ref().filter(|_| span.is_long).map_or(&self.frequencies, |(_, long)| long);
            for &position in &step.positions[span.rows.clone()] {
                for (sin, cos) in frequencies.iter().map(|frequency| libm::sincosf(position as f32 * frequency)) {
                    cosines.push(cos * self.amplitude);
                    sines.push(sin * self.amplitude);
                }
            }
        }
        [cosines, sines]
    }
}

/// `rope_parameters`, or the older `rope_scaling`.
#[derive(Deserialize)]
pub struct RopeOptions {
    pub rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: f32,
    pub partial_rotary_factor: Option<f64>,
    factor: Option<f32>,
    attention_factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
    original_max_position_embeddings: f32,
    max_position_embeddings: f32,
    /// GGUF has some kinds of scaling as one number for each pair, by which its frequency is divided.
    gguf_divisors: Option<Vec<f32>>,
}

impl RopeOptions {
    /// Gathers what transformers does from a whole `config.json`, in which the numbers may stand in several places.
    pub fn read(config: &Config) -> Result<Self> {
        let option = if is_on(config.given(), "rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let mut options = match config.given().get(option).filter(|_| is_on(config.given(), option)) {
            Some(given) => given.as_object().cloned().ok_or_else(|| fault!(Model, "{option} must be an object"))?,
            None => Json::new(),
        };
        if options.values().any(Value::is_object) {
            fail!(Model, "{option} for each kind of layer is not supported; use a checkpoint with one for all");
        }
        options.retain(|_, value| !value.is_null());
        for name in ["rope_theta", "partial_rotary_factor"] {
            options.entry(name).or_insert(config.get(name)?);
        }
        // For this one, the value outside wins.
        options
            .extend(config.optional(TRAINED_CONTEXT)?.filter(is_truthy).map(|tokens| (TRAINED_CONTEXT.into(), tokens)));
        Self::of(option, options, config)
    }

    /// For a family whose `rope_parameters` has an object for each kind of layer.
    pub fn for_kind_of_layer(config: &Config, kind: &str, usual_theta: f32) -> Result<Self> {
        let by_kind: Json = config.get("rope_parameters")?;
        let mut options = by_kind.get(kind).and_then(Value::as_object).cloned().unwrap_or_default();
        options.entry("rope_theta").or_insert(usual_theta.into());
        Self::of("rope_parameters", options, config)
    }

    /// `options` are one object that `config` has under the name `option`.
    pub fn of(option: &str, mut options: Json, config: &Config) -> Result<Self> {
        let context = config.size("max_position_embeddings")?;
        options.retain(|_, value| !value.is_null());
        options.entry("rope_theta").or_insert(10_000.into());
        options.entry(TRAINED_CONTEXT).or_insert(context.into());
        options.insert("max_position_embeddings".into(), context.into());
        deserialize(option, &options.into())
    }

    pub fn kind(&self) -> &str {
        self.rope_type.as_ref().or(self.older_type.as_ref()).map_or("default", String::as_str)
    }

    /// For a family that turns whole heads. transformers then reads `partial_rotary_factor` only for the scaled kinds.
    pub fn for_whole_heads(&self, head_size: usize) -> Result<Rope> {
        let rope = self.turning(head_size, head_size)?;
        let is_partial = self.partial_rotary_factor.is_some_and(|share| share != 1.0);
        if is_partial && !["default", "proportional"].contains(&self.kind()) {
            fail!(Model, "partial_rotary_factor is not supported; use a checkpoint without it");
        }
        Ok(rope)
    }

    /// For a family that turns the share of each head that `partial_rotary_factor` gives.
    pub fn for_part_of_heads(&self, head_size: usize) -> Result<Rope> {
        let turned = (head_size as f64 * self.partial_rotary_factor.unwrap_or(1.0)) as usize;
        if turned == 0 || turned.saturating_add(turned % 2) > head_size {
            fail!(
                Model,
                "partial_rotary_factor or rotary_pct must select from 1 to {} elements of a head",
                head_size / 2 * 2
            );
        }
        self.turning(if self.kind() == "proportional" { head_size } else { turned }, head_size)
    }

    /// It turns the first `size` elements of a head.
    fn turning(&self, size: usize, head_size: usize) -> Result<Rope> {
        let powers = (0..size.div_ceil(2)).map(|pair| libm::powf(self.rope_theta, (2 * pair) as f32 / size as f32));
        let plain = powers.clone().map(|power| 1.0 / power);
        let lacking = || fault!(Model, "the rope_type {} lacks one of its factors", self.kind());
        let trained = self.original_max_position_embeddings;
        let stretch = self.factor.unwrap_or(self.max_position_embeddings / trained);
        let mut rope = Rope { frequencies: Vec::new(), long: None, amplitude: 1.0, head_size };
        rope.frequencies = match self.kind() {
            // Dynamic scaling starts only past max_position_embeddings, where our context ends.
            "default" | "dynamic" => plain.collect(),
            "linear" => {
                self.factor.map(|factor| plain.map(|frequency| frequency / factor).collect()).ok_or_else(lacking)?
            }
            "llama3" => self.llama3(plain).ok_or_else(lacking)?,
            // Only the fastest pairs turn.
            "proportional" => {
                let turning = (self.partial_rotary_factor.unwrap_or(1.0) * size as f64 / 2.0) as usize;
                let slowed = plain.map(|frequency| frequency / self.factor.unwrap_or(1.0));
                slowed.enumerate().map(|(pair, frequency)| if pair < turning { frequency } else { 0.0 }).collect()
            }
            "yarn" => {
                rope.amplitude = self.attention_factor.unwrap_or_else(|| self.yarn_amplitude(stretch));
                if stretch == 1.0 { plain.collect() } else { self.yarn(powers, size, stretch) }
            }
            // Each pair is slowed by a factor of its own (Ding et al., 2024).
            "longrope" => {
                let slowed_by = |factors: &Option<Vec<f32>>| {
                    let factors =
                        factors.as_ref().filter(|factors| factors.len() == powers.len()).ok_or_else(|| {
                            fault!(Model, "short_factor and long_factor must each have {} numbers", powers.len())
                        })?;
                    Ok(powers.clone().zip(factors).map(|(power, factor)| 1.0 / (factor * power)).collect())
                };
                let usual_amplitude = (1.0 + libm::logf(stretch.max(1.0)) / libm::logf(trained)).sqrt();
                rope.amplitude = self.attention_factor.unwrap_or(usual_amplitude);
                rope.long = Some((trained as usize, slowed_by(&self.long_factor)?));
                slowed_by(&self.short_factor)?
            }
            other => fail!(
                Model,
                "rope_type {other:?} is not supported; those that are: default, dynamic, linear, llama3, longrope, \
                 proportional, yarn"
            ),
        };
        for (frequency, divisor) in rope.frequencies.iter_mut().zip(self.gguf_divisors.iter().flatten()) {
            *frequency /= divisor;
        }
        let long = rope.long.iter().flat_map(|(_, long)| long);
        if !rope.frequencies.iter().chain(long).chain([&rope.amplitude]).all(|number| number.is_finite()) {
            fail!(Model, "rope_theta and the factors of its scaling must be above 0");
        }
        Ok(rope)
    }

    /// Slow pairs are slowed further, fast ones are left alone, and those between are blended.
    fn llama3(&self, plain: impl Iterator<Item = f32>) -> Option<Vec<f32>> {
        let (factor, low, high) = (self.factor?, self.low_freq_factor?, self.high_freq_factor?);
        let blend = |frequency: f32| {
            let turns = self.original_max_position_embeddings * frequency / TAU;
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 - kept) * frequency / factor + kept * frequency
        };
        Some(plain.map(blend).collect())
    }

    /// YaRN (Peng et al., 2023) blends as Llama 3 does, but evenly by the index of the pair.
    fn yarn(&self, powers: impl Iterator<Item = f32>, size: usize, stretch: f32) -> Vec<f32> {
        let pair_that_turns = |times: Option<f64>, usual: f64| {
            let radians = times.filter(|&times| times != 0.0).unwrap_or(usual) * std::f64::consts::TAU;
            let power = f64::from(self.original_max_position_embeddings) / radians;
            size as f64 * libm::log(power) / (2.0 * libm::log(self.rope_theta.into()))
        };
        let (mut first, mut last) = (pair_that_turns(self.beta_fast, 32.0), pair_that_turns(self.beta_slow, 1.0));
        if self.truncate != Some(false) {
            (first, last) = (first.floor(), last.ceil());
        }
        (first, last) = (first.max(0.0), last.min(size as f64 - 1.0));
        let span = if first == last { 0.001 } else { last - first };
        let blend = |(pair, power): (usize, f32)| {
            let kept = 1.0 - ((pair as f32 - first as f32) / span as f32).clamp(0.0, 1.0);
            1.0 / (stretch * power) * (1.0 - kept) + 1.0 / power * kept
        };
        powers.enumerate().map(blend).collect()
    }

    fn yarn_amplitude(&self, stretch: f32) -> f32 {
        let amplitude = |weight: f32| 0.1 * weight * libm::logf(stretch.max(1.0)) + 1.0;
        match self.mscale.zip(self.mscale_all_dim).filter(|&(own, all)| own != 0.0 && all != 0.0) {
            Some((own, all)) => amplitude(own) / amplitude(all),
            None => amplitude(1.0),
        }
    }
}
