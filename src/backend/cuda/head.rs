//! The logits, and their way to the host: all of them, or only the candidates that the rows' shortlists need.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::CudaBackend;
use super::driver::Buffer;
use super::launch::{self, Candidate, Candidates, Launch, Operands, Selection, SplitOutliers};
use super::product::Finish;
use super::queue::Queue;
use super::rows::Rows;
use super::weights::Head;
use crate::backend::{Logits, Normed};
use crate::error::Result;
use crate::step::Shortlist;

/// The kernel finds more candidates than were asked for, so a longer shortlist would often overflow its 255 slots.
const LONGEST_SHORTLIST: usize = 128;

impl CudaBackend {
    /// Queues the head's products. The logits have no padding, so that they can be copied as they are.
    pub(super) fn queue_head(&self, queue: &mut Queue, head: &Head, x: Normed<Self>, cap: Option<f32>) -> Result<Rows> {
        let logits = Rows::with_stride(queue, x.1.count, head.matrix.outputs, head.matrix.outputs)?;
        let last = Finish { soft_cap: cap, ..Finish::PLAIN };
        let Some(split) = &head.split else {
            self.product(queue, &head.matrix, x, last, &logits);
            return Ok(logits);
        };
        let Normed(norm, x) = x;
        let rest = Rows::new(queue, x.count, x.width)?;
        let outliers = Rows::new(queue, x.count, split.channel_count + 1)?;
        rest.gather(queue, x, None)?;
        if let Some(norm) = norm {
            queue.for_each_row(x.count, norm.arguments().on(rest.all()));
        }
        let split_outliers = SplitOutliers {
            outliers: outliers.all(),
            centre: split.centre.address(),
            channels: split.channels.address(),
        };
        queue.for_each_row(x.count, split_outliers.on(rest.all()));
        self.product(queue, &head.matrix, Normed(None, &rest), Finish::PLAIN, &logits);
        self.product(queue, &split.outliers, Normed(None, &outliers), Finish { accumulates: true, ..last }, &logits);
        Ok(logits)
    }

    /// Runs the step. A logit that no shortlist needs may come back as minus infinity.
    pub(super) fn download(&self, queue: &mut Queue, logits: &Rows, lists: Option<&[Shortlist]>) -> Result<Logits> {
        let lists =
            lists.filter(|lists| lists.iter().all(|list| list.count <= LONGEST_SHORTLIST && list.mask.is_none()));
        let found = lists.map(|lists| queue_selection(queue, logits, lists)).transpose()?;
        self.send(queue)?;

        let mut on_host = self.host.rows(logits.count, logits.width)?;
        let candidates = found.map(|found| download_candidates(&found, logits.count)).transpose()?.flatten();
        match candidates {
            Some(candidates) => self.host.for_each_row(&mut on_host, 1, |row, logits| {
                logits.fill(f32::NEG_INFINITY);
                for &Candidate { token, logit } in &candidates[row].list[..candidates[row].count as usize] {
                    logits[token as usize] = logit;
                }
            }),
            None => logits.buffer.as_ref().expect("the logits were made on the device").download(on_host.as_mut())?,
        }
        Ok(Box::new(on_host))
    }
}

/// Gives the buffer that will hold each row's [`Candidates`].
fn queue_selection(queue: &mut Queue, logits: &Rows, lists: &[Shortlist]) -> Result<Arc<Buffer>> {
    let mut demoted = Vec::new();
    let mut ranges = Vec::new();
    for list in lists {
        let mut tokens = list.demoted.clone();
        // The kernel uses them as indices.
        tokens.retain(|&token| (token as usize) < logits.width);
        tokens.sort_unstable();
        tokens.dedup();
        ranges.push(demoted.len()..demoted.len() + tokens.len());
        demoted.extend(tokens.into_iter().map(|token| Candidate { token, logit: 0.0 }));
    }
    let first_demoted = queue.stage_in(&demoted, demoted.len().next_power_of_two())?;
    let shortlists = lists.iter().zip(ranges).map(|(list, own)| launch::Shortlist {
        demoted: first_demoted + (own.start * size_of::<Candidate>()) as u64,
        demoted_count: own.len() as u32,
        count: list.count as u32,
    });
    let shortlists = queue.stage(&Vec::from_iter(shortlists))?;
    let found = queue.lend(logits.count, size_of::<Candidates>())?;
    let selection = Selection { logits: logits.all(), shortlists, found: found.address() };
    queue.launch(Launch::new("candidates", [logits.count, 1], selection), None);
    Ok(found)
}

/// `None` if some row has too many, as it does when most of its logits tie.
fn download_candidates(found: &Buffer, rows: usize) -> Result<Option<Vec<Candidates>>> {
    let mut candidates = vec![Candidates::zeroed(); rows];
    found.download(&mut candidates)?;
    Ok(candidates.iter().all(|row| row.count <= row.list.len() as u64).then_some(candidates))
}
