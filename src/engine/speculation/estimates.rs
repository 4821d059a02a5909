//! What guessing would gain, from the passes and the guesses that have been observed.
//!
//! A step with `k` guesses costs `k` passes of the guesser and one of the model with `k` more rows. If each guess is right
//! with the chance `p`, it gives `1 + p + p² + … + pᵏ` tokens.

/// Until it is observed, a further row is taken to add this share to a pass of one row.
const MODEL_ROW_SHARE: f64 = 0.1;
const GUESSER_ROW_SHARE: f64 = 0.25;

#[derive(Clone, Copy)]
pub struct Estimates {
    pub model: PassTime,
    pub guesser: PassTime,
    pub accuracy: Accuracy,
}

/// The sequences of a step.
pub struct Batch<'a> {
    pub sequences: usize,
    /// For each of those that may guess, the chance that a guess is right.
    pub chances: &'a [f64],
    pub most_guesses: usize,
}

impl Estimates {
    /// The estimates after one pass of the model. `size_ratio` is the guesser's bytes over the model's.
    pub fn first(rows: usize, seconds: f64, size_ratio: f64, accuracy: Accuracy) -> Self {
        let one_row = seconds / (1.0 + MODEL_ROW_SHARE * (rows - 1) as f64);
        Self {
            model: PassTime::assumed(rows, seconds, MODEL_ROW_SHARE * one_row),
            guesser: PassTime::assumed(1, size_ratio * one_row, GUESSER_ROW_SHARE * size_ratio * one_row),
            accuracy,
        }
    }

    /// The seconds that the guesser needs to read so many tokens before the one that it guesses from.
    pub fn catching_up(&self, tokens: usize) -> f64 {
        GUESSER_ROW_SHARE * self.guesser.of(1) * tokens as f64
    }

    /// The seconds that a token takes if each sequence that may guess makes so many guesses.
    pub fn token_time(&self, batch: &Batch, guesses: usize) -> f64 {
        let guessing = batch.chances.len();
        let seconds = self.model.of(batch.sequences + guessing * guesses) + guesses as f64 * self.guesser.of(guessing);
        let accepted = |&chance: &f64| (1..=guesses as i32).map(|guess| chance.powi(guess)).sum::<f64>();
        seconds / (batch.sequences as f64 + batch.chances.iter().map(accepted).sum::<f64>())
    }

    /// The seconds that a token takes at the best number of guesses, which may be none. A right guess saves that long.
    pub fn best_token_time(&self, batch: &Batch) -> f64 {
        (0..=batch.most_guesses).map(|guesses| self.token_time(batch, guesses)).fold(f64::INFINITY, f64::min)
    }
}

/// The seconds that a pass takes, as a straight line over its rows. It is fitted by least squares, in which later passes
/// count more.
#[derive(Clone, Copy)]
pub struct PassTime {
    pub per_row: f64,
    passes: usize,
    mean_rows: f64,
    mean_seconds: f64,
    variance: f64,
    covariance: f64,
}

impl PassTime {
    /// The latest pass counts at least this much.
    const LEAST_WEIGHT: f64 = 0.1;
    /// A pass that takes longer than so many times its estimate was held up by something else.
    const OUTLIER: f64 = 2.0;

    fn assumed(rows: usize, seconds: f64, per_row: f64) -> Self {
        Self { per_row, passes: 1, mean_rows: rows as f64, mean_seconds: seconds, variance: 0.0, covariance: 0.0 }
    }

    pub fn of(&self, rows: usize) -> f64 {
        self.mean_seconds + self.per_row * (rows as f64 - self.mean_rows)
    }

    pub fn observe(&mut self, rows: usize, seconds: f64) {
        self.passes += 1;
        let weight = Self::LEAST_WEIGHT.max(1.0 / self.passes as f64);
        let more_rows = rows as f64 - self.mean_rows;
        let more_seconds = seconds.min(Self::OUTLIER * self.of(rows)) - self.mean_seconds;
        self.mean_rows += weight * more_rows;
        self.mean_seconds += weight * more_seconds;
        self.variance = (1.0 - weight) * (self.variance + weight * more_rows * more_rows);
        self.covariance = (1.0 - weight) * (self.covariance + weight * more_rows * more_seconds);
        // The old slope counts as much as a variance of 1, so passes of one size leave it as it is.
        let slope = (self.covariance + self.per_row) / (self.variance + 1.0);
        self.per_row = slope.clamp(0.0, self.mean_seconds / self.mean_rows);
    }
}

/// How likely a guess is to be right, given the [margin](crate::decode::choosers::Pick::margin) by which it was picked.
#[derive(Clone, Copy)]
pub struct Accuracy {
    /// The margin at which half of the guesses are right.
    even_margin: f64,
    /// How fast the odds of a right guess grow with the margin.
    exponent: f64,
    /// How far one surprise moves the logarithm of `even_margin`. It falls as guesses are observed.
    learning_rate: f64,
    right_guesses: usize,
}

impl Accuracy {
    /// These two were measured on GPT-2, and on GPT-2 guessing for GPT-2 medium.
    pub const OF_NARROW_COPY: Self = Self::assumed(0.0007, 1.3);
    pub const OF_DRAFT_MODEL: Self = Self::assumed(0.02, 1.0);
    const LEAST_LEARNING_RATE: f64 = 0.15;

    const fn assumed(even_margin: f64, exponent: f64) -> Self {
        Self { even_margin, exponent, learning_rate: 1.2, right_guesses: 0 }
    }

    pub fn chance(self, margin: f32) -> f64 {
        let odds = libm::pow(f64::from(margin) / self.even_margin, self.exponent);
        odds / (odds + 1.0)
    }

    /// Drafts start short, so that a guesser that is much worse than assumed wastes little.
    pub fn longest_trusted_draft(self) -> usize {
        2 + self.right_guesses
    }

    /// One step of a logistic regression on the margin's logarithm.
    pub fn observe(&mut self, margin: f32, was_right: bool) {
        let chance = self.chance(margin);
        self.learning_rate =
            (1.0 / self.learning_rate + chance * (1.0 - chance)).recip().max(Self::LEAST_LEARNING_RATE);
        let surprise = chance - f64::from(u8::from(was_right));
        self.even_margin *= libm::exp(self.learning_rate * surprise);
        self.right_guesses += usize::from(was_right);
    }
}
