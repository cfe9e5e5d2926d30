//! One connection to Redis, with one script in flight at a time.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use metrics::{Counter, Histogram, counter, histogram};
use redis::{ErrorKind, ServerErrorKind, Value, aio::MultiplexedConnection as Connection};
use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    LANES, RedisAddress,
    breaker::Breaker,
    dialer::{CONNECT_TIMEOUT, within},
    script::{Batch, Reply, SOURCE},
};
use crate::{
    limit::Meter,
    store::{Check, Clock, Outcome},
};

/// A batch closes at this many steps on buckets or windows, which hold Redis for about a millisecond.
const MAX_BATCH_WEIGHT: usize = 256;
/// A step on a log takes about this many times as long.
const LOG_WEIGHT: usize = 2;
/// A lane takes its share of the waiting calls, but at least this many, over which to spread a script's fixed cost.
const MIN_SHARE: usize = 16;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);
/// An idle connection is tested this often, so that a call is seldom the first to find it dead.
const IDLE_PING: Duration = Duration::from_millis(250);

/// Dropping a job tells its caller that the store is unavailable.
pub struct Job {
    pub checks: Vec<Check>,
    pub answer: oneshot::Sender<Outcome>,
}

pub struct Lane {
    address: RedisAddress,
    queue: Arc<Mutex<mpsc::Receiver<Job>>>,
    breaker: Arc<Breaker>,
    timeout: Duration,
    clock: Clock,
    jobs: Vec<Job>,
    batch: Batch,
    errors: Counter,
    unreadable: Counter,
    batch_calls: Histogram,
    batch_seconds: Histogram,
}

impl Lane {
    pub fn new(
        address: RedisAddress,
        queue: Arc<Mutex<mpsc::Receiver<Job>>>,
        breaker: Arc<Breaker>,
        timeout: Duration,
        clock: Clock,
    ) -> Self {
        Self {
            address,
            queue,
            breaker,
            timeout,
            clock,
            jobs: Vec::new(),
            batch: Batch::default(),
            errors: counter!(description: "Failed scripts and connection attempts.", "weirgate_store_errors_total"),
            unreadable: counter!(
                description: "Counters in Redis that could not be read, and were treated as new.",
                "weirgate_store_unreadable_total"
            ),
            batch_calls: histogram!(description: "Calls in each script sent to Redis.", "weirgate_store_batch_calls"),
            batch_seconds: histogram!(description: "Round trip of each script.", "weirgate_store_batch_seconds"),
        }
    }

    pub async fn run(mut self, number: usize) {
        loop {
            match within(self.timeout.max(CONNECT_TIMEOUT), self.connect()).await {
                Ok(mut connection) => {
                    self.breaker.connected(number);
                    let Err(error) = self.serve(&mut connection).await else { return };
                    // The batch may have run, so it is never sent again.
                    self.jobs.clear();
                    self.errors.increment(1);
                    tracing::warn!(error = format!("{error:#}"), "reconnecting to Redis");
                }
                Err(error) => {
                    self.errors.increment(1);
                    self.breaker.failed(number, &error);
                    if let Ok(mut queue) = self.queue.try_lock() {
                        while self.breaker.is_open() && queue.try_recv().is_ok() {}
                        if queue.is_closed() {
                            return;
                        }
                    }
                    sleep(RECONNECT_PAUSE).await;
                }
            }
        }
    }

    /// The write stores nothing, but proves more than a PING would: a replica, or a Redis that is out of memory, refuses it.
    async fn connect(&self) -> anyhow::Result<Connection> {
        let super::address::Servers::One(endpoint) = &self.address.servers else {
            anyhow::bail!("counters need a single primary")
        };
        let mut connection = self.address.dialer.connect(endpoint).await?;
        load_script(&mut connection).await?;
        Batch::default().command(&self.clock).exec_async(&mut connection).await.context("the script does not run")?;
        let mut empty_write = redis::cmd("SET");
        empty_write.arg("wg1:probe").arg("").arg("XX").arg("PXAT").arg(1);
        empty_write.exec_async(&mut connection).await.context("a test write failed (it needs Redis 6.2 or later)")?;
        Ok(connection)
    }

    /// Returns `Ok` once the store has been dropped.
    async fn serve(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        loop {
            match timeout(IDLE_PING, self.gather()).await {
                Ok(true) => within(self.timeout, self.send(connection)).await?,
                Ok(false) => return Ok(()),
                Err(_idle) => {
                    within(self.timeout, async { Ok(redis::cmd("PING").exec_async(connection).await?) }).await?;
                }
            }
        }
    }

    /// Waits for one call, and takes along its share of those already waiting. It never waits for more.
    async fn gather(&mut self) -> bool {
        self.batch.clear();
        let mut queue = self.queue.lock().await;
        let (mut weight, mut share) = (0, MIN_SHARE);
        while weight < MAX_BATCH_WEIGHT && self.jobs.len() < share {
            let job = if self.jobs.is_empty() { queue.recv().await } else { queue.try_recv().ok() };
            let Some(job) = job else { break };
            share = share.max(queue.len() / LANES);
            if !job.answer.is_closed() {
                let is_log = |check: &&Check| matches!(check.step.meter, Meter::Log { .. } | Meter::Permits { .. });
                weight += job.checks.len() + (LOG_WEIGHT - 1) * job.checks.iter().filter(is_log).count();
                self.batch.push(&job.checks);
                self.jobs.push(job);
            }
        }
        !self.jobs.is_empty()
    }

    async fn send(&mut self, connection: &mut Connection) -> anyhow::Result<()> {
        let started = Instant::now();
        let command = self.batch.command(&self.clock);
        let mut result = command.query_async(connection).await;
        // NOSCRIPT proves that the batch did not run.
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Server(ServerErrorKind::NoScript)) {
            load_script(connection).await?;
            result = command.query_async(connection).await;
        }
        let Value::BulkString(bytes) = result? else { anyhow::bail!("the script's reply is not a string") };
        let mut reply = Reply::new(&bytes, &self.batch).context("the script's reply has the wrong length")?;
        self.batch_calls.record(self.jobs.len() as f64);
        self.batch_seconds.record(started.elapsed());
        for job in self.jobs.drain(..) {
            // A caller that gave up meanwhile needs no answer.
            let _ = job.answer.send(Outcome { now: reply.now, readings: reply.readings(&job.checks) });
        }
        self.unreadable.increment(reply.unreadable);
        Ok(())
    }
}

async fn load_script(connection: &mut Connection) -> redis::RedisResult<()> {
    redis::cmd("SCRIPT").arg("LOAD").arg(SOURCE.as_str()).exec_async(connection).await
}
