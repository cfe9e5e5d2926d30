//! `weirgate.v1.Admin`.
