//! The flags for listeners, TLS and rollouts.

use std::{net::SocketAddr, num::NonZero, path::PathBuf, sync::Arc, time::Duration};

use clap::Args;

use crate::{
    api::Site,
    cli::{ask::DEFAULT_ADDR, parse_duration},
    rules::RuleSet,
    serve::{Address, Listen, Settings, Tls},
};

#[derive(Args)]
#[command(next_help_heading = "Listeners")]
pub struct Listeners {
    /// Serves the native API, Envoy's, health and reflection. IP:PORT, or unix:PATH.
    #[arg(long, env = "WEIRGATE_GRPC_ADDR", default_value = DEFAULT_ADDR, value_name = "ADDRESS")]
    grpc_addr: Address,
    /// Serves the JSON API, forward auth, /healthz, /readyz and /metrics.
    #[arg(long, env = "WEIRGATE_HTTP_ADDR", default_value = "127.0.0.1:8080", value_name = "IP:PORT")]
    http_addr: SocketAddr,
    /// Serve gRPC and HTTP over TLS, with this PEM certificate chain. Changes apply without a restart.
    #[arg(long, env = "WEIRGATE_TLS_CERT", requires = "tls_key", value_name = "PATH")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert.
    #[arg(long, env = "WEIRGATE_TLS_KEY", requires = "tls_cert", value_name = "PATH")]
    tls_key: Option<PathBuf>,
    /// Mutual TLS: callers need a certificate signed by this CA. /healthz, /readyz and /metrics need none.
    #[arg(long, env = "WEIRGATE_TLS_CLIENT_CA", requires = "tls_cert", value_name = "PATH")]
    tls_client_ca: Option<PathBuf>,
    /// Names, of which a caller's certificate must hold one.
    #[arg(
        long,
        env = "WEIRGATE_TLS_CLIENT_SAN",
        requires = "tls_client_ca",
        value_delimiter = ',',
        value_name = "NAMES"
    )]
    tls_client_san: Vec<String>,
    /// The most connections on each listener.
    #[arg(long, env = "WEIRGATE_MAX_CONNECTIONS", default_value = "10000", value_name = "N")]
    max_connections: NonZero<usize>,
    /// Ask a connection to close at about this age, so that new instances get load. 0s is never.
    #[arg(long, env = "WEIRGATE_CONNECTION_AGE", default_value = "5m", value_parser = parse_duration, value_name = "TIME")]
    connection_age: Duration,
    /// How long an aged connection's calls have to finish.
    #[arg(long, env = "WEIRGATE_CONNECTION_GRACE", default_value = "30s", value_parser = parse_duration, value_name = "TIME")]
    connection_grace: Duration,
    /// After SIGTERM, how long to serve on while unready.
    #[arg(long, env = "WEIRGATE_DRAIN_DELAY", default_value = "5s", value_parser = parse_duration, value_name = "TIME")]
    drain_delay: Duration,
    /// After that, how long calls have to finish.
    #[arg(long, env = "WEIRGATE_DRAIN_TIMEOUT", default_value = "3s", value_parser = parse_duration, value_name = "TIME")]
    drain_timeout: Duration,
}

impl Listeners {
    pub fn tls(&self) -> Option<Tls> {
        let (cert, key) = self.tls_cert.clone().zip(self.tls_key.clone())?;
        let client_sans = self.tls_client_san.iter().map(|name| name.trim().to_owned()).collect();
        Some(Tls { cert, key, client_ca: self.tls_client_ca.clone(), client_sans })
    }

    pub fn settings(&self, rules: RuleSet, site: Arc<dyn Site>) -> Settings {
        let listen = |address, setting| Listen { address, tls: self.tls(), setting };
        Settings {
            http: vec![(listen(Address::Tcp(self.http_addr), "--http-addr"), site)],
            max_connections: self.max_connections,
            connection_age: self.connection_age,
            connection_grace: self.connection_grace,
            drain_delay: self.drain_delay,
            drain_timeout: self.drain_timeout,
            ..Settings::new(rules, listen(self.grpc_addr.clone(), "--grpc-addr"))
        }
    }
}
