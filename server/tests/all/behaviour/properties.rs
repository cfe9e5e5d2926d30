//! What holds for every algorithm under any traffic.

use std::{cell::Cell, time::Duration};

use proptest::{collection::vec, prelude::*, sample::select};
use weirgate_proto::v1::{Decision, ShouldRateLimitRequest};

use crate::support::{
    for_all,
    requests::{call, ms, time},
    world::{START, Store, World, per_key},
};

on_both_stores!(no_interval_exceeds_the_bound, the_retry_time_is_exact, a_denial_changes_nothing);

#[derive(Clone, Debug)]
struct Traffic {
    algorithm: &'static str,
    limit: u64,
    period_ms: u64,
    burst: u64,
    max_delay_ms: u64,
    /// The pause before each call in microseconds, and its cost.
    calls: Vec<(u64, u64)>,
}

fn traffic() -> impl Strategy<Value = Traffic> {
    let algorithm =
        select(&["token_bucket", "leaky_bucket", "fixed_window", "sliding_window", "sliding_log", "concurrency"]);
    let pause = prop_oneof![3 => Just(0), 3 => 0..50_000u64, 1 => 0..1_500_000u64];
    (algorithm, 3..20u64, 50..2000u64, 3..20u64, 0..2000u64, vec((pause, 1..=3u64), 60)).prop_map(
        |(algorithm, limit, period_ms, burst, max_delay_ms, calls)| Traffic {
            algorithm,
            limit,
            period_ms,
            burst,
            max_delay_ms,
            calls,
        },
    )
}

impl Traffic {
    fn rules(&self) -> String {
        let Self { algorithm, limit, period_ms, burst, .. } = self;
        per_key(&match *algorithm {
            "concurrency" => format!("algorithm: {algorithm}, limit: {limit}, ttl: {period_ms}ms"),
            "token_bucket" | "leaky_bucket" => {
                format!("algorithm: {algorithm}, limit: {limit}/{period_ms}ms, burst: {burst}")
            }
            _ => format!("algorithm: {algorithm}, limit: {limit}/{period_ms}ms"),
        })
    }
}

/// Runs `property` with a function that spends on one of two fresh keys.
fn for_all_traffic(
    store: Store,
    property: impl Fn(&World, &Traffic, &dyn Fn(u8, u64) -> Decision) -> Result<(), TestCaseError>,
) {
    let (world, round) = (World::new(store, "rules: []"), Cell::new(0));
    for_all(90, traffic(), |traffic| {
        round.set(round.get() + 1);
        world.reload(&traffic.rules());
        world.set(START);
        let max_delay = ms(traffic.max_delay_ms).try_into().ok();
        let spend = |key, cost| {
            world.decide(&ShouldRateLimitRequest {
                max_delay,
                ..call(&format!("key={}-{key} permit=p", round.get()), cost)
            })
        };
        property(&world, &traffic, &spend)
    });
}

fn no_interval_exceeds_the_bound(store: Store) {
    for_all_traffic(store, |world, traffic, spend| {
        let Traffic { algorithm, limit, burst, .. } = *traffic;
        let period = traffic.period_ms * 1000;
        // When each admitted call may start its work, and its cost.
        let mut admitted = Vec::new();
        for &(pause, cost) in &traffic.calls {
            world.advance(Duration::from_micros(pause));
            let answer = spend(0, cost);
            if answer.allowed {
                let delay = answer.delay.map_or(0, |delay| time(Some(delay)).as_micros() as u64);
                prop_assert!(delay <= traffic.max_delay_ms * 1000);
                admitted.push((world.now() + delay, if algorithm == "concurrency" { 1 } else { cost }));
            }
        }
        prop_assert!(!admitted.is_empty());
        for (first, &(from, _)) in admitted.iter().enumerate() {
            let mut total = 0;
            for &(to, cost) in &admitted[first..] {
                total += cost;
                let bound = match algorithm {
                    "token_bucket" => burst + (to - from) * limit / period,
                    // Delays are rounded up to a microsecond.
                    "leaky_bucket" => cost + (to - from + 1) * limit / period,
                    "fixed_window" | "sliding_window" => (to / period - from / period + 1) * limit,
                    _ => ((to - from) / period + 1) * limit,
                };
                prop_assert!(total <= bound, "{total} passed from {from} to {to}, but the bound is {bound}");
            }
        }
        Ok(())
    });
}

fn the_retry_time_is_exact(store: Store) {
    for_all_traffic(store, |world, traffic, spend| {
        for &(pause, cost) in &traffic.calls {
            world.advance(Duration::from_micros(pause));
            let answer = spend(0, cost);
            if !answer.allowed {
                let (now, wait) = (world.now(), time(answer.retry_after).as_micros() as u64);
                for early in [1000, 1].into_iter().filter(|&early| early <= wait) {
                    world.set(now + wait - early);
                    prop_assert!(!spend(0, cost).allowed, "it passed {early} µs early");
                }
                world.set(now + wait);
                prop_assert!(spend(0, cost).allowed, "it was denied after waiting {wait} µs");
            }
        }
        Ok(())
    });
}

/// A twin key that gets only the allowed calls must give the same answers.
fn a_denial_changes_nothing(store: Store) {
    for_all_traffic(store, |world, traffic, spend| {
        for &(pause, cost) in &traffic.calls {
            world.advance(Duration::from_micros(pause));
            let answer = spend(0, cost);
            if answer.allowed {
                prop_assert_eq!(answer, spend(1, cost));
            }
            prop_assert_eq!(spend(0, 0), spend(1, 0));
        }
        Ok(())
    });
}
