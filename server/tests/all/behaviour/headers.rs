use serde_json::{Value, json};
use weirgate_proto::v1::Decision;

use crate::support::{
    requests::{descriptor, ms},
    world::{Store, World, per_key, rules},
};

on_both_stores!(
    classic_headers_and_the_denial_body,
    ietf_headers_list_every_rule,
    a_rule_may_hide_its_headers,
    any_name_makes_a_valid_structured_field,
);

fn lines(decision: &Decision) -> Vec<String> {
    decision.headers.iter().map(|(name, value)| format!("{name}: {value}")).collect()
}

fn classic_headers_and_the_denial_body(store: Store) {
    let world = World::new(store, &per_key("limit: 2/min"));
    let allowed = world.ask("key=a");
    assert_eq!(lines(&allowed), ["RateLimit-Limit: 2", "RateLimit-Remaining: 1", "RateLimit-Reset: 30"]);
    assert_eq!(allowed.body, "");
    world.ask("key=a");
    world.at(ms(500));
    let denied = world.ask("key=a");
    assert_eq!(
        lines(&denied),
        ["RateLimit-Limit: 2", "RateLimit-Remaining: 0", "RateLimit-Reset: 30", "Retry-After: 30"]
    );
    let body = json!({"error": "rate_limit_exceeded", "message": "Rate limit 'r' exceeded. Retry in 30 s.", "rule": "r", "retry_after": 30});
    assert_eq!(serde_json::from_str::<Value>(&denied.body).unwrap(), body);

    let content_type =
        |key| world.envoy([descriptor(key)]).response_headers_to_add.iter().any(|header| header.key == "Content-Type");
    assert!(
        content_type("key=a") && !content_type("key=b"),
        "Envoy would join it to the backend's on an allowed request"
    );
}

fn ietf_headers_list_every_rule(store: Store) {
    let yaml = rules(&[
        "name: day, per: key, limit: 5000/day, algorithm: fixed_window",
        "name: minute, per: key, limit: 60/min, headers: both",
        "name: busy, per: key, limit: 100, algorithm: concurrency, ttl: 5s",
    ]);
    let world = World::new(store, &format!("headers: ietf\n{yaml}"));
    assert_eq!(
        lines(&world.spend("key=a", 2)),
        [
            r#"RateLimit: "minute";r=58;t=2, "busy";r=99;t=5, "day";r=4998;t=86400"#,
            "RateLimit-Limit: 60",
            r#"RateLimit-Policy: "minute";q=60;w=60, "busy";q=100;qu="concurrent-requests", "day";q=5000;w=86400"#,
            "RateLimit-Remaining: 58",
            "RateLimit-Reset: 2",
        ]
    );
}

fn a_rule_may_hide_its_headers(store: Store) {
    let world = World::new(
        store,
        &rules(&["name: capacity, limit: 1/s, headers: none", "name: mine, per: key, limit: 60/min"]),
    );
    assert_eq!(lines(&world.ask("key=a")), ["RateLimit-Limit: 60", "RateLimit-Remaining: 59", "RateLimit-Reset: 1"]);
    assert_eq!(lines(&world.ask("key=a")), ["Retry-After: 1"]);
}

fn any_name_makes_a_valid_structured_field(store: Store) {
    let yaml = rules(&[r#"name: 'für "alle", 100%', headers: ietf, limit: 1_000_000_000_000_000/100ms"#]);
    let decision = World::new(store, &yaml).look("key=a");
    for name in ["RateLimit", "RateLimit-Policy"] {
        let list: sfv::List = sfv::Parser::new(&decision.headers[name]).parse().unwrap();
        assert_eq!(list.len(), 1);
        assert!(decision.headers[name].starts_with(r#""f%C3%BCr %22alle%22, 100%25";"#));
    }
}
