//! A primary and a replica, under three sentinels.

use std::collections::HashMap;

use rustix::process::Signal;

use super::drill::{self, Drill};
use crate::support::{redis::Redis, server::Server, wait_until};

struct Watched {
    primary: Redis,
    replica: Redis,
    sentinels: [Redis; 3],
}

impl Watched {
    fn start() -> Self {
        let primary = Redis::start();
        let replica = Redis::start_with(|_| format!("replicaof 127.0.0.1 {}", primary.port));
        wait_until("the replica", || replica.run::<String>(&["INFO", "replication"]).contains("master_link_status:up"));
        let monitor = format!("sentinel monitor main 127.0.0.1 {} 2", primary.port);
        let config =
            format!("{monitor}\nsentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 2000");
        let sentinels = [(); 3].map(|()| Redis::start_with(|_| config.clone()));
        Self { primary, replica, sentinels }
    }

    fn url(&self) -> String {
        format!("redis+sentinel://{}/main", self.sentinels.each_ref().map(Redis::host).join(","))
    }

    fn wait_until_ready(&self) {
        wait_until("the sentinels to meet", || {
            self.sentinels.iter().all(|sentinel| {
                let fields: HashMap<String, String> = sentinel.run(&["SENTINEL", "MASTER", "main"]);
                fields["num-other-sentinels"] == "2" && fields["num-slaves"] == "1"
            })
        });
    }

    fn wait_for_failover(&self, running: &[Redis]) {
        let named =
            |sentinel: &Redis| sentinel.run::<(String, u16)>(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"]).1;
        wait_until("a failover", || running.iter().any(|sentinel| named(sentinel) == self.replica.port));
    }
}

/// The first sentinel of the URL hangs too, as it might on the same host.
#[test]
fn the_primary_is_killed() {
    let watched = Watched::start();
    let drill = Drill::start(&watched.url());
    watched.wait_until_ready();
    watched.sentinels[0].process.signal(Signal::STOP);
    watched.primary.process.signal(Signal::KILL);
    watched.wait_for_failover(&watched.sentinels[1..]);
    let recovered = drill.recovers_from("a Sentinel failover");
    // It wakes still believing in the old primary.
    watched.sentinels[0].process.signal(Signal::CONT);
    drill.load.wait_for_more(100);
    assert!(!drill.finish(recovered).is_empty());
}

/// The old primary takes writes, and loses them, until a sentinel demotes it several seconds later.
#[test]
fn the_primary_is_paused_and_comes_back() {
    let watched = Watched::start();
    let drill = Drill::start(&watched.url());
    // Its connections never time out, so only the sentinels can tell it to leave them.
    let patient = Server::start(&drill::yaml(), &["--redis", &watched.url(), "--store-timeout", "60s"]);
    assert!(!patient.ask("key=before").degraded);
    watched.wait_until_ready();
    watched.primary.process.signal(Signal::STOP);
    watched.wait_for_failover(&watched.sentinels);
    let recovered = drill.recovers_from("a Sentinel failover from a paused primary");
    patient.wait_for_log(&watched.replica.host());
    watched.primary.process.signal(Signal::CONT);
    drill.load.wait_for_more(100);
    assert_eq!((0..5).filter(|_| patient.ask("key=after").allowed).count(), 3);
    let direct = Server::on_redis(&drill::yaml(), &watched.replica);
    assert_eq!(direct.look("key=after").remaining, 0);
    drill.finish(recovered);
}

#[test]
fn without_any_sentinel_the_last_primary_stands_and_a_new_instance_answers_alone() {
    let primary = Redis::start();
    let sentinel = Redis::start_with(|_| format!("sentinel monitor main 127.0.0.1 {} 1", primary.port));
    let start = |name| {
        let url = format!("redis+sentinel://{}/{name}/3", sentinel.host());
        Server::start(&drill::yaml(), &["--redis", &url, "--store-timeout", "600s"])
    };
    let (server, misnamed) = (start("main"), start("mian"));
    assert!(!server.ask("key=a").degraded && misnamed.ask("key=a").degraded);
    misnamed.wait_for_log("with that name");
    assert!(primary.run::<String>(&["INFO", "keyspace"]).contains("db3:"));
    sentinel.process.signal(Signal::KILL);
    server.wait_for_log("cannot learn where");
    assert_eq!(server.ask("key=a").remaining, 1);
    assert!(start("main").ask("key=a").degraded);
}
