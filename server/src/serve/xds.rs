//! Rules over xDS.
