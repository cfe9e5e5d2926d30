//! `on_store_failure`: the answer while the store gives none.

use super::{Decision, verdicts};
use crate::{
    limit::{Effect, Gate, Micros, SECOND, Verdict, Wait},
    rules::{Charge, FailurePolicy},
    store::{Check, MemoryStore, StoreError},
};

/// Nobody knows when the store will be back, so a `deny` rule names a short wait.
const RETRY_AFTER: Micros = SECOND;

/// Every check runs on the memory store, with the gates of rules that are not `local` held open or shut. The call
/// thus stays all or nothing, and a ban still bans.
pub fn decide<'a>(
    decision: &mut Decision<'a>,
    charges: &[Charge<'a>],
    checks: &mut [Check],
    memory: &MemoryStore,
    error: StoreError,
    _instances: u64,
) -> Result<(), StoreError> {
    let policy = |charge: &Charge| charge.rule.on_store_failure;
    if charges.iter().any(|charge| policy(charge) == FailurePolicy::Error && !charge.rule.shadow) {
        return Err(error);
    }
    let never_fits: Vec<_> = checks.iter().map(|check| check.step.gate == Gate::Closed).collect();
    for (charge, Check { step, .. }) in charges.iter().zip(&mut *checks) {
        if policy(charge) != FailurePolicy::Local {
            (step.on_pass, step.on_deny) = (Effect::None, Effect::None);
            if let Gate::UpTo(_) = step.gate {
                step.gate = if policy(charge) == FailurePolicy::Deny { Gate::Closed } else { Gate::Open };
            }
        }
    }
    let outcome = memory.run(checks);
    let stand_in = |((charge, verdict), never_fits): ((_, Verdict), bool)| match policy(charge) {
        FailurePolicy::Local => Some((charge, verdict)),
        _ if verdict.fits => None,
        _ => {
            let retry_after = if never_fits { Wait::Forever } else { Wait::For(RETRY_AFTER) };
            Some((charge, Verdict { remaining: 0, retry_after, reset_after: RETRY_AFTER, ..verdict }))
        }
    };
    decision.degraded = true;
    decision.add_verdicts(verdicts(charges, checks, &outcome).zip(never_fits).filter_map(stand_in));
    Ok(())
}
