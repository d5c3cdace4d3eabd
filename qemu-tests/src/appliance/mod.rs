//! The rig for the appliance: servers under OVMF that boot the real image, and a network to put them on.

mod disk;
mod lab;
mod login;
mod server;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

pub use disk::{Bus, Disk, Fault};
pub use lab::{Lab, Netboot};
pub use login::Login;
pub use server::{Server, has_kvm};

/// A script of the checkout.
pub fn script(path: &str) -> Command {
    Command::new(PathBuf::from(env!("CARGO_MANIFEST_DIR")).with_file_name(path))
}

/// A file among the image's tools, which have the firmware.
pub fn tool_file(path: &str) -> PathBuf {
    let tools = std::env::var_os("MAYFLY_TOOLS").expect("MAYFLY_TOOLS is not set: run this through ./dev");
    PathBuf::from(tools).join("root").join(path)
}

/// An admin key, and the line of a configuration that admits it.
pub fn new_key() -> (String, String) {
    let output = crate::succeeded(Command::new(crate::program("mayfly")).args(["host", "new-key", "--json"]));
    let made: serde_json::Value = serde_json::from_str(&output).unwrap();
    (made["key"].as_str().unwrap().into(), format!("admin_key_sha256 = {}\n", made["admin_key_sha256"]))
}

/// A process that is killed when this is dropped, or when the thread that started it ends.
pub struct Owned(pub Child);

impl Owned {
    pub fn start(command: &mut Command) -> Self {
        // SAFETY: makes one system call.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?)) };
        Self(command.spawn().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program())))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
