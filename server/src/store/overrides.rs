//! Where run-time overrides are kept.
