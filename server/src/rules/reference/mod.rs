//! Rules in envoyproxy/ratelimit's format.
