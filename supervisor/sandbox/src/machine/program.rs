//! Runs the supervisor's own programs in a guest that takes no calls yet.

use anyhow::{Result, bail, ensure};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Program, Reply, Request};
use mayfly_types::ProcessId;

use crate::machine::running::Machine;

/// How much of a failed command's output its error has.
const MAX_OUTPUT_BYTES: usize = 4096;

impl Machine {
    /// Runs a program as root. See [`Self::run_command`].
    pub async fn run_program(&self, program: Program) -> Result<()> {
        self.run_command(Command::new(program)).await
    }

    /// Runs a command to its end, and fails unless it succeeds. The caller must bound the wait.
    pub async fn run_command(&self, command: Command) -> Result<()> {
        let start = Request::Start { id: ProcessId::generate().to_string(), command, attach: true };
        let guest = self.channel.guest().await?;
        let (_sender, mut call) = guest.open(&start).await?;

        let mut output = Vec::new();
        loop {
            match call.next().await? {
                Frame::Bytes(_, bytes) => output.extend(bytes.iter().take(MAX_OUTPUT_BYTES - output.len())),
                Frame::Message(Reply::Exited(exit)) => {
                    let output = String::from_utf8_lossy(&output);
                    ensure!(exit.code == 0, "a command in the guest exited with {}: {output:?}", exit.code);
                    return Ok(());
                }
                Frame::Message(_) => {}
                Frame::End => bail!("guest-init did not say how a command ended"),
            }
        }
    }
}
