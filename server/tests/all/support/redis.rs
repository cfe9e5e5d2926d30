//! A private `redis-server`.

use std::{net::TcpListener, process::Command};

use redis::FromRedisValue;

use super::process::Process;

pub struct Redis {
    pub process: Process,
    pub port: u16,
}

pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Redis {
    /// Another test may take a free port first, so it tries a few.
    pub fn start() -> Self {
        (0..4).find_map(|_| Self::start_on(free_port()).ok()).unwrap_or_else(|| Self::start_on(free_port()).unwrap())
    }

    pub fn start_on(port: u16) -> Result<Self, String> {
        let mut command = Command::new("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--unixsocket", "socket", "--port", &port.to_string()]);
        let mut process = Process::start(&mut command, tempfile::tempdir().unwrap());
        process
            .wait_for_start(|process| process.read("stdout").contains("Ready to accept connections").then_some(()))?;
        Ok(Self { process, port })
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn run<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection).unwrap()
    }

    /// The counters' keys, not the heartbeat's or the overrides'.
    pub fn keys(&self) -> Vec<String> {
        let mut keys: Vec<String> = self.run(&["KEYS", "*"]);
        keys.retain(|key| !key.ends_with("instances") && !key.ends_with("overrides"));
        keys.sort();
        keys
    }

    /// Every key with its value and its expiry in milliseconds.
    pub fn snapshot(&self) -> Vec<(String, Vec<u8>, i64)> {
        let entry = |key: String| (key.clone(), self.run(&["DUMP", &key]), self.run(&["PEXPIRETIME", &key]));
        self.keys().into_iter().map(entry).collect()
    }

    pub fn calls_of(&self, command: &str) -> u64 {
        let stats: String = self.run(&["INFO", "commandstats"]);
        let calls = stats.split_once(&format!("cmdstat_{command}:calls=")).and_then(|(_, rest)| rest.split(',').next());
        calls.map_or(0, |calls| calls.parse().unwrap())
    }
}
