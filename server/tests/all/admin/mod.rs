//! The admin API and its commands.
