//! What a front end tells the server.

use std::{net::SocketAddr, num::NonZero, path::PathBuf, sync::Arc, time::Duration};

use tokio::signal::unix::SignalKind;

use super::{Address, Readiness, admin};
use crate::{api::Site, rules::RuleSet, store::RedisAddress};

pub struct Settings {
    pub rules: RuleSet,
    pub redis: Option<RedisAddress>,
    pub store_timeout: Duration,
    pub max_keys: NonZero<usize>,
    /// If absent, the CPUs that the process may use.
    pub workers: Option<NonZero<usize>>,
    pub grpc: Listen,
    pub http: Vec<(Listen, Arc<dyn Site>)>,
    pub admin: admin::Settings,
    /// On each listener.
    pub max_connections: NonZero<usize>,
    /// A connection is asked to close at about this age, so that new instances get load. Zero is never.
    pub connection_age: Duration,
    /// How long its calls then have to finish.
    pub connection_grace: Duration,
    /// How long the server goes on serving once it is unready, while load balancers notice.
    pub drain_delay: Duration,
    /// How long calls then have to finish. An open stream would otherwise hold up the exit for ever.
    pub drain_timeout: Duration,
    /// For a front end that has reasons of its own to be unready.
    pub readiness: Readiness,
    /// Names that gRPC health answers for, besides the empty one and those of the services.
    pub health_names: Vec<String>,
    /// Signals that act as SIGTERM does.
    pub stop_signals: Vec<SignalKind>,
}

impl Settings {
    /// The defaults: counters in memory, and no HTTP listener.
    pub fn new(rules: RuleSet, grpc: Listen) -> Self {
        Self {
            rules,
            redis: None,
            store_timeout: Duration::from_millis(250),
            max_keys: const { NonZero::new(10_000_000).unwrap() },
            workers: None,
            grpc,
            http: Vec::new(),
            admin: admin::Settings { addr: admin::DEFAULT_ADDR, is_default: true, token: None },
            max_connections: const { NonZero::new(10_000).unwrap() },
            connection_age: Duration::from_mins(5),
            connection_grace: Duration::from_secs(30),
            drain_delay: Duration::from_secs(5),
            drain_timeout: Duration::from_secs(3),
            readiness: Readiness::default(),
            health_names: Vec::new(),
            stop_signals: Vec::new(),
        }
    }
}

pub struct Listen {
    pub address: Address,
    pub tls: Option<Tls>,
    /// The flag or variable that sets the address, for messages.
    pub setting: &'static str,
}

impl Listen {
    pub fn plain(address: SocketAddr, setting: &'static str) -> Self {
        Self { address: Address::Tcp(address), tls: None, setting }
    }
}

/// PEM files, which are read again when they change.
#[derive(Clone)]
pub struct Tls {
    pub cert: PathBuf,
    pub key: PathBuf,
    /// Clients must show a certificate that this has signed.
    pub client_ca: Option<PathBuf>,
    /// If there are any, that certificate must hold one of these DNS names, IP addresses or URIs.
    pub client_sans: Vec<String>,
}
