//! Listeners: TLS, limits, rollouts and odd peers.
