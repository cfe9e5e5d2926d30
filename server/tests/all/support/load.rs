//! Steady calls in the background.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::{Request, Status, transport::Channel};
use weirgate_proto::v1::{Decision, ShouldRateLimitRequest, rate_limiter_client::RateLimiterClient};

use super::{wait_until, world::runtime};

/// Each call's. It is generous, so that only a call which hangs misses it.
pub const DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Debug)]
pub struct Answer {
    /// The call's number, from 0.
    pub number: u64,
    pub sent: Instant,
    pub took: Duration,
    pub result: Result<Decision, Status>,
}

/// Answers, in the order that they came.
#[derive(Clone, Default)]
pub struct Tally(pub Vec<Answer>);

impl Tally {
    pub fn count(&self, counts: impl Fn(&Decision) -> bool) -> usize {
        self.0.iter().filter(|answer| answer.result.as_ref().is_ok_and(&counts)).count()
    }

    /// A call that missed its deadline has failed too.
    #[track_caller]
    pub fn assert_none_failed(&self) {
        let failed: Vec<_> = self.0.iter().filter(|answer| answer.result.is_err()).collect();
        assert!(failed.is_empty(), "{} of {} calls failed, first {:?}", failed.len(), self.0.len(), failed[0]);
    }
}

/// It stops when it is dropped.
pub struct Load {
    tally: Arc<Mutex<Tally>>,
    running: DropGuard,
    thread: JoinHandle<()>,
}

impl Load {
    /// Up to 200 calls a second to each gRPC address. `request` makes a call from its number.
    pub fn start(addrs: &[&str], request: impl Fn(u64) -> ShouldRateLimitRequest + Send + 'static) -> Self {
        Self::paced(addrs, 8, Duration::from_millis(40), request)
    }

    /// Each address has this many callers on one connection, and each makes a call every `period`, one at a time.
    pub fn paced(
        addrs: &[&str],
        callers: usize,
        period: Duration,
        request: impl Fn(u64) -> ShouldRateLimitRequest + Send + 'static,
    ) -> Self {
        let (tally, stopped) = (Arc::<Mutex<Tally>>::default(), CancellationToken::new());
        let (answers, running) = (tally.clone(), stopped.clone().drop_guard());
        let endpoints: Vec<_> =
            addrs.iter().map(|addr| Channel::from_shared(format!("http://{addr}")).unwrap()).collect();
        let thread = thread::spawn(move || {
            let next = AtomicU64::new(0);
            let caller = async |channel| {
                let (mut client, mut ticks) = (RateLimiterClient::new(channel), interval(period));
                ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
                while stopped.run_until_cancelled(ticks.tick()).await.is_some() {
                    let number = next.fetch_add(1, Ordering::Relaxed);
                    let (mut call, sent) = (Request::new(request(number)), Instant::now());
                    call.set_timeout(DEADLINE);
                    let result = client.should_rate_limit(call).await.map(tonic::Response::into_inner);
                    answers.lock().0.push(Answer { number, sent, took: sent.elapsed(), result });
                }
            };
            runtime().block_on(async {
                join_all(endpoints.iter().flat_map(|endpoint| vec![endpoint.connect_lazy(); callers]).map(caller)).await
            });
        });
        Self { tally, running, thread }
    }

    #[track_caller]
    pub fn wait_for_more(&self, answers: usize) {
        let wanted = self.tally.lock().0.len() + answers;
        wait_until("more answers", || self.tally.lock().0.len() >= wanted);
    }

    /// Waits until this many calls in a row, all sent from now on, are answered so. Returns when the first was.
    #[track_caller]
    pub fn wait_for_run(&self, length: usize, holds: impl Fn(&Decision) -> bool) -> Instant {
        let since = Instant::now();
        super::wait_for("a run of answers", || {
            let tally = self.tally.lock();
            let recent = tally.0.iter().rev().take_while(|answer| answer.sent + answer.took >= since);
            let run = recent.filter(|answer| answer.sent >= since);
            let run: Vec<_> = run.take_while(|answer| answer.result.as_ref().is_ok_and(&holds)).collect();
            run.last().filter(|_| run.len() >= length).map(|first| first.sent + first.took)
        })
    }

    /// Waits for the calls that are under way.
    pub fn stop(self) -> Tally {
        drop(self.running);
        self.thread.join().unwrap();
        std::mem::take(&mut self.tally.lock())
    }
}
