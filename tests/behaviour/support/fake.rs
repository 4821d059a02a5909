//! A model whose logits are any function of the history. It reads that history back from its cache blocks, so a fault
//! in paging, forking or prefix reuse changes its answers.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::inside::PlainStrategy;
use nextok::internal::api::inside::{prepared_of, session_on, stream_in};
use nextok::internal::backend::{CacheLayer, CacheShape, KvFormat, KvShape, Logits, Meter};
use nextok::internal::decode::{Language, Plan, Plugins};
use nextok::internal::engine::{Engine, EngineOptions, Slot};
use nextok::internal::error::error;
use nextok::internal::kernels::Cpu;
use nextok::internal::kv::{BLOCK_TOKENS, LayerGroups, Window, first_visible};
use nextok::internal::model::{Forward, Network, Shape};
use nextok::internal::step::Step;
use nextok::internal::text::Vocabulary;
use nextok::{Choice, Completion, ErrorKind, Event, Prepared, Result, Session, Stream, Timings};
use parking_lot::Mutex;
use serde_json::Value;

use super::{best_isa, noise, settings, tiny_model};

pub const CONTEXT: usize = 1024;
pub const BLOCK_BYTES: usize = BLOCK_TOKENS * 32;

type Rule = Arc<dyn Fn(&[u32]) -> Vec<f32> + Send + Sync>;

struct Scripted {
    shape: Shape,
    rule: Rule,
    /// The rule of its narrow copy, if it has the memory for one.
    copy_rule: Option<Rule>,
    /// The rule is given what each group of layers sees, and an entry of the cache depends on all tokens before it.
    is_layered: bool,
    blocks_allocated: AtomicUsize,
    /// A step that needs more blocks than this gets no memory.
    affordable_blocks: usize,
    work: Mutex<Vec<Work>>,
    meter: Meter,
}

/// One thing that a model has done.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Work {
    Pass { rows: usize },
    PassOfCopy { rows: usize },
    PartOfCopy,
}

pub const COPY_PARTS: usize = 5;

#[derive(Clone, Copy, Default)]
struct Entry {
    value: u32,
    /// The narrow copy wrote it, so an exact pass must never read it.
    is_rough: bool,
}

impl Scripted {
    fn new(shape: Shape, rule: Rule, copy_rule: Option<Rule>, is_layered: bool) -> Arc<Self> {
        let (blocks_allocated, work, meter) = Default::default();
        Arc::new(Self {
            shape,
            rule,
            copy_rule,
            is_layered,
            blocks_allocated,
            affordable_blocks: usize::MAX,
            work,
            meter,
        })
    }
}

/// Each group is one layer.
fn cache_shape(windows: &[Window], longrope_switch: Option<usize>) -> CacheShape {
    let shape = |window| KvShape { kv_heads: 1, head_size: 4, window };
    let layers = windows.iter().enumerate().map(|(group, &window)| CacheLayer { shape: shape(window), group, lane: 0 });
    let groups = LayerGroups { windows: windows.to_vec(), longrope_switch, state_blocks: 0 };
    CacheShape { kv: KvFormat::F32, layers: layers.collect(), state_layers: Vec::new(), groups, lanes: 1 }
}

impl Network for Scripted {
    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn meter(&self) -> &Meter {
        &self.meter
    }

    fn has_narrow_copy(&self) -> bool {
        self.work.lock().iter().filter(|&&work| work == Work::PartOfCopy).count() == COPY_PARTS
    }

    fn grow_narrow_copy(&self) -> Result<()> {
        self.work.lock().push(Work::PartOfCopy);
        self.copy_rule.as_ref().map(drop).ok_or_else(|| error(ErrorKind::Memory, "no memory for the copy"))
    }

    fn start(self: Arc<Self>, most_blocks: usize) -> Forward {
        let mut blocks = HashMap::<usize, [Entry; BLOCK_TOKENS]>::new();
        Box::new(move |step: &Step| {
            if step.blocks_needed() > self.affordable_blocks {
                return Err(error(ErrorKind::Memory, "no memory for the cache"));
            }
            let (rows, is_rough) = (step.tokens.len(), step.is_for_narrow_copy);
            assert!(!is_rough || self.has_narrow_copy());
            self.work.lock().push(if is_rough { Work::PassOfCopy { rows } } else { Work::Pass { rows } });
            let rule = if is_rough { self.copy_rule.as_ref().unwrap() } else { &self.rule };
            let read = |entry: Entry| {
                assert!(is_rough || !entry.is_rough, "an exact pass read what the copy wrote");
                entry.value
            };
            for copy in &step.copies {
                let from = blocks[&copy.from];
                blocks.entry(copy.to).or_default()[..copy.tokens].copy_from_slice(&from[..copy.tokens]);
            }
            for span in &step.spans {
                for (group, run) in (0..).zip(&span.blocks) {
                    for (at, row) in (span.start..).zip(span.rows.clone()) {
                        assert_eq!(step.positions[row] as usize, at);
                        assert!(at < self.shape.context);
                        let before = match at.checked_sub(1) {
                            _ if !self.is_layered => 0,
                            Some(last) => read(blocks[&run.at(last)][last % BLOCK_TOKENS]),
                            None => 2 * group + u32::from(span.is_long),
                        };
                        let value = before.wrapping_mul(1_000_003).wrapping_add(step.tokens[row]);
                        blocks.entry(run.at(at)).or_default()[at % BLOCK_TOKENS] = Entry { value, is_rough };
                    }
                }
            }
            let states = advance_states(step, self.shape.cache.groups.state_blocks, &mut blocks, read);
            assert!(blocks.len() <= most_blocks);
            self.blocks_allocated.fetch_max(blocks.len(), Ordering::Relaxed);
            let logits = step.logit_rows.iter().flat_map(|&row| {
                let span = step.spans.iter().find(|span| span.rows.contains(&row)).unwrap();
                let position = step.positions[row] as usize;
                assert_eq!(
                    span.is_long,
                    self.shape.cache.groups.longrope_switch.is_some_and(|short| position >= short)
                );
                let mut seen = Vec::new();
                for (run, &window) in span.blocks.iter().zip(&self.shape.cache.groups.windows) {
                    let visible = first_visible(window, position)..=position;
                    seen.extend(visible.map(|at| read(blocks[&run.at(at)][at % BLOCK_TOKENS])));
                }
                seen.extend(states.iter().map(|after_row| after_row[row]));
                rule(&seen)
            });
            Ok(Box::new(logits.collect::<Vec<_>>()) as Logits)
        })
    }
}

/// Each block of a state stands for one recurrent layer, and holds a hash of all tokens. Gives each layer's hash after each
/// row. A wave's spans go last to first, since a backend may take them in any order.
fn advance_states(
    step: &Step,
    layers: usize,
    blocks: &mut HashMap<usize, [Entry; BLOCK_TOKENS]>,
    read: impl Fn(Entry) -> u32,
) -> Vec<Vec<u32>> {
    let layer = |layer: usize| {
        let mut after_row = vec![0; step.tokens.len()];
        for span in step.waves().into_iter().flat_map(|wave| wave.iter().rev()) {
            assert_eq!(span.state.from.is_none(), span.start == 0);
            let whole = |block: &[Entry]| block.iter().map(|&entry| read(entry)).reduce(u32::midpoint).unwrap();
            let mut value = span.state.from.as_ref().map_or(layer as u32, |state| whole(&blocks[&state[layer]]));
            for (rows, state) in span.runs_between_saves() {
                for row in rows {
                    value = value.wrapping_mul(999_983).wrapping_add(step.tokens[row] + 1);
                    after_row[row] = value;
                }
                blocks.insert(state[layer], [Entry { value, is_rough: step.is_for_narrow_copy }; BLOCK_TOKENS]);
            }
        }
        after_row
    };
    (0..layers).map(layer).collect()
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
        let (vocabulary, cache) = (spellings.len(), cache_shape(&[None], None));
        let shape = Shape { vocabulary, context: CONTEXT, hidden_size: 4, layers: 1, heads: 1, cache, parameters: 0 };
        let network = Scripted::new(shape, Arc::new(rule), None, false);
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

    /// Gives it one group of layers for each window, of at least 2, and a longer context.
    pub fn with_windows(mut self, windows: &[Window], longrope_switch: Option<usize>) -> Self {
        let shape =
            Shape { cache: cache_shape(windows, longrope_switch), context: 4 * CONTEXT, ..self.network.shape.clone() };
        Arc::get_mut(&mut self.language).unwrap().context = shape.context;
        Self { network: Scripted::new(shape, self.network.rule.clone(), self.network.copy_rule.clone(), true), ..self }
    }

    /// Gives it a running state of so many blocks. This must come after [`with_windows`](Self::with_windows).
    pub fn with_state(mut self, blocks: usize) -> Self {
        Arc::get_mut(&mut self.network).unwrap().shape.cache.groups.state_blocks = blocks;
        self
    }

    /// Its narrow copy will have the logits of `other`.
    pub fn with_copy_like(self, other: &Self) -> Self {
        let Scripted { shape, rule, is_layered, .. } = &*self.network;
        Self {
            network: Scripted::new(shape.clone(), rule.clone(), Some(other.network.rule.clone()), *is_layered),
            ..self
        }
    }

    pub fn with_context(mut self, context: usize) -> Self {
        Arc::get_mut(&mut self.language).unwrap().context = context;
        Arc::get_mut(&mut self.network).unwrap().shape.context = context;
        self
    }

    pub fn with_memory_for(mut self, blocks: usize) -> Self {
        Arc::get_mut(&mut self.network).unwrap().affordable_blocks = blocks;
        self
    }

    pub fn network(&self) -> Arc<dyn Network> {
        self.network.clone()
    }

    /// A function that gives all that it has done so far.
    pub fn work(&self) -> impl Fn() -> Vec<Work> + Send + Sync + use<> {
        let network = self.network.clone();
        move || network.work.lock().clone()
    }

    /// The same model, with a count of blocks of its own.
    pub fn twin(&self) -> Self {
        let Scripted { shape, rule, copy_rule, is_layered, .. } = &*self.network;
        Self {
            network: Scripted::new(shape.clone(), rule.clone(), copy_rule.clone(), *is_layered),
            language: self.language.clone(),
        }
    }

    pub fn engine(&self, threads: usize, options: EngineOptions) -> Engine {
        Engine::new(&self.network(), &Arc::new(Cpu::new(best_isa(), threads).unwrap()), options)
    }

    /// The most cache blocks that any of its engines has had memory for.
    pub fn blocks_allocated(&self) -> usize {
        self.network.blocks_allocated.load(Ordering::Relaxed)
    }

    pub fn plan(&self, prompt: &[u32], options: Value) -> Result<Arc<Plan>> {
        Plan::new(&self.language, prompt.to_vec(), &[&settings(options)])
    }

    pub fn prepare(&self, prompt: &[u32], options: Value) -> Result<Prepared> {
        prepared_of(self.plan(prompt, options)?, Plugins::default())
    }

    /// It takes only requests from [`Self::prepare`].
    pub fn session(&self, batch_size: usize, options: EngineOptions) -> Session {
        session_on(tiny_model(), &self.language, self.engine(1, options), batch_size)
    }

    pub fn stream(&self, prompt: &[u32], options: Value) -> Result<Stream> {
        stream_in(self.session(1, EngineOptions::default()), &self.prepare(prompt, options)?)
    }

    pub fn run(&self, prompt: &[u32], options: Value) -> Result<Completion> {
        self.stream(prompt, options)?.finish()
    }
}

/// Runs one step, and gives the outcome of each request that ended in it.
pub fn endings(engine: &mut Engine) -> Vec<(Slot, Result<Completion>)> {
    let ending = |(slot, event)| match event {
        Event::Finished(completion) => Some((slot, Ok(*completion))),
        Event::Failed(why) => Some((slot, Err(why))),
        _ => None,
    };
    engine.step().unwrap().into_iter().filter_map(ending).collect()
}

/// Submits the plans together, and gives their results in that order.
pub fn run_together(engine: &mut Engine, plans: &[Arc<Plan>]) -> Vec<(Vec<Choice>, Timings)> {
    for plan in plans {
        engine.submit(0, plan.plain_strategy()).unwrap();
    }
    let mut results = BTreeMap::new();
    for _ in 0..100_000 {
        results.extend(endings(engine).into_iter().map(|(slot, outcome)| (slot, outcome.unwrap())));
        if engine.requests() == 0 {
            return results.into_values().map(|completion| (completion.choices, completion.timings)).collect();
        }
    }
    panic!("the engine makes no progress")
}
