//! The JSON calls and forward auth.
