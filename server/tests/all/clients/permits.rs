//! The permit guard.

use weirgate_client::{Client, Error, Permit};

use super::{Background, client_of, strict, tap::Tap};
use crate::support::{
    requests::{permit, secs},
    server::Server,
    wait_for, wait_until,
    world::{per_key, rules},
};

fn take(runtime: &Background, client: &Client) -> Option<Permit> {
    runtime.run(client.should_rate_limit("k", 1).attribute("permit", "mine")).unwrap().take_permit()
}

fn is_free(server: &Server) -> bool {
    server.look("key=k").allowed
}

#[test]
fn a_permit_goes_back_to_its_server_when_dropped_or_released() {
    let servers = [(); 2].map(|()| Server::start(&per_key("algorithm: concurrency, limit: 1, ttl: 1h"), &[]));
    let (runtime, client) = (Background::start(), strict(&[&servers[0].grpc, &servers[1].grpc]).build().unwrap());
    for _ in 0..4 {
        let held = take(&runtime, &client).unwrap();
        assert!(held.is_held() && !servers.iter().all(is_free));
        assert!(runtime.run(held.release()).unwrap() && servers.iter().all(is_free));
    }
    // Left inside its decision, under a name of the server's, and outliving its client.
    let decision = runtime.run(client.should_rate_limit("k", 1)).unwrap();
    drop(client);
    assert!(!servers.iter().all(is_free));
    drop(decision);
    wait_until("the release", || servers.iter().all(is_free));
}

#[test]
fn a_permit_outlives_its_shortest_ttl_and_knows_when_it_is_lost() {
    let yaml = rules(&[
        "name: short, per: key, algorithm: concurrency, limit: 1, ttl: 3s",
        "name: long, per: key, algorithm: concurrency, limit: 9, ttl: 1h",
    ]);
    let (server, runtime) = (Server::start(&yaml, &[]), Background::start());
    let tap = Tap::before(&server);
    let [kept, cut_off] = [(&server.grpc, "k"), (&tap.addr, "other")]
        .map(|(addr, key)| runtime.run(client_of(addr).should_rate_limit(key, 1).attribute("permit", "mine")))
        .map(|decision| decision.unwrap().take_permit().unwrap());
    drop(tap);
    runtime.run(cut_off.lost());
    wait_until("the later permit to expire", || server.look("key=other").allowed);
    assert!(kept.is_held() && !is_free(&server) && !cut_off.is_held());

    assert!(server.runtime.block_on(server.client().release(permit("key=k", "mine"))).unwrap().get_ref().released);
    runtime.run(kept.lost());
    assert!(!runtime.run(kept.release()).unwrap());
}

#[test]
fn a_permit_that_arrives_after_its_caller_has_gone_is_given_back() {
    let server = Server::start(&per_key("algorithm: concurrency, limit: 1, ttl: 1h"), &[]);
    let (runtime, tap) = (Background::start(), Tap::before(&server));
    let client = client_of(&tap.addr);
    for is_cancelled in [true, false] {
        wait_for("a connection", || runtime.run(client.should_rate_limit("k", 0)).ok().map(drop));
        tap.hold_answers(true);
        let caller = runtime.spawn(client.should_rate_limit("k", 1).timeout(secs(1)));
        wait_until("the permit to be taken", || !is_free(&server));
        if is_cancelled {
            caller.abort();
        }
        assert!(matches!(runtime.run(caller), Err(_) | Ok(Err(Error::Unreachable(_)))));
        tap.hold_answers(false);
        wait_until("the release", || is_free(&server));
    }
}
