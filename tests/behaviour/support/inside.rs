//! What tests ask of a loaded model past the public API.

use std::sync::Arc;

use nextok::internal::decode::{Plan, Plugins, Strategy};
use nextok::internal::engine::{Engine, EngineOptions};
use nextok::internal::runtime::Runtime;
use nextok::internal::text::TemplateInput;
use nextok::{Message, Result, Settings};

pub trait Inside {
    fn engine(&self) -> Engine;
    fn plan(&self, text: &str, given: &[&Settings]) -> Result<Arc<Plan>>;
    fn chat_tokens(&self, messages: &[Message]) -> Result<Vec<u32>>;
    fn identity(&self) -> Result<String>;
}

impl Inside for Runtime {
    fn engine(&self) -> Engine {
        self.engine_with(EngineOptions::default())
    }

    fn plan(&self, text: &str, given: &[&Settings]) -> Result<Arc<Plan>> {
        Plan::new(&self.language, self.encode(text)?, given)
    }

    fn chat_tokens(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat(TemplateInput { messages: messages.to_vec(), ..TemplateInput::default() })
    }

    fn identity(&self) -> Result<String> {
        self.checkpoint.identity().map(String::from)
    }
}

pub trait PlainStrategy {
    /// What a session would submit for this plan, without plugged-in steps.
    fn plain_strategy(&self) -> Box<dyn Strategy>;
}

impl PlainStrategy for Arc<Plan> {
    fn plain_strategy(&self) -> Box<dyn Strategy> {
        self.strategy(self.compile().unwrap(), Plugins::default())
    }
}
