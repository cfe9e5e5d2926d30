//! What an operator asks of the rules: why each one applies or not, and which counters are a caller's.

mod callers;
mod reasons;

pub use callers::Attributes;
