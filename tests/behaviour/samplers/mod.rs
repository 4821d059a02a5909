//! The later samplers, each against a naive version of its definition, and through every front end.

mod ban;
mod cuts;
mod dry;
mod front_ends;
mod grammar;
