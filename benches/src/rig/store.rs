//! Where a server under test keeps its counters.

use anyhow::Context;
use redis::{FromRedisValue, InfoDict};

use super::{
    distance,
    server::{Server, wait_until},
};

const SHARDS: usize = 3;
const SLOTS: usize = 16_384;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreKind {
    Memory,
    Redis,
    /// Three shards, all on the load's core.
    Cluster,
    /// A millisecond away.
    FarRedis,
}

impl StoreKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Redis => "Redis",
            Self::Cluster => "Cluster",
            Self::FarRedis => "Redis 1 ms away",
        }
    }
}

pub struct Store {
    pub url: Option<String>,
    pub nodes: Vec<Server>,
}

fn run<T: FromRedisValue>(node: &Server, command: &str) -> anyhow::Result<T> {
    let mut connection = redis::Client::open(format!("redis://{}", node.addr))?.get_connection()?;
    Ok(redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)?)
}

impl Store {
    pub fn start(kind: StoreKind) -> anyhow::Result<Self> {
        if kind == StoreKind::Memory {
            return Ok(Self { url: None, nodes: Vec::new() });
        } else if kind == StoreKind::Cluster {
            return Self::cluster();
        }
        let redis = Server::redis(false)?;
        let addr = if kind == StoreKind::FarRedis { distance::proxy(redis.addr)? } else { redis.addr };
        Ok(Self { url: Some(format!("redis://{addr}")), nodes: vec![redis] })
    }

    fn cluster() -> anyhow::Result<Self> {
        let nodes = (0..SHARDS).map(|_| Server::redis(true)).collect::<anyhow::Result<Vec<_>>>()?;
        for (index, node) in nodes.iter().enumerate() {
            let (first, last) = (index * SLOTS / SHARDS, (index + 1) * SLOTS / SHARDS - 1);
            run::<()>(node, &format!("CLUSTER ADDSLOTSRANGE {first} {last}"))?;
            run::<()>(&nodes[0], &format!("CLUSTER MEET 127.0.0.1 {} {}", node.addr.port(), node.http.port()))?;
        }
        for node in &nodes {
            wait_until("the cluster", || Ok(run::<String>(node, "CLUSTER INFO")?.contains("cluster_state:ok")))?;
        }
        Ok(Self { url: Some(format!("redis+cluster://{}", nodes[0].addr)), nodes })
    }

    /// A figure of `INFO`, summed over the nodes.
    pub fn info(&self, name: &str) -> anyhow::Result<f64> {
        self.nodes.iter().map(|node| run::<InfoDict>(node, "INFO")?.get::<f64>(name).context(name.to_owned())).sum()
    }
}
