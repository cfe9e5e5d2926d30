//! A rate-limiting layer for axum, hyper and tonic servers that asks Weirgate.
