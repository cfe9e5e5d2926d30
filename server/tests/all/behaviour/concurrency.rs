use crate::support::{
    requests::{descriptor, hits, is_ok, ms, secs},
    world::{Store, World, per_key, rules},
};

on_both_stores!(
    a_permit_is_held_until_released,
    a_permit_expires_unless_renewed,
    a_repeated_name_takes_another_permit,
    a_denied_call_takes_no_permit,
    a_lowered_limit_waits_for_enough_permits,
    a_release_through_envoy_refunds_nothing,
);

const TWO_AT_ONCE: &str = "algorithm: concurrency, limit: 2, ttl: 30s";

fn a_permit_is_held_until_released(store: Store) {
    let world = World::new(store, &per_key(TWO_AT_ONCE));
    assert_eq!(world.look("key=a").permit, "");
    let (first, second) = (world.ask("key=a"), world.spend("key=a", 500));
    assert_eq!((first.remaining, second.remaining), (1, 0));
    assert_ne!(first.permit, second.permit);
    let denied = world.ask("key=a");
    assert_eq!((denied.allowed, &*denied.permit), (false, ""));

    world.adjust("key=a", -1);
    assert!(!world.release("key=a", "unknown") && !world.release("key=b", &first.permit));
    assert!(!world.ask("key=a").allowed);
    assert!(world.release("key=a", &first.permit));
    assert!(!world.release("key=a", &first.permit));
    assert_eq!(world.look("key=a").remaining, 1);
    assert!(world.release("key=a", &second.permit));
    assert_eq!(world.counters(), 0);
}

fn a_permit_expires_unless_renewed(store: Store) {
    let world = World::new(store, &per_key(TWO_AT_ONCE));
    let (kept, lost) = (world.ask("key=a").permit, world.ask("key=a").permit);
    world.at(secs(20));
    assert!(world.renew("key=a", &kept));
    assert_eq!(world.retry_after("key=a"), secs(10));
    world.at(secs(30));
    assert!(!world.renew("key=a", &lost) && !world.release("key=a", &lost));
    assert_eq!(world.passes("key=a", 2), 1);
    assert_eq!(world.retry_after("key=a"), secs(20));
}

fn a_repeated_name_takes_another_permit(store: Store) {
    let world = World::new(store, &per_key(TWO_AT_ONCE));
    assert_eq!(world.ask("key=a permit=job").permit, "job");
    assert_eq!(world.passes("key=a permit=job", 3), 1);
    assert_eq!([(); 3].map(|()| world.release("key=a", "job")), [true, true, false]);
}

fn a_denied_call_takes_no_permit(store: Store) {
    let yaml = rules(&[
        "name: mine, per: key, algorithm: concurrency, limit: 5",
        "name: all, algorithm: concurrency, limit: 9",
        "name: rate, per: key, limit: 1/min",
    ]);
    let world = World::new(store, &yaml);
    let permit = world.ask("key=a").permit;
    assert_eq!(world.passes("key=a", 20), 0);
    assert_eq!(world.passes("other=b", 20), 8);
    assert!(world.release("key=a", &permit), "one name covers every rule");
    assert_eq!(world.passes("other=b", 20), 1);
    assert_eq!(world.retry_after("key=a"), secs(60), "the release refunded nothing");
}

fn a_lowered_limit_waits_for_enough_permits(store: Store) {
    let world = World::new(store, &per_key("algorithm: concurrency, limit: 300, ttl: 1s"));
    for call in 0..300 {
        world.at(ms(call));
        assert!(world.ask("key=a").allowed);
    }
    world.reload(&per_key("algorithm: concurrency, limit: 100, ttl: 1h"));
    assert_eq!(world.retry_after("key=a"), ms(901));
    world.at(ms(1250));
    assert_eq!(world.passes("key=a", 100), 51);
}

fn a_release_through_envoy_refunds_nothing(store: Store) {
    let yaml =
        rules(&["name: busy, per: key, algorithm: concurrency, limit: 1", "name: rate, per: key, limit: 2/hour"]);
    let world = World::new(store, &yaml);
    let start = |permit: &str| is_ok(&world.envoy([descriptor(&format!("key=a permit={permit}"))]));
    let finish = |permit: &str| assert!(is_ok(&world.envoy([hits(&format!("key=a permit={permit}"), -1)])));
    assert!(start("1") && !start("2"));
    finish("2");
    assert!(!start("3"), "a denied request's release frees nobody else's permit");
    finish("1");
    assert!(start("4"));
    finish("4");
    assert!(!start("5"), "the rate is used up");
}
