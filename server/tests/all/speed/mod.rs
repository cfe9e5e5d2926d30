//! The shortcuts that keep calls off Redis, and batches.

mod batch;
mod fleet;
mod flood;
mod leases;
