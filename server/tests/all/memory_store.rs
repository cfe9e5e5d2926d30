//! The memory store's bounds.

use std::thread;

use weirgate::api::native;

use crate::support::{
    requests::{call, secs},
    world::{Store, World, per_key, rules, runtime},
};

const EVICTIONS: &str = "weirgate_memory_evictions_total";

#[test]
fn counters_are_dropped_once_they_expire() {
    let world = World::new(Store::Memory, &per_key("limit: 1/second"));
    assert!((0..100_000).all(|user| world.ask(&format!("key={user}")).allowed));
    assert_eq!(world.counters(), 100_000);
    world.at(secs(1));
    assert_eq!((0..16).map(|_| world.counters()).last(), Some(0));
}

#[test]
fn a_spray_of_new_keys_does_not_free_a_denied_caller() {
    let world = World::with_max_keys(Store::Memory, &per_key("limit: 1/hour"), 100);
    assert_eq!(world.passes("key=abuser", 2), 1);
    for key in 0..5000 {
        assert!(world.ask(&format!("key={key}")).allowed);
    }
    assert_eq!((world.counters(), world.metric(EVICTIONS)), (100, 4901));
    assert!(!world.ask("key=abuser").allowed);
    assert_eq!(world.passes("key=newcomer", 2), 1, "a full store still counts new callers");
}

#[test]
fn a_full_store_drops_the_expired_and_then_the_least_used() {
    let world = World::with_max_keys(Store::Memory, &per_key("limit: 100/100s"), 3);
    for (key, cost) in [("key=heavy", 90), ("key=expired", 1), ("key=light", 20)] {
        world.spend(key, cost);
    }
    world.at(secs(1));
    world.spend("key=fourth", 50);
    assert_eq!(world.metric(EVICTIONS), 0);
    world.ask("key=fifth");
    assert_eq!(["key=heavy", "key=light", "key=fourth"].map(|key| world.look(key).remaining), [11, 100, 50]);
}

#[test]
fn workers_share_one_exact_count() {
    let world =
        World::new(Store::Memory, &rules(&["name: a, per: key, limit: 5000/hour", "name: all, limit: 1000/hour"]));
    let engine = &world.engine;
    let work = |key: usize| {
        let (runtime, request) = (runtime(), call(&format!("key={}", key % 2), 1));
        (0..1000)
            .filter(|_| runtime.block_on(native::should_rate_limit(engine, &request, None)).unwrap().allowed)
            .count()
    };
    let passed: usize = thread::scope(|scope| {
        [0, 1, 2, 3].map(|key| scope.spawn(move || work(key))).map(|worker| worker.join().unwrap()).iter().sum()
    });
    assert_eq!(passed, 1000);
}
