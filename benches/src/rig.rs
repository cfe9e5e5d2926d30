//! Starts servers on loopback, each pinned to a core, and stops them again.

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

/// The server under test has this core to itself.
const SERVER_CORE: usize = 0;
/// Redis and the load share this one.
pub const LOAD_CORE: usize = 1;

pub struct Server {
    pub addr: SocketAddr,
    child: Child,
    _folder: TempDir,
}

fn free_addr() -> anyhow::Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

impl Server {
    /// It runs in a new folder, where `config.yaml` holds `config`.
    fn start(program: &Path, flags: &str, config: &str, addr: SocketAddr, core: usize) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("config.yaml"), config)?;
        let mut command = Command::new("taskset");
        command.args(["-c", &core.to_string()]).arg(program).args(flags.split_whitespace());
        let child = command.current_dir(&folder).stdout(Stdio::null()).spawn().context("cannot run taskset")?;
        let mut server = Self { addr, child, _folder: folder };
        let deadline = Instant::now() + Duration::from_secs(30);
        while TcpStream::connect(addr).is_err() {
            ensure!(
                server.child.try_wait()?.is_none() && Instant::now() < deadline,
                "{} did not start",
                program.display()
            );
            thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    pub fn redis() -> anyhow::Result<Self> {
        let addr = free_addr()?;
        let config = format!("bind 127.0.0.1\nport {}\nsave \"\"\n", addr.port());
        Self::start(Path::new("redis-server"), "config.yaml", &config, addr, LOAD_CORE)
    }

    pub fn weirgate(binary: &Path, rules: &str, redis: Option<&Self>) -> anyhow::Result<Self> {
        let addr = free_addr()?;
        let store = redis.map(|redis| format!("--redis {}", redis.url())).unwrap_or_default();
        let flags =
            format!("serve --config config.yaml --grpc-addr {addr} --http-addr 127.0.0.1:0 --log-level warn {store}");
        Self::start(&binary.canonicalize().context("build Weirgate first")?, &flags, rules, addr, SERVER_CORE)
    }

    pub fn limitador(binary: &Path, limits: &str, redis: Option<&Self>) -> anyhow::Result<Self> {
        let addr = free_addr()?;
        let store = redis.map_or("memory --cache 1000000".to_owned(), |redis| format!("redis {}", redis.url()));
        let flags =
            format!("-b 127.0.0.1 -p {} -B 127.0.0.1 -P {} config.yaml {store}", addr.port(), free_addr()?.port());
        Self::start(&binary.canonicalize()?, &flags, limits, addr, SERVER_CORE)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.addr)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
