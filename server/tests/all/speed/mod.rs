//! The shortcuts that keep calls off Redis, and batches.

mod batch;
