//! The rules of envoyproxy/ratelimit, "the reference": a tree that a descriptor walks down, entry by entry.
//!
//! A file or an xDS resource becomes a [`Config`], and the configs of one domain become a [`Matcher`].

mod compile;
mod config;
mod explain;
mod matcher;
mod select;
mod settings;
pub mod stats;
mod tree;
mod yaml;

pub(super) use compile::Compiler;
pub use config::{Config, Descriptor, RateLimit, UNITS};
pub use matcher::{Hit, Limit, Matcher};
pub use settings::Settings;
pub(super) use yaml::read_if_marked;
