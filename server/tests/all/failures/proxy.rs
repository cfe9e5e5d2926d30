//! A stable address in front of Redis.

use std::{
    io,
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::support::{redis::Redis, requests::ms, wait_until, world::runtime};

#[derive(Default)]
struct Controls {
    port: AtomicU16,
    cuts_to_make: AtomicUsize,
    delay_millis: AtomicU16,
}

/// When Redis closes a connection, the proxy leaves the client's open, and silent.
pub struct Proxy {
    pub url: String,
    controls: Arc<Controls>,
    _running: DropGuard,
}

impl Proxy {
    pub fn to(redis: &Redis) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (url, stopped) = (format!("redis://{}", listener.local_addr().unwrap()), CancellationToken::new());
        let this = Self { url, controls: Arc::default(), _running: stopped.clone().drop_guard() };
        this.point_to(redis);
        let controls = this.controls.clone();
        let accept = async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            loop {
                tokio::spawn(relay(listener.accept().await.unwrap().0, controls.clone()));
            }
        };
        thread::spawn(move || runtime().block_on(stopped.run_until_cancelled(accept)));
        this
    }

    /// Connections that are open stay where they are.
    pub fn point_to(&self, redis: &Redis) {
        self.controls.port.store(redis.port, SeqCst);
    }

    pub fn delay_replies(&self, millis: u16) {
        self.controls.delay_millis.store(millis, SeqCst);
    }

    /// Closes a connection halfway through a reply of the script, so many times.
    pub fn cut_replies(&self, count: usize) {
        self.controls.cuts_to_make.store(count, SeqCst);
        wait_until("replies to be cut", || self.controls.cuts_to_make.load(SeqCst) == 0);
    }
}

async fn relay(mut client: TcpStream, controls: Arc<Controls>) -> io::Result<()> {
    let mut redis = TcpStream::connect(("127.0.0.1", controls.port.load(SeqCst))).await?;
    let (mut request, mut reply, mut is_connected) = ([0; 16384], [0; 16384], true);
    loop {
        tokio::select! {
            read = client.read(&mut request) => match read? {
                0 => return Ok(()),
                length => _ = redis.write_all(&request[..length]).await,
            },
            read = redis.read(&mut reply), if is_connected => {
                let reply = &reply[..read.unwrap_or(0)];
                is_connected = !reply.is_empty();
                // The only other strings are the script's hash, and its reply to no calls.
                let has_readings = reply.starts_with(b"$") && reply.len() > 50;
                if has_readings && controls.cuts_to_make.fetch_update(SeqCst, SeqCst, |cuts| cuts.checked_sub(1)).is_ok() {
                    return client.write_all(&reply[..reply.len() / 2]).await;
                }
                if let millis @ 1.. = controls.delay_millis.load(SeqCst) {
                    tokio::time::sleep(ms(millis.into())).await;
                }
                client.write_all(reply).await?;
            }
        }
    }
}
