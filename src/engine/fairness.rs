//! How groups of requests share the cache and the steps. The server makes a group of each HTTP request's prompts.
//!
//! Each group is guaranteed an equal share of the cache, and may use more while others leave it free. In a step, the
//! groups that want no more than an equal share go first, and the others take turns at the rest, by deficit round
//! robin. They take turns, and do not split the step, so that prompts with a common prefix still compute it once.

use std::collections::BTreeMap;

use super::request::Owner;
use super::{EngineOptions, GroupId, Request};
use crate::kv::{BlockPool, LayerGroups};

/// After this many steps without room, the oldest request is guaranteed what it needs, even beyond its group's share.
const STARVATION_STEPS: usize = 256;

/// The work of a step, which is limited in both of these.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub tokens: usize,
    pub logit_rows: usize,
}

impl Work {
    fn fraction_of_step(self, options: &EngineOptions) -> f64 {
        let tokens = self.tokens as f64 / options.step_tokens as f64;
        tokens.max(self.logit_rows as f64 / options.step_logits as f64).min(1.0)
    }
}

#[derive(Default)]
pub struct Fairness {
    /// The fraction of a step that each group is owed, from -1 to 1.
    credits: BTreeMap<GroupId, f64>,
}

impl Fairness {
    /// Gives each group its place in the order of the next step.
    pub fn turns(&mut self, requests: &[Request], options: &EngineOptions) -> BTreeMap<GroupId, usize> {
        let mut wanted = BTreeMap::<GroupId, Work>::new();
        for request in requests {
            let work = wanted.entry(request.group).or_default();
            for (sequence, table) in request.tables.iter().enumerate() {
                let need = request.strategy.need(sequence);
                if !need.is_waiting() {
                    work.tokens += need.tokens.len() - table.cached();
                    work.logit_rows += need.tokens.len() - need.logits_from;
                }
            }
        }
        self.credits = wanted.keys().map(|&group| (group, self.credits.get(&group).copied().unwrap_or(0.0))).collect();

        let equal_share = 1.0 / wanted.len() as f64;
        let urgency = |group: &GroupId| match wanted[group].fraction_of_step(options) {
            fraction if fraction <= equal_share => f64::INFINITY,
            fraction => self.credits[group] - fraction,
        };
        let mut order: Vec<_> = wanted.keys().copied().collect();
        order.sort_by(|a, b| urgency(b).total_cmp(&urgency(a)));
        order.into_iter().zip(0..).collect()
    }

    /// Credits each group with an equal share of the step, less the work that it was given.
    pub fn settle(&mut self, given: &BTreeMap<GroupId, Work>, options: &EngineOptions) {
        let equal_share = 1.0 / self.credits.len() as f64;
        for (group, credit) in &mut self.credits {
            let used = given.get(group).map_or(0.0, |work| work.fraction_of_step(options));
            *credit = (*credit + equal_share - used).clamp(-1.0, 1.0);
        }
    }
}

/// Splits the sequences into those that are guaranteed room in the cache, and the others. Both are
/// oldest first. A group that is alone needs no guarantee.
pub fn split_by_guarantee(requests: &[Request], groups: usize, pool: &BlockPool) -> (Vec<Owner>, Vec<Owner>) {
    let (mut guaranteed, mut others) = (Vec::new(), Vec::new());
    let mut to_share = pool.capacity();
    let mut claimed = BTreeMap::<GroupId, usize>::new();
    for (index, request) in requests.iter().enumerate() {
        let owners: Vec<_> = (0..request.tables.len()).map(|sequence| Owner { request: index, sequence }).collect();
        // Beams wait for each other, so they are guaranteed together or not at all.
        for unit in owners.chunks(request.footprint.sequences) {
            let blocks: usize = unit.iter().map(|owner| own_blocks(request, owner.sequence, pool.groups())).sum();
            let is_starved = index == 0 && unit[0].sequence == 0 && request.steps_without_room >= STARVATION_STEPS;
            let claim = claimed.entry(request.group).or_default();
            *claim += blocks;
            if is_starved {
                to_share = to_share.saturating_sub(blocks);
            }
            match groups > 1 && (is_starved || *claim <= to_share / groups) {
                true => guaranteed.extend(unit),
                false => others.extend(unit),
            }
        }
    }
    (guaranteed, others)
}

/// The blocks that a sequence's tokens take. Those of the prompt count only for the request's first sequence.
fn own_blocks(request: &Request, sequence: usize, layers: &LayerGroups) -> usize {
    let shared = if sequence == 0 { 0 } else { request.footprint.shared_blocks(layers) };
    layers.blocks_for(request.strategy.need(sequence).tokens.len()) - shared
}
