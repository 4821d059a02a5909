//! What a model's passes have cost, and with a profile, how long each part of them took.

use std::ops::{Add, AddAssign, Sub};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::kernels::formats::Format;

/// The work of matrix products and attention. A multiplication and an addition are an operation each.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    /// Weights, keys, values and states, once for each step that reads them.
    pub bytes: u64,
    pub float_operations: u64,
    pub integer_operations: u64,
}

impl Cost {
    /// A matrix product that makes so many multiplications, with so many bytes of weights.
    pub fn of_product(multiplications: usize, bytes: usize, format: Format) -> Self {
        let mut cost = Self { bytes: bytes as u64, ..Self::default() };
        let operations = if format.is_integer() { &mut cost.integer_operations } else { &mut cost.float_operations };
        *operations = 2 * multiplications as u64;
        cost
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            bytes: self.bytes + more.bytes,
            float_operations: self.float_operations + more.float_operations,
            integer_operations: self.integer_operations + more.integer_operations,
        }
    }
}

impl Sub for Cost {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            bytes: self.bytes - earlier.bytes,
            float_operations: self.float_operations - earlier.float_operations,
            integer_operations: self.integer_operations - earlier.integer_operations,
        }
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        *self = *self + more;
    }
}

/// A part of a forward pass. A norm belongs to the product that follows it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Embedding,
    /// With the rotary positions and the writing of the cache.
    Qkv,
    /// Or the recurrence, in a layer that has one in its place.
    Attention,
    AttentionOutput,
    Mlp,
    Head,
}

/// What one part has taken, in all layers together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cost: Cost,
    pub time: Duration,
}

/// Indexed by [`Part`].
pub type Usages = [Usage; Part::Head as usize + 1];

#[derive(Default)]
pub struct Meter {
    is_profiling: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    total: Cost,
    usages: Usages,
    /// The part that is running, and when it began.
    running: Option<(Part, Instant)>,
}

impl Meter {
    pub fn count(&self, cost: Cost) {
        let mut state = self.state.lock();
        state.total += cost;
        if let Some((part, _)) = state.running {
            state.usages[part as usize].cost += cost;
        }
    }

    /// The cost of all passes since the model was loaded.
    pub fn total(&self) -> Cost {
        self.state.lock().total
    }

    /// A profile is right only while one engine at a time runs the model.
    pub fn set_profiling(&self, is_on: bool) {
        self.is_profiling.store(is_on, Relaxed);
    }

    pub fn is_profiling(&self) -> bool {
        self.is_profiling.load(Relaxed)
    }

    /// Ends the part that is running, and begins `next`. Without a profile it does nothing.
    pub fn switch_to(&self, next: Option<Part>) {
        if !self.is_profiling() {
            return;
        }
        let now = Instant::now();
        let mut state = self.state.lock();
        if let Some((part, began)) = state.running {
            state.usages[part as usize].time += now - began;
        }
        state.running = next.map(|part| (part, now));
    }

    /// What each part has taken since the last call.
    pub fn take_usages(&self) -> Usages {
        std::mem::take(&mut self.state.lock().usages)
    }
}
