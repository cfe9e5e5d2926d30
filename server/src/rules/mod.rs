//! Rules: files become a [`RuleSet`], and a [`Call`]'s attributes become the [`Charge`]s that it must pass.

mod call;
mod file;
mod matching;
mod rule;
mod select;

pub use call::{Call, Intent, MAX_ATTRIBUTES, MAX_PARTS, PERMIT, Part, PartSet};
pub use file::{RulesError, Source, json_schema, read_sources};
pub use matching::permit_digest;
pub use rule::{DEFAULT_DOMAIN, Domain, FailurePolicy, HeaderStyle, Rule, RuleSet};
pub use select::{Charge, MAX_MATCHES, Selection, TooManyMatches};
