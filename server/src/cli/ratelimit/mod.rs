//! `weirgate ratelimit`.

use std::process::ExitCode;

pub fn run() -> anyhow::Result<ExitCode> {
    anyhow::bail!("this build does not have the ratelimit command")
}
