//! The calls that a load is made of.

use std::{fmt::Write, num::NonZero, time::Duration};

use bytes::Bytes;
use clap::{Args, ValueEnum};
use weirgate::api::frame;
use weirgate_proto::{
    envoy::{self, RateLimitDescriptor, RateLimitRequest, rate_limit_descriptor::Entry},
    v1::{self, ShouldRateLimitRequest},
};

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Api {
    Envoy,
    Native,
}

impl Api {
    pub(super) fn path(self) -> &'static str {
        match self {
            Self::Envoy => envoy::SHOULD_RATE_LIMIT,
            Self::Native => v1::SHOULD_RATE_LIMIT,
        }
    }

    /// Both replies begin with field 1 set to 1 if the call is allowed.
    pub(super) fn is_allowed(self, reply_start: [u8; 2]) -> bool {
        reply_start == [8, 1]
    }
}

#[derive(Clone, Args)]
pub struct Workload {
    #[arg(long, default_value = "envoy")]
    pub api: Api,
    #[arg(long, default_value = "default")]
    pub domain: String,
    /// A descriptor or an attribute for each name, all with the same value.
    #[arg(long, value_delimiter = ',', default_value = "key")]
    pub names: Vec<String>,
    /// How many values to draw from, uniformly.
    #[arg(long, default_value = "100000")]
    pub keys: NonZero<u64>,
    /// What each value starts with.
    #[arg(long, default_value = "u")]
    pub prefix: String,
}

impl Workload {
    /// Draws framed messages, the same ones in every run.
    pub(super) fn messages(&self) -> impl FnMut() -> Bytes {
        let descriptor = |name: &String| RateLimitDescriptor {
            entries: vec![Entry { key: name.clone(), value: Bytes::new() }],
            ..Default::default()
        };
        let domain = self.domain.clone();
        let mut envoy = RateLimitRequest {
            domain: domain.clone(),
            descriptors: self.names.iter().map(descriptor).collect(),
            hits_addend: 0,
        };
        let mut native = ShouldRateLimitRequest {
            domain,
            attributes: self.names.iter().map(|name| (name.clone(), String::new())).collect(),
            // A leaky bucket then admits as much as a token bucket does.
            max_delay: Duration::from_hours(1).try_into().ok(),
            ..Default::default()
        };
        let (mut random, mut value) = (fastrand::Rng::with_seed(1), String::new());
        move || {
            value.clone_from(&self.prefix);
            write!(value, "{}", random.u64(..self.keys.get())).expect("a String takes any write");
            match self.api {
                Api::Envoy => {
                    let value = Bytes::copy_from_slice(value.as_bytes());
                    envoy.descriptors.iter_mut().for_each(|each| each.entries[0].value = value.clone());
                    frame(&envoy)
                }
                Api::Native => {
                    native.attributes.values_mut().for_each(|each| each.clone_from(&value));
                    frame(&native)
                }
            }
        }
    }
}
