//! Commands that are off the path of calls.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, bail};
use parking_lot::Mutex;
use redis::{Cmd, FromRedisValue, Value, aio::MultiplexedConnection};

use super::{
    RedisAddress,
    address::Endpoint,
    dialer::within,
    topology::{Redirect, Topology},
};

const TIMEOUT: Duration = Duration::from_secs(2);
/// A key that is moving takes two: from a node that no longer owns it, and from the one that is giving it up.
pub const MAX_REDIRECTS: usize = 5;

/// Runs commands on the primary that holds the hash tag `{00}`. Their keys are named `wg1:{00}:NAME`.
#[derive(Clone)]
pub struct Control(Arc<Inner>);

struct Inner {
    address: RedisAddress,
    topology: OnceLock<Arc<Topology>>,
    /// A command takes it, and puts it back only if it succeeds: after any error, its address may lead elsewhere.
    idle: Mutex<Option<(Endpoint, MultiplexedConnection)>>,
}

impl Control {
    /// It connects when it is first used.
    pub fn new(address: &RedisAddress) -> Self {
        Self(Arc::new(Inner { address: address.clone(), topology: OnceLock::new(), idle: Mutex::default() }))
    }

    /// Fails after two seconds. A command that may have run is never sent again.
    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> anyhow::Result<T> {
        let reply = within(TIMEOUT, self.0.run(command)).await;
        Ok(T::from_redis_value(reply.with_context(|| format!("Redis at {}", self.0.address))?)?)
    }
}

impl Inner {
    async fn run(&self, command: &Cmd) -> anyhow::Result<Value> {
        let topology = self.topology.get_or_init(|| self.address.topology());
        let mut layout = topology.layout.clone();
        let primary = layout.wait_for(Option::is_some).await?.as_ref().and_then(|layout| layout.0[0].clone());
        let (mut endpoint, mut is_asking) = (primary.context("its primary is unknown")?, false);
        for _ in 0..MAX_REDIRECTS {
            let idle = self.idle.lock().take().filter(|(to, _)| *to == endpoint);
            let mut connection = match idle {
                Some((_, connection)) => connection,
                None => self.address.dialer.connect(&endpoint).await?,
            };
            if is_asking {
                redis::cmd("ASKING").exec_async(&mut connection).await?;
            }
            let error = match connection.send_packed_command(command).await? {
                Value::ServerError(error) => error,
                reply => {
                    *self.idle.lock() = Some((endpoint, connection));
                    return Ok(reply);
                }
            };
            (endpoint, is_asking) = match Redirect::read(&error, &endpoint).filter(|_| self.address.is_cluster()) {
                Some(Redirect::Moved(to)) => (to, false),
                Some(Redirect::Ask(to)) => (to, true),
                _ => bail!("{error}"),
            };
            topology.doubt();
        }
        bail!("the cluster's nodes disagree about who has the key")
    }
}
