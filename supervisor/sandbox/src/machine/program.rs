//! Runs the supervisor's own programs in a guest that is no sandbox yet.

use anyhow::{Result, ensure};
use mayfly_protocol::frame::Frame;
use mayfly_protocol::{Command, Program, Reply, Request};
use mayfly_types::ProcessId;

use crate::machine::running::Machine;

impl Machine {
    /// Runs a program to its end, and fails unless it succeeds. The caller must bound the wait.
    pub async fn run_program(&self, program: Program) -> Result<()> {
        let id = ProcessId::generate().to_string();
        let start = Request::Start { id, command: Command::new(program), attach: true };
        let guest = self.channel.guest().await?;
        let (_sender, mut call) = guest.open(&start).await?;
        loop {
            if let Frame::Message(Reply::Exited(exit)) = call.next().await? {
                ensure!(exit.code == 0, "a command in the guest exited with {}", exit.code);
                return Ok(());
            }
        }
    }
}
