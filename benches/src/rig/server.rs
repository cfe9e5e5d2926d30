//! One process.

use std::{
    fs,
    net::{SocketAddr, TcpListener, TcpStream},
    path::Path,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use tempfile::TempDir;

use super::{LOAD_CORE, SERVER_CORE};

/// Where a server finds its configuration, within its own folder.
const CONFIG: &str = "app/config/config.yaml";

pub struct Server {
    /// Where it takes gRPC, or its only port.
    pub addr: SocketAddr,
    pub http: SocketAddr,
    child: Child,
    _folder: TempDir,
}

fn free_addr() -> anyhow::Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

pub(super) fn wait_until(what: &str, mut holds: impl FnMut() -> anyhow::Result<bool>) -> anyhow::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds()? {
        ensure!(Instant::now() < deadline, "{what} did not start");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

impl Server {
    /// `line` gives its variables, its flags and its configuration, from the two addresses.
    fn start(
        program: &Path,
        core: usize,
        line: impl FnOnce(SocketAddr, SocketAddr) -> (String, String, String),
    ) -> anyhow::Result<Self> {
        let (folder, addr, http) = (tempfile::tempdir()?, free_addr()?, free_addr()?);
        let (variables, flags, config) = line(addr, http);
        fs::create_dir_all(folder.path().join(CONFIG).with_file_name(""))?;
        fs::write(folder.path().join(CONFIG), config)?;
        let mut command = Command::new("taskset");
        command.args(["-c", &core.to_string()]).arg(program).args(flags.split_whitespace());
        command.envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
        let child = command.current_dir(&folder).stdout(Stdio::null()).spawn().context("cannot run taskset")?;
        let mut server = Self { addr, http, child, _folder: folder };
        wait_until(&program.display().to_string(), || {
            ensure!(server.child.try_wait()?.is_none(), "{} has exited", program.display());
            Ok(TcpStream::connect(addr).is_ok())
        })?;
        Ok(server)
    }

    /// As a cluster's node, it has its bus on the second address.
    pub(super) fn redis(is_in_cluster: bool) -> anyhow::Result<Self> {
        Self::start(Path::new("redis-server"), LOAD_CORE, |addr, bus| {
            let cluster = format!("cluster-enabled yes\ncluster-port {}\n", bus.port());
            let config = format!("bind 127.0.0.1\nport {}\nsave \"\"\n", addr.port());
            (String::new(), CONFIG.into(), if is_in_cluster { config + &cluster } else { config })
        })
    }

    pub fn weirgate(binary: &Path, rules: &str, redis: Option<&str>) -> anyhow::Result<Self> {
        Self::start(&binary.canonicalize().context("build Weirgate first")?, SERVER_CORE, |addr, http| {
            let store = redis.map(|url| format!("--redis {url}")).unwrap_or_default();
            let listen = format!("--grpc-addr {addr} --http-addr {http} --admin-addr 127.0.0.1:0");
            (String::new(), format!("serve --config {CONFIG} {listen} --log-level warn {store}"), rules.into())
        })
    }

    /// `weirgate ratelimit`, keeping envoyproxy/ratelimit's statistics for Prometheus.
    pub fn ratelimit(binary: &Path, rules: &str, redis: &str) -> anyhow::Result<Self> {
        Self::start(&binary.canonicalize()?, SERVER_CORE, |addr, http| {
            let variables = format!(
                "HOST=127.0.0.1 GRPC_HOST=127.0.0.1 DEBUG_HOST=127.0.0.1 GRPC_PORT={} PORT={} DEBUG_PORT=0 \
                 WEIRGATE_ADMIN_ADDR=127.0.0.1:0 RUNTIME_ROOT=. RUNTIME_SUBDIRECTORY=app REDIS_SOCKET_TYPE=tcp REDIS_URL={} \
                 LOG_LEVEL=error USE_STATSD=false USE_PROMETHEUS=true PROMETHEUS_ADDR=127.0.0.1:0",
                addr.port(),
                http.port(),
                redis.trim_start_matches("redis://"),
            );
            (variables, "ratelimit".into(), rules.into())
        })
    }

    pub fn limitador(binary: &Path, limits: &str, redis: Option<&str>) -> anyhow::Result<Self> {
        Self::start(&binary.canonicalize()?, SERVER_CORE, |addr, http| {
            let store = redis.map_or("memory --cache 1000000".to_owned(), |url| format!("redis {url}"));
            let flags = format!("-b 127.0.0.1 -p {} -B 127.0.0.1 -P {} {CONFIG} {store}", addr.port(), http.port());
            (String::new(), flags, limits.into())
        })
    }

    /// The demo's Envoy, which takes HTTP on `addr`.
    pub fn envoy(binary: &Path, weirgate: &Self) -> anyhow::Result<Self> {
        let binary = binary.canonicalize().context("Envoy is missing; scripts/test installs it")?;
        Self::start(&binary, LOAD_CORE, |addr, _| {
            let socket = |addr: SocketAddr| format!("{}, port_value: {}", addr.ip(), addr.port());
            let config = include_str!("../../../deploy/compose/envoy.yaml")
                .replace("0.0.0.0, port_value: 10000", &socket(addr))
                .replace("weirgate, port_value: 8081", &socket(weirgate.addr))
                .replace("domain: demo", "domain: default\n              failure_mode_deny: true")
                .replace("timeout: 0.1s", "timeout: 5s")
                .replace("@weirgate-demo-backend", "backend.socket");
            (String::new(), format!("--disable-hot-restart --concurrency 1 --log-level error -c {CONFIG}"), config)
        })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn resident_bytes(&self) -> anyhow::Result<f64> {
        let sizes = fs::read_to_string(format!("/proc/{}/statm", self.pid()))?;
        Ok(sizes.split(' ').nth(1).unwrap_or_default().parse::<f64>()? * rustix::param::page_size() as f64)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
