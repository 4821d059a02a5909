//! What the `nextok` program, the tests and the benchmarks use beyond the public API. It is outside the compatibility
//! promise. Each item is named here, so that the compiler reports whatever none of them uses as dead code.

pub mod api {
    pub mod inside {
        pub use crate::api::inside::{model_of, needs_chat, plan_of, prepared_of, runtime_of, session_on, stream_in};
    }
}

pub mod backend {
    pub use crate::backend::{
        Activation, Attention, Backend, CacheLayer, CacheShape, Cost, Heads, KvFormat, KvShape, Layout, Logits, Meter,
        Normed, Qkv, Recurring,
    };
    pub mod candle {
        pub use crate::backend::candle::{Accelerator, CandleBackend, explain};
    }
    pub mod cpu {
        pub use crate::backend::cpu::{CpuBackend, TensorSource};
    }
    pub mod cuda {
        pub use crate::backend::cuda::{Buffer, CudaBackend, Driver, Gpu};
        #[cfg(feature = "cuda-emulated")]
        pub use crate::backend::cuda::{Calls, Emulator};
        pub mod launch {
            pub use crate::backend::cuda::launch::{Columns, Launch, Operands, RowOperations, Scale};
        }
    }
}

pub mod batch {
    pub use crate::batch::{
        Batch, Existing, FieldRoles, OutputFile, Resumed, RowTemplate, Shard, Survey, Table, TableOptions,
        check_labels, is_formula, refuse_stdout_onto, row_seed,
    };
}

pub mod bench {
    pub use crate::bench::{
        Achieved, Baseline, Case, Curve, Figures, Limits, Outcome, Percentiles, Phase, Point, Repeats, Summary, Sweep,
        plot, reset_peak_memory,
    };
}

pub mod chat {
    pub use crate::chat::{Conversation, load, save};
}

pub mod checkpoint {
    pub use crate::checkpoint::{Checkpoint, Files, HubAccess};
    pub mod cache {
        pub use crate::checkpoint::cache::{RepositoryCache, cache_folder, cached_names};
    }
    pub mod catalog {
        pub use crate::checkpoint::catalog::presets;
    }
    pub mod config {
        pub use crate::checkpoint::config::Document;
    }
    pub mod gguf {
        pub mod file_names {
            pub use crate::checkpoint::gguf::file_names::{choose, variants};
        }
    }
    pub mod hub {
        pub mod client {
            pub use crate::checkpoint::hub::client::{Client, Settings};
        }
        pub mod proxy {
            pub use crate::checkpoint::hub::proxy::Proxies;
        }
    }
    pub mod location {
        pub use crate::checkpoint::location::{Location, Repository};
    }
    pub mod mapping {
        pub use crate::checkpoint::mapping::Mapped;
    }
    pub mod packed {
        pub use crate::checkpoint::packed::{CopyFolder, LAYOUT, Listed};
    }
    pub mod tensors {
        pub use crate::checkpoint::tensors::{Layout, Stored, Tensor};
    }
}

pub mod decode {
    pub use crate::decode::{Branch, Chain, Language, Plan, Plugins, Scoring, ScoringOptions, Strategy, common_length};
    pub mod ngram {
        pub use crate::decode::ngram::{NgramGuesser, longest_match};
    }
    pub mod ranking {
        pub use crate::decode::ranking::best;
    }
}

pub mod encoding {
    pub use crate::encoding::{MIB, PROMPT_LIMIT_MIB, SAVE_AS_UTF8, decoded, read_file, read_input_text, utf8_text};
}

pub mod engine {
    pub use crate::engine::{Engine, EngineOptions, GroupId, Guessers, Slot};
}

pub mod error {
    pub use crate::error::{byte_size, cannot, error, hush_contained_panics};
}

pub mod explain {
    pub use crate::explain::{Explorer, Odds, Page, Scale, Screen, Step, run};
    pub mod table {
        pub use crate::explain::table::{BYTES_BEFORE, Tone, beams, candidates, heading, summary, visible};
    }
}

pub mod jinja {
    pub use crate::jinja::SOURCE_LIMIT_MIB;
}

pub mod kernels {
    pub use crate::kernels::Cpu;
    pub mod attention {
        pub use crate::kernels::attention::{
            Context, Entry, PAGE_TOKENS, Query, SEGMENT_PAGES, Strip, attend, page_len, store,
        };
    }
    pub mod formats {
        pub use crate::kernels::formats::Format;
    }
    pub mod matmul {
        pub use crate::kernels::matmul::{Finish, Input, gated_matmul, matmul};
    }
    pub mod matrix {
        pub use crate::kernels::matrix::Matrix;
    }
    pub mod matrix_unit {
        pub mod tiles {
            pub use crate::kernels::matrix_unit::tiles::{Registers, TileUnit, Tiles};
        }
    }
    pub mod memory {
        pub use crate::kernels::memory::Arena;
    }
    pub mod norm {
        pub use crate::kernels::norm::LayerNorm;
    }
    pub mod pool {
        pub use crate::kernels::pool::{Pool, Tally, available_threads};
    }
    pub mod recurrence {
        pub use crate::kernels::recurrence::{Convolution, DeltaHeads, DeltaRule, Recurrence};
    }
    pub mod scan {
        pub use crate::kernels::scan::{
            count_and_mass, cut_below, exponentiate, max, run_masses, shift_and_divide, visit_between,
        };
    }
    pub mod simd {
        pub use crate::kernels::simd::{Isa, LANES, Portable, Vectors};
    }
}

pub mod kv {
    pub use crate::kv::{
        BLOCK_TOKENS, BlockPool, BlockTable, Budget, LayerGroups, Limits, Window, blocks_for, first_visible,
    };
}

pub mod model {
    pub use crate::model::{Architecture, Forward, Network, Shape};
}

pub mod openai {
    pub use crate::openai::Endpoint;
    pub mod request {
        pub use crate::openai::request::{Order, Served};
    }
}

pub mod option_names {
    pub use crate::option_names::is_option;
}

pub mod quant {
    pub use crate::quant::Quant;
}

pub mod record {
    pub use crate::record::{Provenance, Record, call_as_json, json_line};
}

pub mod replace {
    pub use crate::replace::check_folder;
}

pub mod rows {
    pub use crate::rows::{
        CONTINUATION, Cell, Feed, Format, Hooks, Input, ROW_LIMIT_MIB, Row, encoding_named, has_extension, key, read,
    };
    pub mod options {
        pub use crate::rows::options::{option_of, takes_texts, typed};
    }
    pub mod pipeline {
        pub use crate::rows::pipeline::{Halt, Pipeline, Tally, Work};
    }
}

pub mod runtime {
    pub use crate::runtime::{Runtime, refuse_huge_prompt};
    pub mod fit {
        pub use crate::runtime::fit::{refuse_unless_it_fits, weight_bytes};
    }
    pub mod format {
        pub use crate::runtime::format::{WeightFormat, format_of};
    }
    pub mod load {
        pub use crate::runtime::load::{open_checkpoint, open_tokenizer};
    }
    pub mod processor {
        pub use crate::runtime::processor::Processor;
    }
    pub mod text {
        pub use crate::runtime::text::Text;
    }
}

pub mod score {
    pub use crate::score::{Damage, Pairs, Perplexity, TEXT_LIMIT_MIB, WindowOptions, Windows};
}

pub mod server {
    pub use crate::server::{Guard, Server};
    pub mod budget {
        pub use crate::server::budget::Budget;
    }
    pub mod channel {
        pub use crate::server::channel::{Inbox, channel};
    }
    pub mod job {
        pub use crate::server::job::{Job, Task};
    }
    pub mod metrics {
        pub use crate::server::metrics::Metrics;
    }
    pub mod worker {
        pub use crate::server::worker::{BACKLOG_BYTES, Worker};
    }
}

pub mod step {
    pub use crate::step::{LazyMask, Shortlist, Step};
}

pub mod system {
    pub use crate::system::machine_memory;
    pub mod rlimit {
        pub use crate::system::rlimit::share_malloc_arenas;
    }
}

pub mod text {
    pub use crate::text::{TemplateInput, TextStream, Tokenizer, Vocabulary, encode_in_sections};
}

pub mod wording {
    pub use crate::wording::{Wording, in_backquotes};
}
