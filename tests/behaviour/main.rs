//! Everything that can be tested with no network and no real model, as one program so that it links once.

mod support;

mod batch;
mod batch_files;
mod batch_resume;
mod beams;
mod bench;
mod bit_identity;
mod chat;
mod checkpoints;
mod constraints;
mod devices;
mod drafts;
mod engine;
mod explain;
mod filters;
mod generate;
mod hub;
mod integer_weights;
mod kernels;
mod library;
mod llama;
mod reference;
mod score;
mod settings;
mod shortcut;
mod stopping;
mod templates;
