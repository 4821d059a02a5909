//! The names and shapes of a model's weights. A name is that of a module in transformers, without `.weight` or `.bias`.
//! It starts within its layer, or else within the model.

/// Where a family keeps its weights.
#[derive(Clone, Copy)]
pub struct Naming {
    /// What every name but the head's starts with, and what is left of that in a model that was saved without its head.
    pub prefixes: [&'static str; 2],
    /// The name of the list of layers.
    pub layers: &'static str,
}

#[derive(Clone)]
pub struct Linear {
    /// Each module with its number of outputs. Projections of one input are joined, and so take one pass.
    pub parts: Vec<(&'static str, usize)>,
    pub inputs: usize,
    pub has_bias: bool,
    pub order: Order,
    /// Whether it stays f32 at any width. That is for a few outputs that each steer a whole head.
    pub is_exact: bool,
}

/// How a matrix is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    OutputsFirst,
    InputsFirst,
    /// Outputs first, with the query, the key and the value of each head of this size together.
    ByHead(usize),
    /// The first part is half of its module, which has a query and then a gate for each head of this size.
    QueriesBesideGates(usize),
    /// The other half of such a module.
    GatesBesideQueries(usize),
}

impl Linear {
    pub fn new(name: &'static str, inputs: usize, outputs: usize) -> Self {
        Self::joined(inputs, &[(name, outputs)])
    }

    pub fn joined(inputs: usize, parts: &[(&'static str, usize)]) -> Self {
        Self { parts: parts.to_vec(), inputs, has_bias: false, order: Order::OutputsFirst, is_exact: false }
    }

    pub fn biased(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    pub fn stored(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// It must have no bias.
    pub fn exact(self) -> Self {
        Self { is_exact: true, ..self }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|(_, outputs)| outputs).sum()
    }

    /// A module that serves as two parts counts once.
    pub fn parameters(&self) -> usize {
        let outputs: usize = self.parts.chunk_by(PartialEq::eq).map(|same| same[0].1).sum();
        outputs * (self.inputs + usize::from(self.has_bias))
    }
}

#[derive(Clone, Copy)]
pub struct Norm {
    /// `None` if it has no weights.
    pub name: Option<&'static str>,
    pub size: usize,
    pub epsilon: f32,
    /// Layer norm subtracts the mean and has a bias. RMS norm does neither.
    pub is_layer_norm: bool,
    /// The gain is `gain_factor * (gain_offset + weight)`.
    pub gain_offset: f32,
    pub gain_factor: f32,
}

impl Norm {
    pub fn rms(name: &'static str, size: usize, epsilon: f32) -> Self {
        Self { name: Some(name), size, epsilon, is_layer_norm: false, gain_offset: 0.0, gain_factor: 1.0 }
    }

    pub fn layer(name: &'static str, size: usize, epsilon: f32) -> Self {
        Self { is_layer_norm: true, ..Self::rms(name, size, epsilon) }
    }

    pub fn parameters(&self) -> usize {
        self.name.map_or(0, |_| self.size * if self.is_layer_norm { 2 } else { 1 })
    }
}

#[derive(Clone, Copy)]
pub struct Table {
    pub name: &'static str,
    pub rows: usize,
    pub size: usize,
}

impl Table {
    pub fn parameters(&self) -> usize {
        self.rows * self.size
    }
}

/// The whole name of a tensor that holds one number.
pub type Scalar = &'static str;
