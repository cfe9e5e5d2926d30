//! Rules: files become a [`RuleSet`], and a [`Call`]'s attributes become the [`Charge`]s that it must pass.

mod call;
pub mod explain;
mod file;
mod matching;
pub mod overrides;
pub mod reference;
mod rule;
mod select;

pub use call::{Call, Intent, MAX_ATTRIBUTES, MAX_PARTS, PERMIT, Part, PartSet};
pub use file::{ForwardAuth, RulesError, Source, json_schema, read_files, read_sources};
pub use matching::permit_digest;
pub use rule::{Accuracy, DEFAULT_DOMAIN, Domain, FailurePolicy, HeaderStyle, Rule, RuleSet};
pub use select::{Charge, MAX_MATCHES, Selection, TooManyMatches};
