//! Steady calls in the background.
