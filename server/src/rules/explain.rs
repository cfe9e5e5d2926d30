//! Why each rule does or does not apply to a call.
