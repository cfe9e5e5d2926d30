//! Whether Redis counts as down for one worker.

use std::sync::atomic::{AtomicU8, Ordering};

use metrics::{Gauge, gauge};

use super::LANES;

/// It is open while every lane's last attempt to connect has failed. Calls then fail at once, and the lanes keep trying.
///
/// A lane reconnects after any error or timeout, so one slow script or one stall of this process does not open it.
pub struct Breaker {
    /// A bit for each lane.
    failed: AtomicU8,
    up: Gauge,
}

const ALL_FAILED: u8 = (1 << LANES) - 1;

impl Breaker {
    pub fn new() -> Self {
        let up = gauge!(description: "Whether Redis is answering and takes writes.", "weirgate_store_up");
        Self { failed: AtomicU8::new(0), up }
    }

    pub fn is_open(&self) -> bool {
        self.failed.load(Ordering::Relaxed) == ALL_FAILED
    }

    pub fn connected(&self, lane: usize) {
        self.up.set(1);
        if self.failed.fetch_and(!(1 << lane), Ordering::Relaxed) == ALL_FAILED {
            tracing::info!("Redis is back");
        }
    }

    pub fn failed(&self, lane: usize, error: &anyhow::Error) {
        if self.failed.fetch_or(1 << lane, Ordering::Relaxed) != ALL_FAILED && self.is_open() {
            self.up.set(0);
            tracing::error!(error = format!("{error:#}"), "Redis is unavailable; on_store_failure applies");
        }
    }
}
