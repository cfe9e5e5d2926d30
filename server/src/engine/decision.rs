//! The answer to a call, free of any wire format.

use std::cmp::Reverse;

use crate::{
    limit::{Algorithm, Key, Micros, Rate, Verdict, Wait},
    rules::{
        Charge, PartSet, Rule,
        overrides::{Block, Id},
    },
};

/// Names a counter, and so a caller under a rule, in logs and to operators.
pub fn fingerprint(key: Key) -> String {
    format!("{:012x}", key.0 >> 80)
}

/// What one counter said.
pub struct Ruling<'a> {
    pub rule: &'a Rule,
    pub algorithm: Algorithm,
    pub rate: Rate,
    pub capacity: u64,
    pub key: Key,
    pub parts: PartSet,
    pub verdict: Verdict,
}

impl Ruling<'_> {
    /// Sorts first the ruling that denies longest, or else has least left.
    pub fn looseness(&self) -> impl Ord + use<> {
        let Verdict { fits, retry_after, remaining, reset_after, .. } = self.verdict;
        (fits, Reverse((!fits).then_some(retry_after)), remaining, Reverse(reset_after), self.rule.id)
    }

    /// When more is to be had: the retry time of a denial, or else the time until the whole allowance is back.
    pub fn relief_after(&self) -> Micros {
        match self.verdict {
            Verdict { fits: false, retry_after: Wait::For(wait), .. } => wait,
            Verdict { reset_after, .. } => reset_after,
        }
    }
}

#[derive(Default)]
pub struct Decision<'a> {
    pub rulings: Vec<Ruling<'a>>,
    /// `None` if the call is allowed. It covers every rule, including those that the denied call has just filled.
    pub retry_after: Option<Wait>,
    /// The store did not answer, so the rules' failure policies did.
    pub degraded: bool,
    /// The name of the permits that the call takes, if the caller gave none.
    pub new_permit: Option<String>,
    /// The override that denies the call, whatever its counters hold.
    pub block: Option<Id>,
}

impl<'a> Decision<'a> {
    pub(super) fn add_verdicts<'b>(&mut self, verdicts: impl Iterator<Item = (&'b Charge<'a>, Verdict)>)
    where
        'a: 'b,
    {
        self.rulings.reserve_exact(verdicts.size_hint().0);
        for (Charge { rule, quota, key, parts, .. }, mut verdict) in verdicts {
            if let (false, Wait::For(wait)) = (verdict.fits, &mut verdict.retry_after) {
                *wait += fastrand::u64(0..=rule.jitter.of(*wait));
            }
            let (algorithm, rate, capacity) = (quota.algorithm, quota.rate, quota.capacity);
            self.rulings.push(Ruling { rule, algorithm, rate, capacity, key: *key, parts: *parts, verdict });
        }
        if self.enforced().any(|ruling| !ruling.verdict.fits) {
            self.retry_after = self.enforced().map(|ruling| ruling.verdict.retry_after).max();
        }
    }

    pub fn add_block(&mut self, &Block { id, ref charge, wait }: &Block<'a>) {
        let (retry_after, reset_after) = (Wait::For(wait), wait);
        let verdict =
            Verdict { fits: false, charged: 0, used: 0, remaining: 0, retry_after, reset_after, delay: 0, held: false };
        self.add_verdicts([(charge, verdict)].into_iter());
        self.block = Some(id);
    }

    pub fn allowed(&self) -> bool {
        self.retry_after.is_none()
    }

    /// The rulings that callers get to see: all but those of shadow rules.
    pub fn enforced(&self) -> impl Iterator<Item = &Ruling<'a>> {
        self.rulings.iter().filter(|ruling| !ruling.rule.shadow)
    }

    pub fn tightest(&self) -> Option<&Ruling<'a>> {
        self.enforced().min_by_key(|ruling| ruling.looseness())
    }

    /// How long an allowed call waits for its turn.
    pub fn delay(&self) -> Micros {
        self.enforced().map(|ruling| ruling.verdict.delay).max().filter(|_| self.allowed()).unwrap_or(0)
    }

    pub fn took_permit(&self) -> bool {
        self.rulings.iter().any(|ruling| ruling.algorithm == Algorithm::Concurrency && ruling.verdict.charged > 0)
    }

    /// Whether a release found the permit under any rule.
    pub fn released(&self) -> bool {
        self.rulings.iter().any(|ruling| ruling.verdict.held)
    }

    /// Whether a renewal found the permit under every rule that is enforced.
    pub fn renewed(&self) -> bool {
        self.released() && self.enforced().all(|ruling| ruling.verdict.held)
    }
}
