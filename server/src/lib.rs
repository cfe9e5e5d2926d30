//! Weirgate, a rate-limit decision service.
//!
//! A call flows one way: [`api`] hands it to [`engine`], which asks [`rules`] for its checks and [`store`] for their
//! states. Both rest on [`limit`]. [`serve`] and [`cli`] wire them to sockets and flags. Nothing imports upward.

pub mod api;
pub mod cli;
pub mod engine;
pub mod limit;
pub mod rules;
pub mod serve;
pub mod store;
