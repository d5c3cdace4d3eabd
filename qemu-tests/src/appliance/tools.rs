//! The scripts, firmware and keys with which an appliance is set up.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::process::{program, succeeded};

/// A command that runs a script of the checkout.
pub fn script(path: &str) -> Command {
    Command::new(PathBuf::from(env!("CARGO_MANIFEST_DIR")).with_file_name(path))
}

/// The path of a file among the image's tools, which have the firmware.
pub fn tool_file(path: &str) -> PathBuf {
    let tools = std::env::var_os("MAYFLY_TOOLS").expect("MAYFLY_TOOLS is not set: run this through ./dev");
    PathBuf::from(tools).join("root").join(path)
}

/// An admin key for an appliance.
pub struct AdminKey {
    pub key: String,
    /// The line of a configuration that admits the key.
    pub config_line: String,
}

impl AdminKey {
    pub fn generate() -> Self {
        let output = succeeded(Command::new(program("mayfly")).args(["host", "new-key", "--json"]));
        let made: Value = serde_json::from_str(&output).unwrap();
        Self {
            key: made["key"].as_str().unwrap().into(),
            config_line: format!("admin_key_sha256 = {}\n", made["admin_key_sha256"]),
        }
    }
}
