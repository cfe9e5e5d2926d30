//! A load generator for both gRPC APIs.

mod connection;
mod workload;

use std::{
    fs,
    net::SocketAddr,
    num::NonZero,
    time::{Duration, Instant},
};

use anyhow::{Context, ensure};
use clap::Parser;
use hdrhistogram::Histogram;
use rustix::event::{PollFd, poll};
use serde::Serialize;

use connection::Connection;
pub use workload::Api;
use workload::Workload;

const LONGEST_RUN: Duration = Duration::from_secs(600);
/// How long calls in flight at the end may take.
const GRACE: Duration = Duration::from_secs(6);

#[derive(Clone, Parser)]
pub struct Load {
    /// Servers on loopback.
    #[arg(long, value_delimiter = ',', default_value = "127.0.0.1:8081")]
    pub addr: Vec<SocketAddr>,
    #[arg(long, default_value = "4")]
    pub conns: NonZero<usize>,
    /// Calls in flight on each connection.
    #[arg(long, default_value = "32")]
    pub streams: NonZero<usize>,
    /// At most 600.
    #[arg(long, default_value = "5")]
    pub seconds: f64,
    /// Calls a second [default: flat out]. Latency is then timed from when each call was due.
    #[arg(long)]
    pub rate: Option<NonZero<u32>>,
    /// Processes whose CPU time for each decision to report.
    #[arg(long, value_delimiter = ',')]
    pub pids: Vec<u32>,
    #[command(flatten)]
    pub workload: Workload,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub per_second: f64,
    pub allowed: u64,
    pub denied: u64,
    pub errors: u64,
    pub p50_us: u64,
    pub p99_us: u64,
    pub p999_us: u64,
    pub cpu_us: Vec<f64>,
}

impl Load {
    pub fn run(&self) -> anyhow::Result<Report> {
        ensure!(self.addr.iter().all(|addr| addr.ip().is_loopback()), "--addr must be on loopback");
        let length = Duration::try_from_secs_f64(self.seconds)?.min(LONGEST_RUN);
        let (api, mut next_message) = (self.workload.api, self.workload.messages());
        let open = |&addr| Connection::open(addr, api.path()).with_context(|| format!("cannot connect to {addr}"));
        let mut connections =
            self.addr.iter().cycle().take(self.conns.get()).map(open).collect::<Result<Vec<_>, _>>()?;
        // Otherwise a paced run wakes up to 50 µs late.
        rustix::thread::set_current_timer_slack(NonZero::new(1))?;

        let (mut report, mut latency) = (Report::default(), Histogram::<u64>::new(3)?);
        let cpu_before = self.cpu_seconds()?;
        let (start, mut sent) = (Instant::now(), 0u32);
        loop {
            let now = Instant::now();
            let is_sending = now < start + length;
            if !is_sending && (connections.iter().all(|each| each.in_flight() == 0) || now > start + length + GRACE) {
                break;
            }
            let due = |sent| self.rate.map_or(now, |rate| start + Duration::from_secs(1) * sent / rate.get());
            while is_sending && due(sent) <= now {
                let mut in_turn = (0..connections.len()).map(|index| (index + sent as usize) % connections.len());
                let Some(index) = in_turn.find(|&index| connections[index].has_room(self.streams.get())) else { break };
                connections[index].send(next_message(), due(sent));
                sent += 1;
            }
            connections.iter_mut().try_for_each(Connection::flush)?;

            let is_paced = is_sending && due(sent) > now;
            let wait =
                if is_paced { due(sent).saturating_duration_since(Instant::now()) } else { Duration::from_millis(10) };
            let mut polled: Vec<PollFd> = connections.iter().map(Connection::poll_fd).collect();
            poll(&mut polled, Some(&wait.try_into()?))?;
            let ready: Vec<bool> = polled.iter().map(|fd| !fd.revents().is_empty()).collect();
            for (connection, _) in connections.iter_mut().zip(ready).filter(|(_, is_ready)| *is_ready) {
                connection.receive(|took, reply| {
                    // It fails only if the histogram cannot grow.
                    let _ = latency.record(took.as_micros() as u64);
                    *match reply.map(|reply| api.is_allowed(reply)) {
                        Some(true) => &mut report.allowed,
                        Some(false) => &mut report.denied,
                        None => &mut report.errors,
                    } += 1;
                })?;
            }
        }

        let decided = (report.allowed + report.denied) as f64;
        report.per_second = (decided / start.elapsed().as_secs_f64()).round();
        report.errors += connections.iter().map(|each| each.in_flight() as u64).sum::<u64>();
        [report.p50_us, report.p99_us, report.p999_us] =
            [0.5, 0.99, 0.999].map(|share| latency.value_at_quantile(share));
        let per_decision = |(after, before): (f64, f64)| ((after - before) * 1e8 / decided).round() / 100.0;
        report.cpu_us = self.cpu_seconds()?.into_iter().zip(cpu_before).map(per_decision).collect();
        Ok(report)
    }

    fn cpu_seconds(&self) -> anyhow::Result<Vec<f64>> {
        let of = |pid: &u32| {
            let stat = fs::read_to_string(format!("/proc/{pid}/stat")).with_context(|| format!("no process {pid}"))?;
            // User and system time are the 12th and 13th fields after the process's name.
            let ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11).take(2).map(str::parse::<f64>);
            Ok(ticks.sum::<Result<f64, _>>()? / rustix::param::clock_ticks_per_second() as f64)
        };
        self.pids.iter().map(of).collect()
    }
}
