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
        kill_process(self.id(), signal).unwrap();
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn resident_bytes(&self) -> u64 {
        self.size("VmRSS:")
    }

    /// The most that was ever resident.
    pub fn peak_bytes(&self) -> u64 {
        self.size("VmHWM:")
    }

    /// A size from the kernel's status page for the process.
    pub fn size(&self, label: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_whitespace().skip_while(|word| *word != label).nth(1).unwrap().parse::<u64>().unwrap() << 10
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
