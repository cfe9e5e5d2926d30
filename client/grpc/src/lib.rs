//! A client for the Weirgate rate-limit service.
