//! A child process that ends with its test.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::wait_for;

pub struct Process {
    child: Child,
    folder: TempDir,
}

impl Process {
    /// It runs in `folder`.
    pub fn start(command: &mut Command, folder: TempDir) -> Self {
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| File::create(folder.path().join(name)).unwrap());
        let child = command.current_dir(&folder).stdout(stdout).stderr(stderr).spawn().unwrap_or_else(|error| {
            panic!("cannot start {:?}: {error}; scripts/test installs what the tests need", command.get_program())
        });
        Self { child, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.child.try_wait().unwrap())
    }

    /// Waits until `probe` finds something, or returns the process's output if it exits first.
    pub fn wait_for_start<T>(&mut self, probe: impl Fn(&Self) -> Option<T>) -> Result<T, String> {
        wait_for("the process to start", || match self.child.try_wait().unwrap() {
            Some(_) => Some(Err(self.read("stdout") + &self.read("stderr"))),
            None => probe(self).map(Ok),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
