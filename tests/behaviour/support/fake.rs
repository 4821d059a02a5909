//! A model whose logits are any function of the history. It reads that history back from its cache blocks, so a fault
//! in paging, forking or prefix reuse changes its answers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nextok::internal::backend::{AttentionShape, KvFormat, Logits, Meter};
use nextok::internal::decode::{Language, Plan, Plugins};
use nextok::internal::engine::{Engine, EngineOptions, Event};
use nextok::internal::kernels::Cpu;
use nextok::internal::kv::BLOCK_TOKENS;
use nextok::internal::model::{Forward, Network, Shape};
use nextok::internal::step::Step;
use nextok::internal::text::Vocabulary;
use nextok::{Choice, Completion, Result, Stream, Timings};
use serde_json::Value;

use super::{best_isa, noise, settings};

pub const CONTEXT: usize = 1024;
const ATTENTION: AttentionShape = AttentionShape { layers: 1, heads: 1, kv_heads: 1, head_size: 4, kv: KvFormat::F32 };
pub const BLOCK_BYTES: usize = BLOCK_TOKENS * 32;

type Rule = Box<dyn Fn(&[u32]) -> Vec<f32> + Send + Sync>;

struct Scripted {
    vocabulary: usize,
    rule: Rule,
    blocks_allocated: AtomicUsize,
    meter: Meter,
}

impl Network for Scripted {
    fn shape(&self) -> Shape {
        let vocabulary = self.vocabulary;
        Shape { vocabulary, context: CONTEXT, width: 4, attention: ATTENTION, parameters: 0 }
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn start(self: Arc<Self>, _: usize) -> Forward {
        let mut blocks = HashMap::<usize, [u32; BLOCK_TOKENS]>::new();
        Box::new(move |step: &Step| {
            for copy in &step.copies {
                let from = blocks[&copy.from];
                blocks.entry(copy.to).or_default()[..copy.tokens].copy_from_slice(&from[..copy.tokens]);
            }
            for span in &step.spans {
                for (at, row) in (span.start..).zip(span.rows.clone()) {
                    assert_eq!(step.positions[row] as usize, at);
                    blocks.entry(span.blocks[at / BLOCK_TOKENS]).or_default()[at % BLOCK_TOKENS] = step.tokens[row];
                }
            }
            self.blocks_allocated.fetch_max(blocks.len(), Ordering::Relaxed);
            let logits = step.logit_rows.iter().flat_map(|&row| {
                let span = step.spans.iter().find(|span| span.rows.contains(&row)).unwrap();
                let cached = span.blocks.iter().flat_map(|block| blocks[block]);
                (self.rule)(&cached.take(step.positions[row] as usize + 1).collect::<Vec<_>>())
            });
            Ok(Box::new(logits.collect::<Vec<_>>()) as Logits)
        })
    }
}

pub struct Fake {
    network: Arc<Scripted>,
    pub language: Arc<Language>,
}

/// Token 0 is the end token, and the others are spelled `<1>`, `<2>` and so on.
pub fn numbered(size: usize) -> Vec<Vec<u8>> {
    (0..size).map(|id| format!("<{id}>").into_bytes()).collect()
}

/// Logits that depend on every token of the history.
pub fn chaotic(history: &[u32], size: usize) -> Vec<f32> {
    let seed =
        history.iter().fold(0u64, |hash, &token| hash.wrapping_mul(1_000_003).wrapping_add(u64::from(token) + 1));
    noise(seed, size).into_iter().map(|value| 3.0 * value).collect()
}

impl Fake {
    /// Token 0 is the end token.
    pub fn new(spellings: Vec<Vec<u8>>, rule: impl Fn(&[u32]) -> Vec<f32> + Send + Sync + 'static) -> Self {
        let network = Arc::new(Scripted {
            vocabulary: spellings.len(),
            rule: Box::new(rule),
            blocks_allocated: 0.into(),
            meter: Meter::default(),
        });
        let language = Language {
            vocabulary: Vocabulary::new(spellings.into_iter().map(Some)),
            context: CONTEXT,
            start_token: Some(0),
            end_tokens: vec![0],
            defaults: settings(serde_json::json!({"seed": 1})),
            isa: best_isa(),
            grammars: Default::default(),
        };
        Self { network, language: Arc::new(language) }
    }

    pub fn chaotic(size: usize) -> Self {
        Self::new(numbered(size), move |history| chaotic(history, size))
    }

    /// Always gives these logits, and has no end token.
    pub fn constant(logits: &[f32]) -> Self {
        let logits = logits.to_vec();
        Self::new(numbered(logits.len()), move |_| logits.clone()).with_end_tokens(&[])
    }

    /// Tokens 1, 2, ... are `pieces`. Each is followed by the next, and the last by the end token.
    pub fn emitting<T: AsRef<[u8]>>(pieces: &[T]) -> Self {
        let spellings: Vec<_> =
            [&b"<end>"[..]].into_iter().chain(pieces.iter().map(T::as_ref)).map(Vec::from).collect();
        let size = spellings.len() as u32;
        Self::new(spellings, move |history| {
            (0..size).map(|token| if token == (history.last().unwrap() + 1) % size { 0.0 } else { -60.0 }).collect()
        })
    }

    pub fn with_end_tokens(mut self, tokens: &[u32]) -> Self {
        Arc::get_mut(&mut self.language).unwrap().end_tokens = tokens.to_vec();
        self
    }

    pub fn engine(&self, threads: usize, options: EngineOptions) -> Engine {
        let network: Arc<dyn Network> = self.network.clone();
        Engine::new(&network, &Arc::new(Cpu::new(best_isa(), threads).unwrap()), options)
    }

    /// The most cache blocks that any of its engines has had memory for.
    pub fn blocks_allocated(&self) -> usize {
        self.network.blocks_allocated.load(Ordering::Relaxed)
    }

    pub fn plan(&self, prompt: &[u32], options: Value) -> Result<Arc<Plan>> {
        Plan::new(&self.language, prompt.to_vec(), &[&settings(options)])
    }

    pub fn stream(&self, prompt: &[u32], options: Value) -> Result<Stream> {
        Stream::of_plan(self.engine(1, EngineOptions::default()), self.plan(prompt, options)?, Plugins::default())
    }

    pub fn run(&self, prompt: &[u32], options: Value) -> Result<Completion> {
        self.stream(prompt, options)?.finish()
    }
}

/// Submits the plans together, and gives their results in that order.
pub fn run_together(engine: &mut Engine, plans: &[Arc<Plan>]) -> Vec<(Vec<Choice>, Timings)> {
    for plan in plans {
        engine.submit(plan.strategy(Plugins::default()).unwrap()).unwrap();
    }
    let mut results = BTreeMap::new();
    for _ in 0..100_000 {
        for event in engine.step().unwrap() {
            if let Event::Finished(id, outcome) = event {
                results.insert(id, outcome.unwrap());
            }
        }
        if engine.requests() == 0 {
            return results.into_values().collect();
        }
    }
    panic!("the engine makes no progress")
}
