//! One machine's share of the rows.

use std::str::FromStr;

/// Every `count`th row, starting at row `first`.
#[derive(Debug, Clone, Copy)]
pub struct Shard {
    first: u64,
    count: u64,
}

impl Shard {
    pub fn is_whole(self) -> bool {
        self.count == 1
    }

    pub fn holds(self, row_number: u64) -> bool {
        (row_number - 1) % self.count == self.first - 1
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, count) = text.split_once('/').unwrap_or_default();
        match (first.parse(), count.parse()) {
            (Ok(first), Ok(count)) if (1..=count).contains(&first) => Ok(Self { first, count }),
            _ => Err("expected K/N with K from 1 to N, such as 2/8"),
        }
    }
}
