//! Reloads the rules. It polls their content, which survives every way of replacing a file.

use std::{
    io,
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use metrics::{counter, gauge};

use crate::{
    engine::Shared,
    rules::{RuleSet, Source, read_sources},
};

const POLL_INTERVAL: Duration = Duration::from_millis(125);
/// A change counts once it has stood this long, so that a file is not read half written.
const SETTLE_TIME: Duration = Duration::from_millis(500);

/// On a thread of its own, since compiling large rules would hold up new connections.
pub fn spawn(path: PathBuf, loaded: Vec<Source>, shared: Arc<Shared>) -> io::Result<()> {
    let [applied, refused] = ["ok", "error"].map(|result| {
        counter!(description: "Changes to the rules, applied or refused.", "weirgate_reloads_total", "result" => result)
    });
    let is_current = gauge!(description: "1 if the rules on disk are those in force.", "weirgate_rules_current");
    is_current.set(1);
    let watch = move || {
        let (mut seen, mut changed_at) = (Ok(loaded), None);
        loop {
            thread::sleep(POLL_INTERVAL);
            let read = read_sources(&path);
            if read != seen {
                (seen, changed_at) = (read, Some(Instant::now()));
            }
            if changed_at.take_if(|at| at.elapsed() >= SETTLE_TIME).is_none() {
                continue;
            }
            match seen.as_deref().map_err(Clone::clone).and_then(RuleSet::compile) {
                Ok(rules) => {
                    tracing::info!(rules = rules.rule_count(), "rules reloaded");
                    shared.set_rules(rules);
                    is_current.set(1);
                    applied.increment(1);
                }
                Err(error) => {
                    tracing::error!(%error, "rules not reloaded; the last good ones stay in force");
                    is_current.set(0);
                    refused.increment(1);
                }
            }
        }
    };
    thread::Builder::new().name("reload".into()).spawn(watch).map(drop)
}
