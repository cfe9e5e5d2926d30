//! Run-time overrides.
