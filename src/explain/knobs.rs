//! The settings that the interactive view lets the user turn.

use crate::decode::Settings;

/// A setting that two keys move along a list of values.
pub struct Knob {
    pub key: char,
    pub name: &'static str,
    /// The value at which the setting is shown as off, or NaN if it has none.
    pub off: f64,
    pub values: &'static [f64],
    pub get: fn(&Settings) -> Option<f64>,
    pub set: fn(&mut Settings, f64),
}

pub const KNOBS: [Knob; 5] = [
    Knob {
        key: 't',
        name: "temp",
        off: f64::NAN,
        values: &[0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.5, 1.75, 2.0, 3.0, 5.0],
        get: |settings| settings.temperature,
        set: |settings, value| settings.temperature = Some(value),
    },
    Knob {
        key: 'k',
        name: "top-k",
        off: f64::INFINITY,
        values: &[1.0, 2.0, 3.0, 4.0, 5.0, 7.0, 10.0, 20.0, 40.0, 100.0, f64::INFINITY],
        get: |settings| settings.top_k.map(|k| if k > 0 { k as f64 } else { f64::INFINITY }),
        set: |settings, value| settings.top_k = Some(if value.is_finite() { value as i64 } else { 0 }),
    },
    Knob {
        key: 'p',
        name: "top-p",
        off: 1.0,
        values: &[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99, 1.0],
        get: |settings| settings.top_p,
        set: |settings, value| settings.top_p = Some(value),
    },
    Knob {
        key: 'm',
        name: "min-p",
        off: 0.0,
        values: &[0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0],
        get: |settings| settings.min_p,
        set: |settings, value| settings.min_p = Some(value),
    },
    Knob {
        key: 'r',
        name: "penalty",
        off: 1.0,
        values: &[1.0, 1.01, 1.02, 1.03, 1.05, 1.1, 1.2, 1.3, 1.5, 2.0],
        get: |settings| settings.repetition_penalty,
        set: |settings, value| settings.repetition_penalty = Some(value),
    },
];
