//! A server under steady load, while a test does something to its Redis.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use weirgate_proto::v1::{Decision, ShouldRateLimitRequest};

use crate::support::{
    load::{Answer, Load, Tally},
    requests::{call, ms},
    server::Server,
    wait_for,
    world::rules,
};

const BURST: u64 = 3;
/// Long enough that every lane, and every shard, has had some of it.
const RUN: usize = 40;
pub const MAX_GROWTH: u64 = 24 << 20;

/// Nothing refills within a test.
pub fn yaml() -> String {
    let rule = |name| format!("name: {name}, per: {name}, algorithm: token_bucket, limit: 1/year, burst: {BURST}");
    rules(&[&rule("key"), &rule("user")])
}

/// Each call has two counters of its own, so they tell how often it was charged.
fn numbered(number: u64, cost: u64) -> ShouldRateLimitRequest {
    call(&format!("key={number} user={number}"), cost)
}

pub fn is_exact(decision: &Decision) -> bool {
    !decision.degraded
}

pub struct Drill {
    pub server: Server,
    pub load: Load,
    resident: u64,
}

impl Drill {
    /// Returns once calls are being decided by Redis.
    pub fn start(url: &str) -> Self {
        let this = Self::paced(url, 8, ms(40));
        this.load.wait_for_run(RUN, is_exact);
        this
    }

    pub fn paced(url: &str, callers: usize, period: Duration) -> Self {
        let server = Server::start(&yaml(), &["--redis", url, "--workers", "1", "--max-keys", "5000"]);
        let load = Load::paced(&[&server.grpc], callers, period, |number| numbered(number, 1));
        load.wait_for_more(RUN);
        Self { resident: server.process.resident_bytes(), server, load }
    }

    pub fn wait_for_outage(&self) {
        self.server.wait_for_metric("weirgate_store_up", 0);
        self.load.wait_for_more(RUN);
    }

    /// Waits for exact answers again, and returns when they began. The store has just become usable.
    pub fn recovers_from(&self, failure: &str) -> Instant {
        let usable = Instant::now();
        let exact = self.load.wait_for_run(RUN, is_exact);
        println!("{failure}: exact again after {} ms", (exact - usable).as_millis());
        self.server.wait_for_metric("weirgate_store_up", 1);
        exact
    }

    /// Checks what every drill promises. Redis must hold the charge of each call that it decided from `kept_since` on.
    /// Returns the degraded answers, each with whether Redis charged it too.
    pub fn finish(self, kept_since: Instant) -> Vec<(Answer, bool)> {
        let Self { server, load, resident } = self;
        let tally = load.stop();
        tally.assert_none_failed();
        let growth = server.process.resident_bytes().saturating_sub(resident);
        assert!(growth < MAX_GROWTH, "memory grew by {growth} bytes");
        let slowest = tally.0.iter().map(|answer| answer.took).max().unwrap();
        println!("{} calls, the slowest in {slowest:.0?}; memory grew by {} KiB", tally.0.len(), growth >> 10);

        let (mut degraded, mut kept) = (Vec::new(), 0);
        for (answer, charges) in tally.0.iter().zip(charges(&server, &tally)) {
            let decision = answer.result.as_ref().unwrap();
            assert!(decision.allowed && charges <= 1, "charged {charges} times: {answer:?}");
            if decision.degraded {
                degraded.push((answer.clone(), charges == 1));
            } else {
                assert_eq!(decision.remaining, BURST - 1, "{answer:?}");
                assert!(charges == 1 || answer.sent < kept_since, "its charge is lost: {answer:?}");
                kept += usize::from(answer.sent >= kept_since);
            }
        }
        assert!(kept > 0);
        degraded
    }
}

/// For each call, how often the more used of its counters was charged.
fn charges(server: &Server, tally: &Tally) -> Vec<u64> {
    let look = async |answer: &Answer| {
        let decision = server.client().should_rate_limit(numbered(answer.number, 0)).await.unwrap().into_inner();
        is_exact(&decision).then_some(BURST - decision.remaining)
    };
    let looks = |answers: &[Answer]| -> Option<Vec<_>> {
        server.runtime.block_on(join_all(answers.iter().map(look))).into_iter().collect()
    };
    tally.0.chunks(32).flat_map(|answers| wait_for("exact looks", || looks(answers))).collect()
}
