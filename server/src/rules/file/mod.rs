//! Rules files: read, parsed, checked for sense, and compiled.

mod compile;
mod document;
mod error;
mod forward_auth;
mod quota;
mod source;
pub(super) mod units;
mod yaml;

pub use document::json_schema;
pub use error::RulesError;
pub use forward_auth::ForwardAuth;
pub use source::{Source, read_sources};
