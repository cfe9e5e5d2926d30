//! How many instances share this Redis, so that each knows its share of a quota when Redis fails.

use std::{sync::atomic::Ordering, time::Duration};

use metrics::gauge;
use redis::cmd;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Control, RedisAddress};

const KEY: &str = "wg1:{00}:instances";
const INTERVAL: Duration = Duration::from_secs(1);
/// An instance that dies is counted for this long.
const LAPSE: Duration = Duration::from_secs(5);
/// A dead Redis must not hold up the exit.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(250);

/// One for each process. It beats until it is dropped.
pub struct Heartbeat {
    control: Control,
    name: String,
    beating: AbortOnDropHandle<()>,
}

impl Heartbeat {
    /// The stores that are made from clones of `address` see its count.
    pub fn start(address: &RedisAddress) -> Self {
        let (control, name) = (Control::new(address), uuid::Uuid::new_v4().simple().to_string());
        let mut beat = cmd("EVAL");
        beat.arg(include_str!("heartbeat.lua")).arg(1).arg(KEY).arg(&name).arg(LAPSE.as_millis() as u64);
        let (link, instances) = (control.clone(), address.instances.clone());
        let gauge = gauge!(description: "Instances that share this Redis, as last known.", "weirgate_instances");
        gauge.set(1);
        let beating = tokio::spawn(async move {
            let mut doubtful_until = Instant::now();
            loop {
                match link.query::<u64>(&beat).await {
                    // After an outage the others may not be back yet, so for a while the count can only rise.
                    Ok(count) if Instant::now() < doubtful_until => _ = instances.fetch_max(count, Ordering::Relaxed),
                    Ok(count) => instances.store(count.max(1), Ordering::Relaxed),
                    Err(error) => {
                        tracing::debug!(error = format!("{error:#}"), "a heartbeat failed");
                        doubtful_until = Instant::now() + LAPSE;
                    }
                }
                gauge.set(instances.load(Ordering::Relaxed) as f64);
                sleep(INTERVAL).await;
            }
        });
        Self { control, name, beating: AbortOnDropHandle::new(beating) }
    }

    /// Has the other instances stop counting this one now, not when its last beat lapses.
    pub async fn leave(self) {
        drop(self.beating);
        let _ = timeout(LEAVE_TIMEOUT, self.control.query::<()>(cmd("ZREM").arg(KEY).arg(self.name))).await;
    }
}
