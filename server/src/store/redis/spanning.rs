//! A call whose keys cannot share a script. Its parts are charged in parallel, and rolled back if any of them denies.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};

use super::{StoreError, node::Mode, router::Router, script::Undo};
use crate::{
    limit::{self, Gate, Micros, Reading, Step, Usage},
    store::{Check, Outcome},
};

/// What became of one check.
#[derive(Clone, Copy)]
struct Done {
    reading: Reading,
    /// By its own shard's clock.
    now: Micros,
    /// It fitted and its part passed, so it had the effect of a call that passes.
    passed: bool,
}

pub async fn run(router: &Arc<Router>, checks: &[Check], deadline: Instant) -> Result<Outcome, StoreError> {
    if router.is_down_for(checks) {
        return Err(StoreError::Unavailable);
    }
    // A banned caller's flood must not take up room in other counters, even for a moment.
    let is_doomed = checks.iter().any(|Check { step, .. }| step.gate == Gate::Closed && !step.shadow);
    let checks: Vec<_> = checks.iter().map(|&check| if is_doomed { as_denied(check) } else { check }).collect();
    let results = timeout_at(deadline, scatter(router, &checks, &[])).await.map_err(|_| StoreError::Timeout)?;
    let mut done = results.into_iter().collect::<Result<Vec<_>, _>>()?;
    if checks.iter().zip(&done).any(|(check, done)| !done.reading.fits && !check.step.shadow) {
        roll_back(router, &checks, &mut done, deadline).await;
    }
    let now = done.iter().map(|done| done.now).max().unwrap_or_default();
    Ok(Outcome { now, readings: done.iter().map(|done| postponed(done.reading, now - done.now)).collect() })
}

/// Leaves each counter as the denial would have, and reads it again. A rollback that is lost or late leaves the first
/// reading, whose retry time is then longer than need be.
async fn roll_back(router: &Arc<Router>, checks: &[Check], done: &mut [Done], deadline: Instant) {
    let (mut indexes, mut redone, mut undos) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (&check, done)) in checks.iter().zip(&*done).enumerate() {
        let is_overcharged = done.passed && check.step.on_pass != check.step.on_deny;
        if let Some(undo) = Undo::of(&check.step, done.reading.usage, done.now).filter(|_| is_overcharged) {
            indexes.push(index);
            redone.push(as_denied(check));
            undos.push(undo);
        }
    }
    if undos.is_empty() {
        return;
    }
    // It outlives a caller that gives up.
    let router = router.clone();
    let rollback = tokio::spawn(async move {
        let link = &router.link;
        let results = timeout(link.timeout, scatter(&router, &redone, &undos)).await.unwrap_or_default();
        let is_whole = results.iter().flatten().count() == undos.len();
        if is_whole { &link.meters.rollbacks } else { &link.meters.lost_rollbacks }.increment(1);
        results
    });
    let Ok(Ok(results)) = timeout_at(deadline, rollback).await else { return };
    for (index, result) in indexes.into_iter().zip(results) {
        if let Ok(after) = result {
            done[index] = Done { reading: Reading { fits: true, ..after.reading }, ..after };
        }
    }
}

fn as_denied(check: Check) -> Check {
    Check { step: Step { on_pass: check.step.on_deny, ..check.step }, ..check }
}

/// Runs each tag's checks as a job. While a tag moves to another shard, it may take a job for each key.
async fn scatter(router: &Router, checks: &[Check], undos: &[Undo]) -> Vec<Result<Done, StoreError>> {
    let mut results = vec![Err(StoreError::Unavailable); checks.len()];
    let mut waiting: Vec<_> = (0..checks.len()).collect();
    waiting.sort_by_key(|&index| checks[index].key.tag());
    for mode in [Mode::Shared, Mode::Alone] {
        let indexes = std::mem::take(&mut waiting);
        let parts = indexes.chunk_by(|&a, &b| mode == Mode::Shared && checks[a].key.tag() == checks[b].key.tag());
        let jobs = parts.clone().map(|part| async move {
            let checks: Vec<_> = part.iter().map(|&index| checks[index]).collect();
            let undos: Vec<_> = part.iter().filter_map(|&index| undos.get(index).copied()).collect();
            router.deliver(&checks, &undos, mode).await
        });
        for (delivered, part) in join_all(jobs).await.into_iter().zip(parts) {
            match delivered {
                Ok(Some(Outcome { now, readings })) => {
                    let passed = limit::passes(part.iter().map(|&index| &checks[index].step), &readings);
                    for (&index, reading) in part.iter().zip(readings) {
                        results[index] = Ok(Done { reading, now, passed: passed && reading.fits });
                    }
                }
                Ok(None) => waiting.extend(part),
                Err(error) => part.iter().for_each(|&index| results[index] = Err(error)),
            }
        }
    }
    results
}

/// The same reading by a clock that is `ahead`. An outcome has one time, but each shard has its own clock.
fn postponed(mut reading: Reading, ahead: Micros) -> Reading {
    let times = match &mut reading.usage {
        Usage::Bucket(bucket) => [&mut bucket.expires, &mut bucket.at],
        Usage::Window(window) => [&mut window.expires, &mut window.ends],
        Usage::Log(log) => [&mut log.expires, &mut log.admits_at],
    };
    times.into_iter().filter(|time| **time > 0).for_each(|time| *time += ahead);
    reading
}
