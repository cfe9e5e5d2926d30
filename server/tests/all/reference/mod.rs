//! Standing in for envoyproxy/ratelimit.
