//! Compiled rules.

use std::sync::Arc;

use foldhash::HashMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Call, ForwardAuth, RulesError, Selection, TooManyMatches,
    matching::{AttributeId, RuleSeed, Tree, Vocabulary},
    reference,
};
use crate::limit::{Algorithm, Quota, Share};

pub const DEFAULT_DOMAIN: &str = "default";

#[derive(Default)]
pub struct RuleSet {
    pub(super) domains: HashMap<Arc<str>, Domain>,
    /// Set if the whole server stands in for the reference, even towards domains that it does not know.
    pub(super) reference: Option<Arc<reference::Settings>>,
    pub(super) is_pending: bool,
    pub(super) warnings: Vec<RulesError>,
}

impl RuleSet {
    /// An empty name is the default domain's.
    pub fn domain(&self, name: &str) -> Option<&Domain> {
        self.domains.get(if name.is_empty() { DEFAULT_DOMAIN } else { name })
    }

    /// In the order of their ids.
    pub fn domains(&self) -> Vec<&Domain> {
        let mut domains: Vec<_> = self.domains.values().collect();
        domains.sort_by_key(|domain| domain.id);
        domains
    }

    pub fn rule_count(&self) -> usize {
        self.domains.values().map(Domain::rule_count).sum()
    }

    /// `None` unless Envoy's calls to this domain get the reference's answers.
    pub fn reference_settings(&self, domain: &str) -> Option<&reference::Settings> {
        self.reference.as_deref().or_else(|| Some(&self.domain(domain)?.reference.as_ref()?.settings))
    }

    /// The first rules have yet to arrive.
    pub fn is_pending(&self) -> bool {
        self.is_pending
    }

    /// What loaded, but is unlikely to do what its author meant.
    pub fn warnings(&self) -> &[RulesError] {
        &self.warnings
    }
}

pub struct Domain {
    /// Counts from 0 within the rule set.
    pub id: usize,
    pub name: Arc<str>,
    pub rules: Vec<Rule>,
    pub forward_auth: ForwardAuth,
    /// The attribute whose value picks the cluster hash tag of the counters that it is part of.
    pub(super) shard_by: Option<AttributeId>,
    pub(super) vocabulary: Vocabulary,
    pub(super) applicable: Tree,
    pub(super) exempt: Tree,
    /// Set if the domain is in the reference's format. It then does all the matching.
    pub reference: Option<reference::Matcher>,
}

impl Domain {
    pub fn select(&self, call: &Call) -> Result<Selection<'_>, TooManyMatches> {
        match &self.reference {
            Some(matcher) => matcher.select(&self.rules, call),
            None => self.select_native(call),
        }
    }

    /// The rules that the files declare, without the one that stands for descriptors' own limits.
    pub fn rule_count(&self) -> usize {
        self.rules.len() - usize::from(self.reference.is_some())
    }
}

pub struct Rule {
    /// Its place in its domain.
    pub id: usize,
    pub name: Arc<str>,
    pub headers: HeaderStyle,
    pub on_store_failure: FailurePolicy,
    pub shadow: bool,
    pub jitter: Share,
    pub accuracy: Accuracy,
    pub(super) algorithm: Algorithm,
    pub(super) seed: RuleSeed,
    /// In the order of their names, so that reordering them in the file keeps the counters.
    pub(super) per: Vec<AttributeId>,
    pub(super) allowance: Allowance,
    pub(super) overrides: Vec<Allowance>,
    pub(super) overridden: Tree,
    pub(super) cost: Option<u64>,
    pub(super) charge: ChargeMode,
}

pub(super) struct Allowance {
    pub quota: Quota,
    /// The quota then only lends its kind to an Envoy descriptor's `limit`.
    pub unlimited: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HeaderStyle {
    /// RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset.
    #[default]
    Classic,
    /// RateLimit and RateLimit-Policy.
    Ietf,
    /// All five.
    Both,
    /// Only Retry-After, on a denial.
    None,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FailurePolicy {
    /// Each instance enforces the limit from its own memory.
    #[default]
    Local,
    /// The rule lets every call pass.
    Allow,
    /// The rule denies every call.
    Deny,
    /// The call fails with UNAVAILABLE.
    Error,
}

impl FailurePolicy {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Error => "error",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum ChargeMode {
    /// A denial is free.
    #[default]
    Allowed,
    /// The cost is recorded even when the call is denied.
    Always,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Accuracy {
    /// Every call is decided by the store.
    #[default]
    Exact,
    /// A hot key is served from tokens that the instance has taken ahead.
    Leased,
}
