//! Starting the code interpreter's server, and telling it which sandbox it is in.
//!
//! It runs in the bake, before there is a sandbox, and guest-init gives a sandbox's variables only to new commands. So
//! one command is run in each new guest, and hands its own to the server. After a cold boot that also starts the server.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Program, Reply, Request};
use mayfly_types::{INTERPRETER_TEMPLATE, ProcessId, Sandbox};

use crate::machine::plan::Machine;

const PROGRAM: &str = "/usr/local/bin/mayfly-interpreter";
/// A template that is built on the interpreter's inherits this variable, and so gets the same treatment.
pub const MARK: &str = "MAYFLY_INTERPRETER";
/// Its imports take most of a minute under emulation, and several on a loaded host.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_COMPLAINT_BYTES: usize = 4096;

/// Returns once the server is ready.
pub async fn start(machine: &Machine) -> Result<()> {
    let run = async {
        let command = Command { user: Some("user".into()), ..Command::new(Program::Argv(vec![PROGRAM.into()])) };
        let start = Request::Start { id: ProcessId::generate().to_string(), command, attach: true };
        let guest = machine.channel.guest().await?;
        let mut said = Vec::new();
        let (_sender, mut call) = guest.open(&start).await?;
        loop {
            match call.next().await? {
                Frame::Bytes(_, bytes) => said.extend(bytes.iter().take(MAX_COMPLAINT_BYTES - said.len())),
                Frame::Message(Reply::Exited(exit)) => {
                    ensure!(exit.code == 0, "it exited with {}: {:?}", exit.code, String::from_utf8_lossy(&said));
                    return Ok(());
                }
                Frame::Message(_) => {}
                Frame::End => anyhow::bail!("guest-init did not say how it ended"),
            }
        }
    };
    let outcome = tokio::time::timeout(TIMEOUT, run).await.with_context(|| format!("it took over {TIMEOUT:?}"));
    outcome.and_then(|outcome| outcome).context("cannot start the code interpreter")
}

/// For a guest that has just taken its identity. A failure does not fail the create, or a snapshot whose interpreter is
/// broken could never be opened. The server refuses to run code until it has been told.
pub async fn introduce(machine: &Machine, sandbox: &Sandbox, env: &BTreeMap<String, String>) {
    let is_built_in = sandbox.template == INTERPRETER_TEMPLATE && sandbox.template_digest.is_none();
    if (is_built_in || env.get(MARK).is_some_and(|value| value == "1"))
        && let Err(error) = start(machine).await
    {
        tracing::warn!("{:.5000}", format!("{error:#}"));
    }
}
