//! `weirgate ask`.

use std::{
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::Args;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use weirgate_proto::v1::{Decision, ShouldRateLimitRequest, rate_limiter_client::RateLimiterClient};

use super::{block_on, parse_duration, print};
use crate::api::http::json;

pub const DEFAULT_ADDR: &str = "127.0.0.1:8081";
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Ask {
    /// The caller: the attribute named `key`.
    #[arg(required_unless_present = "attributes")]
    key: Option<String>,
    /// 0 looks without spending.
    #[arg(long, default_value = "1", value_name = "N")]
    cost: u64,
    /// Another attribute. Repeat it for more.
    #[arg(long = "attr", value_parser = parse_attribute, value_name = "NAME=VALUE")]
    attributes: Vec<(String, String)>,
    #[arg(long, default_value = "default")]
    domain: String,
    /// How long the call would wait for its turn in a leaky bucket.
    #[arg(long, default_value = "0s", value_parser = parse_duration, value_name = "TIME")]
    max_delay: Duration,
    /// The server's gRPC address. It may also be https://HOST:PORT or unix:PATH.
    #[arg(long, default_value = DEFAULT_ADDR, value_name = "HOST:PORT")]
    addr: String,
    /// Use TLS, and trust the certificates in this PEM file instead of the system's.
    #[arg(long, value_name = "PATH")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and present this PEM certificate to a server that asks for one.
    #[arg(long, requires = "tls_key", value_name = "PATH")]
    tls_cert: Option<PathBuf>,
    /// The PEM private key of --tls-cert.
    #[arg(long, requires = "tls_cert", value_name = "PATH")]
    tls_key: Option<PathBuf>,
    /// Print the whole answer as JSON, with times in seconds.
    #[arg(long)]
    json: bool,
}

pub(super) fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl Ask {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let render = if self.json { as_json } else { as_text };
        let addr = self.addr.clone();
        let decision = block_on(async {
            tokio::time::timeout(TIMEOUT, self.call())
                .await
                .map_err(|_| anyhow!("no answer from {addr} in {TIMEOUT:?}"))?
        })?;
        print(&render(&json::Decision::from(&decision)))?;
        Ok(ExitCode::from(u8::from(!decision.allowed)))
    }

    async fn call(self) -> anyhow::Result<Decision> {
        let endpoint = self.endpoint()?;
        let Self { key, cost, attributes, domain, max_delay, addr, .. } = self;
        let mut request = ShouldRateLimitRequest {
            key: key.unwrap_or_default(),
            cost: Some(cost),
            domain,
            max_delay: Some(max_delay.try_into()?),
            ..ShouldRateLimitRequest::default()
        };
        for (name, value) in attributes {
            anyhow::ensure!(request.attributes.insert(name.clone(), value).is_none(), "--attr {name:?} is given twice");
        }
        let channel = endpoint.connect().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow!("cannot reach {addr}: {cause}; start `weirgate serve`, or set --addr")
        })?;
        let response =
            RateLimiterClient::new(channel).should_rate_limit(request).await.map_err(|status| match status.source() {
                Some(_) => {
                    let cause = anyhow::Error::from(status).root_cause().to_string();
                    anyhow!("no answer from {addr}: {cause}; if it has TLS, set --tls-ca, --tls-cert and --tls-key")
                }
                None => anyhow!("{:?}: {}", status.code(), status.message().escape_debug()),
            });
        Ok(response?.into_inner())
    }

    fn endpoint(&self) -> anyhow::Result<Endpoint> {
        let Self { addr, tls_ca, tls_cert, tls_key, .. } = self;
        let has_tls_flags = tls_ca.is_some() || tls_cert.is_some();
        let url = match addr.split_once(':') {
            Some(("http" | "unix", _)) if has_tls_flags => {
                anyhow::bail!("with --tls-*, write --addr https://HOST:PORT")
            }
            Some(("http" | "https" | "unix", _)) => addr.clone(),
            _ => format!("{}://{addr}", if has_tls_flags { "https" } else { "http" }),
        };
        let endpoint =
            Endpoint::from_shared(url).context("--addr must be HOST:PORT, https://HOST:PORT or unix:PATH")?;
        let Some(host) = endpoint.uri().host().filter(|_| endpoint.uri().scheme_str() == Some("https")) else {
            return Ok(endpoint);
        };
        let mut tls = ClientTlsConfig::new().domain_name(host.trim_matches(['[', ']']));
        tls = match tls_ca {
            Some(path) => tls.ca_certificate(Certificate::from_pem(read_pem(path)?)),
            None => tls.with_native_roots(),
        };
        if let (Some(cert), Some(key)) = (tls_cert, tls_key) {
            tls = tls.identity(Identity::from_pem(read_pem(cert)?, read_pem(key)?));
        }
        endpoint.tls_config(tls).context("cannot use the TLS files")
    }
}

fn read_pem(path: &Path) -> anyhow::Result<String> {
    let text = fs::read_to_string(path).with_context(|| path.display().to_string())?;
    anyhow::ensure!(text.contains("-----BEGIN "), "{} is not a PEM file", path.display());
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn as_json(decision: &json::Decision) -> String {
    serde_json::to_string(decision).expect("it is plain data") + "\n"
}

fn as_text(decision: &json::Decision) -> String {
    let json::Decision { allowed, rule, limit, remaining, permit, .. } = decision;
    // Rounded up, so that waiting the printed time is enough.
    let time = |seconds: Option<f64>| seconds.map(|seconds| format!("{} s", (seconds * 1e3).ceil() / 1e3));
    let rule = rule.escape_debug();
    let mut facts = match (allowed, time(decision.retry_after)) {
        (true, _) if decision.rule.is_empty() => vec!["allowed: no rule limits this call".to_owned()],
        (true, _) => vec![format!("allowed by {rule}: {remaining} left of {limit}")],
        (false, Some(wait)) => vec![format!("denied by {rule}: retry in {wait}")],
        (false, None) => vec![format!("denied by {rule}: this call can never pass")],
    };
    facts.extend(time(decision.delay).map(|delay| format!("wait {delay} first")));
    facts.extend((!permit.is_empty()).then(|| format!("permit {}", permit.escape_debug())));
    facts.extend(decision.degraded.then(|| "degraded: the store did not answer".to_owned()));
    facts.join("; ") + "\n"
}
