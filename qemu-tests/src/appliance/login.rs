//! An operator of one appliance, who knows what its console shows.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::client::api::Api;
use crate::support::process::{program, succeeded};
use crate::support::text::assert_contains;

/// What it takes to call one appliance.
#[derive(Clone)]
pub struct Login {
    pub url: String,
    pub key: String,
    pub fingerprint: String,
    /// Where the CLI runs.
    pub home: PathBuf,
}

impl Login {
    /// The CLI, pointed at the appliance, with no key and no fingerprint.
    pub fn bare_cli(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(program("mayfly"));
        command.args(arguments).env_clear().env("HOME", &self.home).current_dir(&self.home).stdin(Stdio::null());
        command.env("MAYFLY_URL", &self.url);
        command
    }

    /// The CLI, pointed at the appliance, with its key and fingerprint.
    pub fn cli(&self, arguments: &[&str]) -> Command {
        let mut command = self.bare_cli(arguments);
        command.env("MAYFLY_API_KEY", &self.key).env("MAYFLY_FINGERPRINT", &self.fingerprint);
        command
    }

    /// Runs the CLI, which must succeed, and gives its output.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> String {
        succeeded(&mut self.cli(arguments)).trim_end().into()
    }

    /// Runs the CLI, which must fail and name this cause.
    #[track_caller]
    pub fn refused(&self, arguments: &[&str], cause: &str) {
        let output = self.cli(arguments).output().unwrap();
        assert!(!output.status.success(), "{arguments:?}: {output:?}");
        assert_contains(&String::from_utf8_lossy(&output.stderr), cause);
    }

    /// Writes a file for the CLI to read, and gives its name back.
    pub fn file<'a>(&self, name: &'a str, text: &str) -> &'a str {
        std::fs::write(self.home.join(name), text).unwrap();
        name
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run(&["host", "status", "--json"])).unwrap()
    }

    /// A client that trusts the appliance's exported authority, as an SDK would.
    #[track_caller]
    pub fn api(&self) -> Api {
        let authority = self.run(&["host", "ca"]);
        Api::at(&self.url, &self.key, Some(authority.as_bytes()))
    }

    /// The names of the templates that the host has.
    #[track_caller]
    pub fn templates(&self) -> Vec<String> {
        let listed = self.api().list("/v1/templates");
        listed.iter().map(|template| template["name"].as_str().unwrap().into()).collect()
    }

    /// Creates, uses and destroys a sandbox, and gives its receipt.
    #[track_caller]
    pub fn assert_serves(&self) -> Value {
        let sandbox = self.api().create(json!({}));
        assert_eq!(sandbox.sh("echo $((6 * 7))"), "42");
        let receipt = sandbox.destroy();
        assert_contains(&self.run(&["audit"]), "Clean");
        receipt
    }
}
