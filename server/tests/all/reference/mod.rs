//! Standing in for envoyproxy/ratelimit, "the reference".

mod answers;
mod files;
mod matching;
mod native_calls;
mod script;
mod statistics;
