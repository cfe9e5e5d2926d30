//! Rules files: read, parsed, checked for sense, and compiled.

mod compile;
mod document;
mod error;
mod quota;
mod source;
mod units;
mod yaml;

pub use document::json_schema;
pub use error::RulesError;
pub use source::{Source, read_sources};
