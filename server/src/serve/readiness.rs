//! Whether the server should be sent calls, as `/readyz` and gRPC health tell it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::Notify;

/// Ready by default. Its clones are the same switch.
#[derive(Clone, Default)]
pub struct Readiness(Arc<State>);

#[derive(Default)]
struct State {
    is_held_back: AtomicBool,
    is_stopping: AtomicBool,
    changed: Notify,
}

impl Readiness {
    /// A server that is stopping stays unready, whatever is set here.
    pub fn set(&self, is_ready: bool) {
        self.0.is_held_back.store(!is_ready, Relaxed);
        self.0.changed.notify_one();
    }

    pub fn is_ready(&self) -> bool {
        !self.0.is_held_back.load(Relaxed) && !self.0.is_stopping.load(Relaxed)
    }

    pub(super) fn stop(&self) {
        self.0.is_stopping.store(true, Relaxed);
        self.0.changed.notify_one();
    }

    /// For one waiter.
    pub(super) async fn changed_from(&self, was_ready: bool) {
        while self.is_ready() == was_ready {
            self.0.changed.notified().await;
        }
    }
}
