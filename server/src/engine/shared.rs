//! What all of a process's workers share.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use arc_swap::ArcSwap;

use super::{
    Policy,
    shortcuts::Refunds,
    telemetry::Telemetry,
    top::{Report, Top},
};
use crate::{
    rules::{
        Call, Domain, RuleSet, Selection,
        overrides::{Block, Index, Override},
    },
    store::{Clock, MemoryStore},
};

pub struct Shared {
    policy: ArcSwap<Policy>,
    pub(super) overrides: ArcSwap<Index>,
    /// Spares a decision the loading of an empty index.
    has_overrides: AtomicBool,
    /// The store, or with Redis the one that stands in while Redis fails.
    pub memory: MemoryStore,
    pub(super) refunds: Refunds,
    pub(super) clock: Clock,
    pub(super) telemetry: Telemetry,
    pub(super) top: Top,
}

impl Shared {
    pub fn new(rules: RuleSet, max_keys: usize, clock: Clock) -> Arc<Self> {
        Arc::new(Self {
            policy: ArcSwap::from_pointee(Policy::new(rules, None)),
            overrides: ArcSwap::default(),
            has_overrides: AtomicBool::new(false),
            refunds: Refunds::default(),
            memory: MemoryStore::new(max_keys, clock.clone()),
            top: Top::new(clock.now()),
            clock,
            telemetry: Telemetry::new(),
        })
    }

    pub fn set_rules(&self, rules: RuleSet) {
        self.policy.store(Arc::new(Policy::new(rules, Some(&self.policy()))));
    }

    /// The rules in force. A decision borrows from them, so a reload never changes them under it.
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.load_full()
    }

    pub(super) fn set_overrides(&self, index: Index) {
        let has_overrides = !index.is_empty();
        self.overrides.store(Arc::new(index));
        self.has_overrides.store(has_overrides, Ordering::Release);
    }

    #[inline]
    pub(super) fn apply_overrides<'a>(
        &self,
        domain: &'a Domain,
        call: &Call,
        selection: &mut Selection<'a>,
    ) -> Option<Box<Block<'a>>> {
        if !self.has_overrides.load(Ordering::Acquire) {
            return None;
        }
        self.overrides.load().matching(domain, call, || self.clock.now())?.apply(domain, selection)
    }

    /// The overrides in force that match a call.
    pub fn overrides_of(&self, domain: &Domain, call: &Call) -> Vec<Override> {
        let index = self.overrides.load();
        index.matching(domain, call, || self.clock.now()).iter().flat_map(|laid| laid.overrides()).cloned().collect()
    }

    /// To be called every second.
    pub fn tick_top(&self) {
        self.top.tick(self.clock.now());
    }

    pub fn top(&self) -> Report {
        self.top.report(self.clock.now())
    }
}
