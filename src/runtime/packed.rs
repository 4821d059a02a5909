//! When a packed copy is written: once the first token has been computed, so that the two do not compete for the cores.

use std::sync::Arc;

use crate::backend::Meter;
use crate::checkpoint::packed::Writer;
use crate::error::Result;
use crate::model::{Forward, Network, Shape};

/// A network that sets `writer` going after its first logits.
pub struct WritesCopy {
    pub network: Arc<dyn Network>,
    pub writer: Arc<Writer>,
}

impl Network for WritesCopy {
    fn shape(&self) -> &Shape {
        self.network.shape()
    }

    fn meter(&self) -> &Meter {
        self.network.meter()
    }

    fn has_narrow_copy(&self) -> bool {
        self.network.has_narrow_copy()
    }

    fn grow_narrow_copy(&self) -> Result<()> {
        self.network.grow_narrow_copy()
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut forward = Arc::clone(&self.network).start(most_blocks);
        Box::new(move |step| {
            let logits = forward(step)?;
            if !step.logit_rows.is_empty() {
                self.writer.begin();
            }
            Ok(logits)
        })
    }
}
