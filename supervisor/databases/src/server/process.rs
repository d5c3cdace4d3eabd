//! Starts and stops PostgreSQL in a database's sandbox, and follows what it logs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use mayfly_sandbox::{InternalSandbox, Output, OutputEvent, Tunnel, as_root};
use mayfly_types::{Code, DATABASE_PORT, Error, Exec, Result, WriteFile};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::model::settings::Settings;
use crate::server::log::Log;

/// Where the guest has the database's volume.
pub const VOLUME_PATH: &str = "/var/lib/postgresql";
const PROGRAM: &str = "/usr/local/bin/mayfly-postgresql";
const USER: &str = "postgres";
const READY_LINE: &str = "database system is ready to accept connections";
/// How much of the end of a failed program's output an error shows.
const SHOWN_BYTES: usize = 2000;
const FOLLOW_RETRY: Duration = Duration::from_secs(1);

/// A PostgreSQL that has been ready for connections. Dropping this does not end its sandbox.
pub struct Server {
    pub sandbox: Arc<InternalSandbox>,
    /// This fires once PostgreSQL has exited, or its sandbox has ended.
    ended: CancellationToken,
    _follower: AbortOnDropHandle<()>,
}

fn command(name: &str, arguments: Vec<String>) -> Exec {
    let argv = [PROGRAM.to_owned(), name.to_owned()].into_iter().chain(arguments);
    Exec { user: Some(USER.into()), ..as_root(argv) }
}

/// Reads the server's output until it says that it is ready. Its recovery may take any time.
async fn until_ready(output: &mut Output, log: &Log) -> Result<()> {
    let mut recent = Vec::new();
    loop {
        match output.next().await? {
            OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes) => {
                log.add(&bytes);
                recent.extend(bytes);
            }
            OutputEvent::Gap => {}
            OutputEvent::Exit(_) => {
                let said = String::from_utf8_lossy(&recent);
                return Err(Code::CreateFailed.with(format!("PostgreSQL did not start: {}", said.trim())));
            }
        }
        if String::from_utf8_lossy(&recent).contains(READY_LINE) {
            return Ok(());
        }
        recent.drain(..recent.len().saturating_sub(SHOWN_BYTES));
    }
}

/// Logs the server's output until it exits. A call breaks off when the guest is stalled, and the server does not.
async fn follow(sandbox: &InternalSandbox, mut output: Output, log: &Log) {
    loop {
        match output.next().await {
            Ok(OutputEvent::Stdout(bytes) | OutputEvent::Stderr(bytes)) => log.add(&bytes),
            Ok(OutputEvent::Gap) => {}
            Ok(OutputEvent::Exit(_)) => return,
            Err(_) => loop {
                tokio::time::sleep(FOLLOW_RETRY).await;
                match sandbox.follow_again(&output).await {
                    Ok(again) => break output = again,
                    Err(error) if error.code == Code::NotFound => return,
                    Err(error) => tracing::debug!("cannot follow a database's log: {error}"),
                }
            },
        }
    }
}

impl Server {
    pub async fn start(sandbox: InternalSandbox, settings: &Settings, log: Arc<Log>) -> Result<Self> {
        let mut output = sandbox.start(command("serve", settings.server_options()), None).await?;
        until_ready(&mut output, &log).await?;

        let sandbox = Arc::new(sandbox);
        let ended = CancellationToken::new();
        let followed = sandbox.clone();
        let fires_on_drop = ended.clone().drop_guard();
        let follower = tokio::spawn(async move {
            let _fires_on_drop = fires_on_drop;
            tokio::select! {
                () = follow(&followed, output, &log) => {}
                error = followed.ended() => log.add(format!("{error}\n").as_bytes()),
            }
        });
        Ok(Self { sandbox, ended, _follower: AbortOnDropHandle::new(follower) })
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub async fn ended(&self) {
        self.ended.cancelled().await;
    }

    pub async fn connect(&self) -> Result<Tunnel> {
        self.sandbox.connect(DATABASE_PORT).await
    }

    /// Ends every session, and waits until PostgreSQL has written all that it holds.
    pub async fn shut_down(&self) -> Result<()> {
        self.sandbox.answer("stop PostgreSQL", command("stop", Vec::new())).await?;
        self.ended().await;
        Ok(())
    }

    /// Puts a script or a dump on the volume, in the place of any that is there.
    pub async fn receive_seed(&self, contents: impl Stream<Item = Result<Bytes>>) -> Result<()> {
        let path = format!("{VOLUME_PATH}/seed");
        let target = WriteFile { path, mode: Some("600".into()), user: Some(USER.into()), modified_at: None };
        self.sandbox.write_stream(target, contents).await
    }

    /// Runs the seed that has been received, and removes it.
    pub async fn load_seed(&self) -> Result<()> {
        let ends = self.sandbox.capture(command("seed", Vec::new()), None, SHOWN_BYTES).await?;
        if ends.exit.exit_code != 0 {
            return Err(Error::invalid(format!("the seed failed: {}", String::from_utf8_lossy(&ends.bytes).trim())));
        }
        Ok(())
    }
}
