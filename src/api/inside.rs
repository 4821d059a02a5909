//! The ways past the public API, for `bench`, `explain` and the tests. They are outside the compatibility promise.

use std::sync::Arc;

use super::{Model, Prepared, Session, Stream};
use crate::decode::{Language, Plan, Plugins, Settings};
use crate::engine::Engine;
use crate::error::Result;
use crate::runtime::Runtime;

pub fn model_of(runtime: Runtime) -> Model {
    Model(Arc::new(runtime))
}

pub fn runtime_of(model: &Model) -> &Runtime {
    &model.0
}

pub fn prepared_of(plan: Arc<Plan>, plugins: Plugins) -> Result<Prepared> {
    Prepared::new(plan, plugins)
}

/// Whether the settings have an option that only a conversation can have.
pub fn needs_chat(settings: &Settings) -> bool {
    settings.chat_option().is_some()
}

pub fn plan_of(prepared: &Prepared) -> &Arc<Plan> {
    prepared.plan()
}

/// A session on a given engine, for plans in `language`. It needs `model` only for requests that are not yet prepared.
pub fn session_on(model: &Model, language: &Arc<Language>, engine: Engine, batch_size: usize) -> Session {
    Session::new(&model.0, language, engine, batch_size)
}

pub fn engine_of(session: &mut Session) -> &mut Engine {
    &mut session.engine
}

pub fn stream_in(session: Session, request: &Prepared) -> Result<Stream> {
    Stream::start(session, request)
}
