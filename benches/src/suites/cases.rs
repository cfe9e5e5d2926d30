//! The sides of each table.

use serde_json::json;

use super::side::{Program, Side};
use crate::{
    rig::StoreKind::{self, Cluster, FarRedis, Memory, Redis},
    simulation::{ALGORITHMS, limit_fields},
};

type Tables = Vec<(String, Vec<Side>)>;

const PER_KEY: &str = "name: r, per: key, limit: 1000/hour";

/// Limitador and Weirgate, with an hourly limit for each of `names`.
pub fn rivals(store: StoreKind, names: &str, limit: u64, flags: &str) -> [Side; 2] {
    let rules = names.split(',').map(|name| format!("name: {name}, per: {name}, limit: {limit}/hour"));
    let weirgate = Side::new("Weirgate", store, rules, &format!("--names {names} {flags}"));
    let limits = names.split(',').enumerate().map(|(index, name)| {
        let variables = [format!("descriptors[{index}].{name}")];
        json!({"namespace": "default", "max_value": limit, "seconds": 3600, "conditions": [], "variables": variables})
    });
    let config = json!(limits.collect::<Vec<_>>()).to_string();
    [Side { name: "Limitador".into(), program: Program::Limitador, config, ..weirgate.clone() }, weirgate]
}

/// Its counters outlast the benchmark, and never deny.
pub fn filled(store: StoreKind, keys: u64, flags: &str) -> Side {
    let rule = "name: r, per: key, limit: 1/hour, burst: 1000000000";
    Side { is_filled: true, ..Side::new(keys, store, [rule], &format!("--keys {keys} {flags}")) }
}

pub fn peer() -> Tables {
    let workloads = [
        ("spread", Redis, "user", 1000, ""),
        ("three", Redis, "user,org,ip", 1000, ""),
        ("hot", Redis, "user", 1_000_000_000, "--keys 1"),
        ("flood", Redis, "user", 1000, "--keys 1"),
        ("paced", Redis, "user", 1000, "--rate 10000"),
        ("memory", Memory, "user", 1000, ""),
    ];
    workloads.map(|(name, store, names, limit, flags)| (name.into(), rivals(store, names, limit, flags).into())).into()
}

pub fn interfaces() -> Tables {
    let table = |store: StoreKind| {
        let side = |name, flags: &str| Side::new(name, store, [PER_KEY], flags);
        let apart = |name, api| side(name, &format!("--api {api} --conns 128 --streams 1"));
        let sides = vec![
            side("Native gRPC", "--api native"),
            side("Envoy gRPC", "--api envoy"),
            side("Batches of 100", "--api batch --streams 4"),
            side("Batches of 1,000", "--api batch --batch 1000 --streams 1"),
            side("Rust client", "--api client"),
            side("Tower layer", "--api layer"),
            apart("Native gRPC, 128 connections", "native"),
            apart("JSON, 128 connections", "json"),
            apart("Forward auth, 128 connections", "auth"),
            Side { program: Program::BehindEnvoy, ..apart("Through Envoy, 128 connections", "auth") },
        ];
        (format!("Interfaces, {}", store.name()), sides)
    };
    let native = Side::new("Native rules", Redis, [PER_KEY], "");
    let config = "domain: default\ndescriptors: [{key: key, rate_limit: {unit: hour, requests_per_unit: 1000}}]".into();
    let reference = Side { name: "envoyproxy/ratelimit's, under `serve`".into(), config, ..native.clone() };
    let drop_in = Side { name: "The same under `ratelimit`".into(), program: Program::Ratelimit, ..reference.clone() };
    let in_memory = [&native, &reference].map(|side| Side { store: Memory, ..side.clone() });
    let formats =
        [("Formats, memory".into(), in_memory.into()), ("Formats, Redis".into(), vec![native, reference, drop_in])];
    [Memory, Redis, Cluster].map(table).into_iter().chain(formats).collect()
}

pub fn algorithms() -> Tables {
    let table = |title: &str, store, period, flags: &str| {
        let flags = format!("--api native --patient {flags}");
        let side =
            |name| Side::new(name, store, [format!("name: r, per: key, {}", limit_fields(name, 1000, period))], &flags);
        (format!("Algorithms, {title}"), ALGORITHMS.map(side).into())
    };
    let spread = [Memory, Redis, Cluster].map(|store| table(store.name(), store, "1h", ""));
    // Logs then hold dozens of entries, which expire as fast as they come.
    spread.into_iter().chain([table("Redis, busy keys", Redis, "1s", "--keys 3000")]).collect()
}

pub fn sizes() -> Tables {
    let table = |store: StoreKind| {
        let side = |name, flags: &str| Side::new(name, store, [PER_KEY], flags);
        let among = |name, count| {
            let others = (1..count).map(|n| format!("name: r{n}, when: {{key: [x{n}, 'y{n}-*']}}, limit: 1/s"));
            Side::new(name, store, others.chain([PER_KEY.into()]), "")
        };
        let descriptors = |count| {
            let names = (0..count).map(|n| format!("name{n}")).collect::<Vec<_>>().join(",");
            let [_, side] = rivals(store, &names, 1000, "");
            Side { name: format!("{count} descriptors, each with a rule"), ..side }
        };
        let overrides =
            (0..10_000).map(|n| format!("{{when: {{key: x{n}}}, limit: 1/s}}")).collect::<Vec<_>>().join(", ");
        let mut sides = vec![
            among("10 rules", 10),
            among("10,000 rules", 10_000),
            Side::new("10,000 overrides in the file", store, [format!("{PER_KEY}, overrides: [{overrides}]")], ""),
            descriptors(4),
            descriptors(16),
            side("Zipf keys, of a million", "--dist zipf --keys 1000000"),
            side("8 KiB values", &format!("--prefix {}", "k".repeat(8192))),
            side("1 call in flight", "--conns 1 --streams 1"),
        ];
        let far = |name, flags| Side { store: FarRedis, ..side(name, flags) };
        if store == Redis {
            sides.extend([far("Redis 1 ms away", ""), far("The same, 1,024 calls in flight", "--streams 256")]);
        }
        (format!("Sizes, {}", store.name()), sides)
    };
    [Memory, Redis].map(table).into()
}

pub fn hot_keys() -> Tables {
    let side = |name, fields| Side::new(name, Redis, [format!("name: r, per: key, {fields}")], "--keys 1");
    let sides = vec![
        side("Allowed, exact", "limit: 1000000/s"),
        side("Allowed, leased", "limit: 1000000/s, accuracy: leased"),
        side("Flooded, at 100/min", "limit: 100/min"),
        side("Flooded, at 100/s", "limit: 100/s"),
    ];
    vec![("One key".into(), sides)]
}
