//! The `--redis` URL.

use std::{fmt, str::FromStr};

use redis::{ConnectionInfo, IntoConnectionInfo, io::tcp::TcpSettings};

/// It prints without its credentials.
#[derive(Clone)]
pub struct RedisAddress(pub(super) ConnectionInfo);

impl FromStr for RedisAddress {
    type Err = String;

    fn from_str(url: &str) -> Result<Self, String> {
        let info = url.trim().into_connection_info().map_err(|error| {
            format!("{error}; write redis://[USER:PASSWORD@]HOST[:PORT][/DB] or redis+unix:///PATH")
        })?;
        Ok(Self(info.set_tcp_settings(TcpSettings::default().set_nodelay(true))))
    }
}

impl fmt::Display for RedisAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.addr().fmt(f)
    }
}
