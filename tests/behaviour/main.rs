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
mod guard_pages;
mod hub;
mod integer_weights;
mod kernels;
mod layers;
mod library;
mod limits;
mod llama;
mod long_texts;
mod reference;
mod released;
mod score;
mod server;
mod settings;
mod shortcut;
mod stopping;
mod templates;
