use std::time::Duration;

use crate::support::{
    requests::{ms, secs, time},
    world::{Store, World, per_key},
};

on_both_stores!(
    a_burst_on_each_side_of_a_boundary,
    a_fixed_window_is_aligned_to_the_epoch,
    calendar_days_follow_daylight_saving,
    calendar_periods_follow_the_calendar,
    a_sliding_window_blends_in_the_last_one,
    a_sliding_log_frees_each_charge_a_period_later,
    a_long_log_is_exact,
    each_period_has_its_own_counter,
);

const HOUR: Duration = secs(3600);

fn a_burst_on_each_side_of_a_boundary(store: Store) {
    for (algorithm, expected) in
        [("fixed_window", 200), ("sliding_log", 100), ("sliding_window", 100), ("token_bucket", 101)]
    {
        let world = World::new(store, &per_key(&format!("limit: 100/min, algorithm: {algorithm}")));
        world.at(ms(59_500));
        let before = world.passes("key=a", 100);
        world.at(ms(60_500));
        assert_eq!(before + world.passes("key=a", 100), expected, "{algorithm}");
    }
}

fn a_fixed_window_is_aligned_to_the_epoch(store: Store) {
    let world = World::new(store, &per_key("limit: 2/15min, algorithm: fixed_window"));
    world.on("2100-01-01T10:07:00Z");
    assert_eq!(time(world.look("key=a").reset_after), secs(8 * 60));
    assert_eq!(world.passes("key=a", 3), 2);
    assert_eq!(world.retry_after("key=a"), secs(8 * 60));
    world.on("2100-01-01T10:15:00Z");
    assert_eq!(world.passes("key=a", 3), 2);
}

/// Fills the window that starts at `start`, and checks that it ends at `end`, to the microsecond.
#[track_caller]
fn assert_window(world: &World, start: &str, end: &str) -> Duration {
    let key = format!("key={start}");
    world.on(start);
    world.set(world.now() - 1);
    assert_eq!(world.passes(&key, 2), 1);
    world.on(start);
    assert_eq!(world.passes(&key, 2), 1, "a window starts at {start}");
    let length = world.retry_after(&key);
    world.on(end);
    world.set(world.now() - 1);
    assert_eq!(world.retry_after(&key), Duration::from_micros(1), "it ends at {end}");
    world.on(end);
    assert!(world.ask(&key).allowed);
    length
}

fn calendar_days_follow_daylight_saving(store: Store) {
    let world = World::new(store, &per_key("limit: 1/day, algorithm: fixed_window, timezone: Europe/Berlin"));
    assert_eq!(assert_window(&world, "2100-03-28T00:00+01:00", "2100-03-29T00:00+02:00"), 23 * HOUR);
    assert_eq!(assert_window(&world, "2100-10-31T00:00+02:00", "2100-11-01T00:00+01:00"), 25 * HOUR);
    // Havana's clocks skip midnight in spring, and show it twice in autumn.
    world.reload(&per_key("limit: 1/day, algorithm: fixed_window, timezone: America/Havana"));
    assert_eq!(assert_window(&world, "2100-03-14T01:00-04:00", "2100-03-15T00:00-04:00"), 23 * HOUR);
    assert_eq!(assert_window(&world, "2100-11-07T00:00-04:00", "2100-11-08T00:00-05:00"), 25 * HOUR);
}

fn calendar_periods_follow_the_calendar(store: Store) {
    let world = World::new(store, "rules: []");
    for (period, start, end, days) in [
        ("day", "2104-02-29T00:00Z", "2104-03-01T00:00Z", 1),
        ("week", "2100-01-04T00:00Z", "2100-01-11T00:00Z", 7),
        ("month", "2104-02-01T00:00Z", "2104-03-01T00:00Z", 29),
        ("month", "2100-02-01T00:00Z", "2100-03-01T00:00Z", 28),
        ("month", "2100-12-01T00:00Z", "2101-01-01T00:00Z", 31),
        ("month, timezone: Asia/Kolkata", "2104-02-01T00:00+05:30", "2104-03-01T00:00+05:30", 29),
        ("3months", "2100-04-01T00:00Z", "2100-07-01T00:00Z", 91),
        ("year", "2104-01-01T00:00Z", "2105-01-01T00:00Z", 366),
    ] {
        world.reload(&per_key(&format!("algorithm: fixed_window, limit: 1/{period}")));
        assert_eq!(assert_window(&world, start, end), days * 24 * HOUR, "{period} from {start}");
    }
}

fn a_sliding_window_blends_in_the_last_one(store: Store) {
    let world = World::new(store, &per_key("limit: 10/min, algorithm: sliding_window"));
    assert_eq!(world.passes("key=a", 11), 10);
    assert_eq!(world.retry_after("key=a"), secs(66));
    world.at(secs(90));
    assert_eq!(world.passes("key=a", 10), 5);
    assert_eq!(world.retry_after("key=a"), secs(6));
    assert_eq!(time(world.look("key=a").reset_after), secs(90));
    world.at(secs(180));
    assert_eq!(world.passes("key=a", 11), 10);
}

fn a_sliding_log_frees_each_charge_a_period_later(store: Store) {
    let world = World::new(store, &per_key("limit: 10/min, algorithm: sliding_log"));
    for (second, cost) in [(0, 2), (10, 3), (20, 5)] {
        world.at(secs(second));
        assert!(world.spend("key=a", cost).allowed);
    }
    let waits = [1, 2, 3, 5, 6, 10].map(|cost| time(world.spend("key=a", cost).retry_after).as_secs());
    assert_eq!(waits, [40, 40, 50, 50, 60, 60]);
    world.at(secs(60));
    assert_eq!(world.passes("key=a", 3), 2);
}

fn a_long_log_is_exact(store: Store) {
    let world = World::new(store, &per_key("limit: 10_000/hour, algorithm: sliding_log, charge: always"));
    // The last 50 are denied but recorded, and push the first 50 out.
    for call in 0..10_050 {
        world.at(ms(call));
        assert_eq!(world.ask("key=a").allowed, call < 10_000);
    }
    if let Some(redis) = &world.redis {
        assert_eq!(redis.run::<u64>(&["ZCARD", &redis.keys()[0]]), 10_000);
    }
    world.reload(&per_key("limit: 10_000/hour, algorithm: sliding_log"));
    world.at(HOUR);
    assert_eq!(world.retry_after("key=a"), ms(50));
    assert_eq!(time(world.spend("key=a", 7_000).retry_after), ms(7_049));
    world.at(HOUR + ms(7_049));
    assert_eq!(world.spend("key=a", 6_999).remaining, 1);
}

fn each_period_has_its_own_counter(store: Store) {
    for algorithm in ["fixed_window", "sliding_window", "sliding_log"] {
        let overrides = "[{when: {plan: more}, limit: 5/60s}, {when: {plan: hourly}, limit: 4/hour}]";
        let world =
            World::new(store, &per_key(&format!("limit: 2/min, algorithm: {algorithm}, overrides: {overrides}")));
        let passes = ["key=a", "key=a plan=more", "key=a plan=hourly"].map(|call| world.passes(call, 9));
        assert_eq!(passes, [2, 3, 4], "{algorithm}");
    }
}
