//! Finds a caller's address behind trusted proxies.
