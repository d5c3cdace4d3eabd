//! Starts the code interpreter's server, and tells it which sandbox it is in.
//!
//! The server runs in the bake, before there is a sandbox, and guest-init gives a sandbox's variables only to new
//! commands. So one command is run in each new guest, and hands its own variables to the server. After a cold boot
//! that command also starts the server.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Program, Reply, Request};
use mayfly_types::{INTERPRETER_TEMPLATE, ProcessId, Sandbox};

use crate::machine::running::Machine;

const PROGRAM: &str = "/usr/local/bin/mayfly-interpreter";
/// A template that is built on the interpreter's inherits this variable, and so gets the same treatment.
pub const MARK: &str = "MAYFLY_INTERPRETER";
/// The server's imports take most of a minute under emulation, and several on a loaded host.
const START_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_OUTPUT_BYTES: usize = 4096;

/// Starts the server, and returns once it is ready.
pub async fn start(machine: &Machine) -> Result<()> {
    let outcome = match tokio::time::timeout(START_TIMEOUT, run(machine)).await {
        Ok(outcome) => outcome,
        Err(elapsed) => Err(elapsed).context(format!("it took over {START_TIMEOUT:?}")),
    };
    outcome.context("cannot start the code interpreter")
}

async fn run(machine: &Machine) -> Result<()> {
    let command = Command { user: Some("user".into()), ..Command::new(Program::Argv(vec![PROGRAM.into()])) };
    let start = Request::Start { id: ProcessId::generate().to_string(), command, attach: true };
    let guest = machine.channel.guest().await?;
    let (_sender, mut call) = guest.open(&start).await?;

    let mut output = Vec::new();
    loop {
        match call.next().await? {
            Frame::Bytes(_, bytes) => output.extend(bytes.iter().take(MAX_OUTPUT_BYTES - output.len())),
            Frame::Message(Reply::Exited(exit)) => {
                ensure!(exit.code == 0, "it exited with {}: {:?}", exit.code, String::from_utf8_lossy(&output));
                return Ok(());
            }
            Frame::Message(_) => {}
            Frame::End => bail!("guest-init did not say how it ended"),
        }
    }
}

/// Gives the server the variables of a guest that has just taken its identity, if the guest has the interpreter.
///
/// A failure does not fail the create, or a snapshot whose interpreter is broken could never be opened. The server
/// refuses to run code until it has been told.
pub(super) async fn introduce(machine: &Machine, sandbox: &Sandbox, env: &BTreeMap<String, String>) {
    let is_built_in = sandbox.template == INTERPRETER_TEMPLATE && sandbox.template_digest.is_none();
    let is_derived = env.get(MARK).is_some_and(|value| value == "1");
    if !is_built_in && !is_derived {
        return;
    }
    if let Err(error) = start(machine).await {
        tracing::warn!("{:.5000}", format!("{error:#}"));
    }
}
