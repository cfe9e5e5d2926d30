//! Every integration test, in one binary so that it links once.

mod behaviour;
mod cli;
mod docs;
mod envoy_proxy;
mod grpc;
mod lua_equals_rust;
mod matching;
mod memory_store;
mod outage;
mod redis_store;
mod reload;
mod rules_files;
mod support;
