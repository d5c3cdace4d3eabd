//! Running a command as if it were local: its input, output, signals and exit code pass through.

use std::io::{IsTerminal, stdin, stdout};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_types::{Attach, Chunk, Code, Encoding, Exit, Process, SendSignal, Signal};
use reqwest::Body;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::io::ReaderStream;

use crate::args::values::variable;
use crate::client::{CallResult, Client};
use crate::commands::sandbox::sandboxes;
use crate::commands::sandbox::sandboxes::Create;
use crate::ui::print::{self, Printer};
use crate::ui::terminal;

const LOGIN_SHELL: &str = r#"exec "${SHELL:-/bin/sh}" -l"#;

#[derive(Args)]
pub struct Options {
    /// USER or USER:GROUP [default: root]
    #[arg(short, long)]
    user: Option<String>,
    /// The working directory [default: the user's home]
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill the command and all its descendants after this long, and exit 124
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
}

#[derive(Args)]
pub struct CommandLine {
    /// Run it on a terminal
    #[arg(short, long)]
    tty: bool,
    /// A program and its arguments. A single word with spaces in it is a shell script
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<String>,
}

impl CommandLine {
    fn login_shell() -> Self {
        Self { tty: stdin().is_terminal() && stdout().is_terminal(), words: vec![LOGIN_SHELL.into()] }
    }

    fn request(self, Options { user, cwd, timeout }: Options) -> mayfly_types::Exec {
        let is_script = matches!(&self.words[..], [word] if word.contains(char::is_whitespace));
        let (cmd, argv) = if is_script { (self.words.into_iter().next(), None) } else { (None, Some(self.words)) };
        mayfly_types::Exec {
            cmd,
            argv,
            user,
            cwd,
            timeout_seconds: timeout,
            pty: self.tty.then(terminal::size),
            env: if self.tty { terminal::variables() } else { Default::default() },
            ..Default::default()
        }
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    sandbox: Create,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    command: CommandLine,
}

impl Run {
    pub async fn run(self, client: &Client) -> CallResult<u8> {
        let request = self.command.request(self.options);
        request.validate()?;
        let mut signals = Signals::catch()?;
        // Leaving a create makes the supervisor destroy its sandbox.
        let sandbox = tokio::select! {
            sandbox = self.sandbox.send(client) => sandbox?,
            number = signals.next() => return Ok(128 + number),
        };
        let outcome = interact(client, sandbox.id.as_str(), request, &mut signals).await;
        let destroyed = sandboxes::destroy(client, sandbox.id.as_str(), "keep").await;
        let destroyed = destroyed.and_then(|(_, survivors)| survivors.map_or(Ok(()), |error| Err(error.into())));
        if let (Err(error), Err(_)) = (&outcome, &destroyed) {
            print::error(&error);
        }
        destroyed.with_context(|| format!("sandbox {} is not confirmed destroyed", sandbox.id))?;
        outcome
    }
}

#[derive(Args)]
pub struct Exec {
    sandbox: String,
    /// A variable; NAME alone copies yours (repeatable)
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Start it in the background and print its id
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    command: CommandLine,
}

impl Exec {
    pub async fn run(self, client: &Client, out: Printer) -> CallResult<u8> {
        let mut request = self.command.request(self.options);
        request.env.extend(self.env);
        if !self.detach {
            return interact(client, &self.sandbox, request, &mut Signals::catch()?).await;
        }
        let process: Process = client.post(&["sandboxes", &self.sandbox, "processes"]).json(&request).fetch().await?;
        out.show(&process, |process| process.id.to_string())?;
        Ok(0)
    }
}

#[derive(Args)]
pub struct Shell {
    #[arg(conflicts_with_all = ["template", "cpu", "memory_mb", "disk_mb", "ttl", "max_lifetime", "env", "secret_env", "metadata", "no_network", "allow"])]
    sandbox: Option<String>,
    #[command(flatten)]
    new: Create,
    #[command(flatten)]
    options: Options,
}

impl Shell {
    pub async fn run(self, client: &Client) -> CallResult<u8> {
        let options = self.options;
        let command = CommandLine::login_shell();
        match self.sandbox {
            Some(sandbox) => interact(client, &sandbox, command.request(options), &mut Signals::catch()?).await,
            None => Run { sandbox: self.new, options, command }.run(client).await,
        }
    }
}

/// The signals that are passed on, by their numbers in the guest.
struct Signals(BoxStream<'static, u8>);

impl Signals {
    fn catch() -> Result<Self> {
        let kinds = [
            (SignalKind::hangup(), 1),
            (SignalKind::interrupt(), 2),
            (SignalKind::quit(), 3),
            (SignalKind::user_defined1(), 10),
            (SignalKind::user_defined2(), 12),
            (SignalKind::terminate(), 15),
        ];
        let mut streams = Vec::new();
        // Under `nohup`, a hang-up is not for the command either.
        // SAFETY: takes integers. If the signal was not ignored, a handler replaces this at once.
        let ignores_hangup = unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
        for (kind, number) in kinds.into_iter().skip(ignores_hangup.into()) {
            let mut caught = signal(kind)?;
            streams.push(stream::poll_fn(move |cx| caught.poll_recv(cx)).map(move |()| number));
        }
        Ok(Self(stream::select_all(streams).chain(stream::pending()).boxed()))
    }

    async fn next(&mut self) -> u8 {
        self.0.next().await.unwrap_or_default()
    }
}

async fn interact(
    client: &Client,
    sandbox: &str,
    request: mayfly_types::Exec,
    signals: &mut Signals,
) -> CallResult<u8> {
    let remote = tokio::select! {
        remote = Remote::start(client, sandbox, request) => remote?,
        number = signals.next() => return Ok(128 + number),
    };
    let outcome = remote.mirror(signals, true).await;
    // As a local command would die of SIGPIPE once nobody reads it.
    if outcome.as_ref().is_err_and(|error| error.is::<std::io::Error>()) {
        remote.signal(13).await?;
    }
    Ok(outcome?)
}

pub async fn attach(client: &Client, sandbox: &str, process: &str) -> CallResult<u8> {
    let process = client.get(&["sandboxes", sandbox, "processes", process]).fetch().await?;
    let remote = Remote { client, sandbox, process };
    Ok(remote.mirror(&mut Signals::catch()?, false).await?)
}

/// A command in a sandbox.
pub struct Remote<'a> {
    client: &'a Client,
    sandbox: &'a str,
    process: Process,
}

/// A command that has just exited takes no more input or signals, and its output will say so.
fn unless_exited(result: CallResult<reqwest::Response>) -> Result<()> {
    match result {
        Err(error) if error.code() != Some(Code::Conflict) => Err(error.into()),
        _ => Ok(()),
    }
}

impl<'a> Remote<'a> {
    pub async fn start(client: &'a Client, sandbox: &'a str, request: mayfly_types::Exec) -> CallResult<Self> {
        let request = mayfly_types::Exec { open_stdin: Some(true), hold: Some(true), ..request };
        Ok(Self {
            client,
            sandbox,
            process: client.post(&["sandboxes", sandbox, "processes"]).json(&request).fetch().await?,
        })
    }

    fn path<'b>(&'b self, last: &'b str) -> [&'b str; 5] {
        ["sandboxes", self.sandbox, "processes", self.process.id.as_str(), last]
    }

    async fn signal(&self, number: u8) -> Result<()> {
        unless_exited(
            self.client.post(&self.path("signal")).json(&SendSignal { signal: Signal::Number(number) }).send().await,
        )
    }

    /// Sends `input` in requests of its own, so that each piece is known to have arrived.
    pub async fn feed(&self, input: impl AsyncRead, close: bool) -> Result<()> {
        let pieces = ReaderStream::with_capacity(input, 1 << 20).ready_chunks(16);
        let mut pieces = std::pin::pin!(pieces);
        while let Some(ready) = pieces.next().await {
            let bytes = ready.into_iter().collect::<Result<Vec<_>, _>>().context("cannot read the input")?.concat();
            match self.client.post(&self.path("stdin")).body(Body::from(bytes)).send().await {
                Ok(_) => {}
                refused => return unless_exited(refused),
            }
        }
        unless_exited(self.client.post(&self.path("stdin")).query(&[("close", close)]).send().await)
    }

    /// Copies all the output, and gives the exit.
    pub async fn drain(&self, mut out: impl AsyncWrite + Unpin, mut errors: impl AsyncWrite + Unpin) -> Result<Exit> {
        let from_the_start = Attach { offset: 0, encoding: Encoding::Base64, hold: true };
        let mut events = self.client.get(&self.path("output")).query(&from_the_start).events().await?;
        while let Some(event) = events.try_next().await? {
            let target: &mut (dyn AsyncWrite + Unpin) = match event.event.as_str() {
                "stdout" => &mut out,
                "stderr" => &mut errors,
                "exit" => return Ok(serde_json::from_str(&event.data)?),
                "gap" => {
                    errors.write_all(b"mayfly: earlier output is no longer kept\n").await?;
                    continue;
                }
                _ => continue,
            };
            target.write_all(&BASE64_STANDARD.decode(serde_json::from_str::<Chunk>(&event.data)?.chunk)?).await?;
            target.flush().await?;
        }
        bail!("the connection closed before the command ended")
    }

    /// Connects the command to this process. A third signal to stop kills it, since it has ignored two.
    async fn mirror(&self, signals: &mut Signals, close_input: bool) -> Result<u8> {
        let raw = (self.process.pty && stdin().is_terminal()).then(terminal::Mode::raw).transpose()?;
        let mut resizes = signal(SignalKind::window_change())?;
        let control = async {
            let mut stops = 0;
            loop {
                tokio::select! {
                    number = signals.next() => {
                        stops += u32::from(!matches!(number, 10 | 12));
                        self.signal(if stops >= 3 { 9 } else { number }).await?;
                    }
                    _ = resizes.recv(), if self.process.pty => {
                        unless_exited(self.client.post(&self.path("resize")).json(&terminal::size()).send().await)?;
                    }
                }
            }
        };
        let exit = tokio::select! {
            biased;
            exit = self.drain(tokio::io::stdout(), tokio::io::stderr()) => exit?,
            Err(error) = self.feed(tokio::io::stdin(), close_input) => return Err(error),
            failure = control => return failure,
        };
        drop(raw);
        if exit.timed_out {
            eprintln!("mayfly: timeout: the command and its descendants were killed");
        }
        Ok(u8::try_from(exit.exit_code).unwrap_or(u8::MAX))
    }
}
