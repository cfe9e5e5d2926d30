//! The operator's commands.

mod flags;

pub use flags::AdminArgs;
