use super::RATE_ALGORITHMS;
use crate::support::{
    requests::{descriptor, hits, is_ok, remaining, secs},
    world::{Store, World, per_key},
};

on_both_stores!(
    a_look_answers_as_cost_one_and_writes_nothing,
    a_report_after_the_work_leaves_debt,
    a_refund_never_overfills_or_creates_state,
    a_bucket_caps_its_debt,
    a_window_forgets_its_debt,
    a_refund_takes_back_the_newest_charge,
);

fn for_each_algorithm(store: Store, limit: &str, test: impl Fn(&World)) {
    for algorithm in RATE_ALGORITHMS {
        println!("{algorithm}");
        test(&World::new(store, &per_key(&format!("limit: {limit}, algorithm: {algorithm}"))));
    }
}

fn a_look_answers_as_cost_one_and_writes_nothing(store: Store) {
    for_each_algorithm(store, "2/hour", |world| {
        let look = world.envoy([hits("key=a", 0)]);
        assert_eq!((is_ok(&look), remaining(&look), world.counters()), (true, vec![2], 0));
        assert_eq!(remaining(&world.envoy([descriptor("key=a")])), [1], "a request's hits_addend of 0 spends 1");
        assert_eq!(world.ask("key=a").remaining, 0);
        assert!(!is_ok(&world.envoy([hits("key=a", 0)])));
        assert_eq!(world.look("key=a"), world.ask("key=a"));
    });
}

fn a_report_after_the_work_leaves_debt(store: Store) {
    for_each_algorithm(store, "1000/hour", |world| {
        assert!(is_ok(&world.envoy([hits("key=a", 0)])));
        assert!(is_ok(&world.envoy([hits("key=a op=adjust", 1500)])));
        assert!(!is_ok(&world.envoy([hits("key=a", 0)])));
        assert_eq!(world.adjust("key=a", -500).remaining, 0);
        assert_eq!(world.adjust("key=a", -1).remaining, 1, "all 1,500 were recorded");
        assert!(!world.spend("key=b op=adjust", 1500).allowed, "on the native API, `op` is only an attribute");
    });
}

fn a_refund_never_overfills_or_creates_state(store: Store) {
    for_each_algorithm(store, "3/hour", |world| {
        assert!(world.spend("key=a", 3).allowed);
        assert!(is_ok(&world.envoy([hits("key=a", -1)])));
        assert_eq!(world.passes("key=a", 2), 1);
        assert_eq!(world.adjust("key=a", -50).remaining, 3);
        assert_eq!(world.adjust("key=unseen", i64::MIN).remaining, 3);
        assert_eq!(world.counters(), 0);
        assert_eq!(world.passes("key=a", 5), 3);
    });
}

fn a_bucket_caps_its_debt(store: Store) {
    let world = World::new(store, &per_key("limit: 10/10s, burst: 4"));
    world.adjust("key=a", 6);
    assert_eq!(world.retry_after("key=a"), secs(3));
    world.adjust("key=a", i64::MAX);
    assert_eq!(world.retry_after("key=a"), secs(11));
}

fn a_window_forgets_its_debt(store: Store) {
    for (algorithm, wait) in [("fixed_window", 60), ("sliding_window", 66), ("sliding_log", 60)] {
        let world = World::new(store, &per_key(&format!("limit: 10/min, algorithm: {algorithm}")));
        for _ in 0..3 {
            world.adjust("key=a", i64::MAX);
        }
        assert_eq!(world.retry_after("key=a"), secs(wait), "{algorithm}");
        world.at(secs(wait));
        assert!(world.ask("key=a").allowed, "{algorithm}");
    }
}

fn a_refund_takes_back_the_newest_charge(store: Store) {
    let world = World::new(store, &per_key("limit: 10/min, algorithm: sliding_log"));
    world.spend("key=a", 4);
    world.at(secs(30));
    world.spend("key=a", 6);
    assert_eq!(world.adjust("key=a", -7).remaining, 7);
    world.at(secs(60));
    assert_eq!(world.look("key=a").remaining, 10);
}
