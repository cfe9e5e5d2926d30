//! A real Envoy.

use std::process::Command;

use super::{
    http::{self, Response},
    process::Process,
    repository, wait_for,
};

pub struct Envoy {
    /// Its first listener.
    pub addr: String,
    pub admin: String,
    _process: Process,
}

impl Envoy {
    /// `config` is block YAML with no `admin`, and its listener's port is 0.
    pub fn start(config: &str) -> Self {
        let config =
            format!("{config}\nadmin: {{address: {{socket_address: {{address: 127.0.0.1, port_value: 0}}}}}}\n");
        let mut command = Command::new(repository("target/envoy/envoy/_bin/envoy"));
        command.args(["--disable-hot-restart", "--concurrency", "2", "--admin-address-path", "admin"]);
        let mut process = Process::start(command.args(["--config-yaml", &config]), tempfile::tempdir().unwrap());
        let admin = process
            .wait_for_start(|envoy| envoy.read("stderr").contains("starting workers").then(|| envoy.read("admin")))
            .unwrap();
        let addr = wait_for("Envoy's listener", || {
            Some(http::get(&admin, "/listeners", b"").body.split_once("::")?.1.lines().next()?.to_owned())
        });
        Self { addr, admin, _process: process }
    }

    /// A counter or a gauge. Envoy makes some only when they are first counted, so one that is absent is 0.
    pub fn stat(&self, name: &str) -> u64 {
        let stats = http::get(&self.admin, &format!("/stats?filter={name}"), b"").body;
        stats.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")?.parse().ok()).unwrap_or(0)
    }

    /// `headers` is whole lines.
    pub fn get(&self, path: &str, headers: &[u8]) -> Response {
        http::get(&self.addr, path, headers)
    }
}
