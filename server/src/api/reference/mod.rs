//! envoyproxy/ratelimit's answers, endpoints and statistics.
