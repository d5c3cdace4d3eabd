//! Finding and running programs.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// The path of one of the workspace's programs, of the same profile as the caller.
pub fn program(name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap();
    // A benchmark is beside the programs, and a test is one directory below them.
    let directories = own.ancestors().skip(1).take(2);
    let found = directories.map(|directory| directory.join(name)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{name} has not been built: run this through ./dev"))
}

/// Runs a command that must succeed, and gives its output.
#[track_caller]
pub fn succeeded(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A process that is killed when this is dropped, or when the thread that started it ends.
pub struct Owned(pub Child);

impl Owned {
    pub fn start(command: &mut Command) -> Self {
        // SAFETY: makes one system call.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program())))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
