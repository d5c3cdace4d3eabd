//! The screen and the serial ports. They show the host's state, and take only a recovery key or a request for a new
//! admin key. Nothing that is shown here goes to the journal.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::appliance::DataPlace;
use mayfly_types::host_config::HostConfig;
use rustix::termios::{self, ControlModes, LocalModes, OptionalActions};

use crate::config::settings::Settings;
use crate::disk::data;
use crate::operations::status;
use crate::system::{files, state, tool};

const RESET: &str = "reset-key";
const CLEAR: &str = "\x1b[H\x1b[2J\x1b[3J";

/// What the console is ready to be told.
#[derive(PartialEq)]
enum Prompt {
    Nothing,
    Unlock,
    Reset,
    /// A new key needs the recovery key, or whoever stole an encrypted host could ask it for one.
    ResetByRecoveryKey,
}

fn prompt(config: &HostConfig) -> Result<Prompt> {
    let state = state::read()?;
    Ok(match config.console_key_reset {
        _ if state.wants_recovery_key => Prompt::Unlock,
        _ if state.tls_fingerprint.is_none() => Prompt::Nothing,
        Some(false) => Prompt::Nothing,
        None if state.data == DataPlace::EncryptedDisk => Prompt::ResetByRecoveryKey,
        _ => Prompt::Reset,
    })
}

fn page(config: &HostConfig) -> Result<String> {
    let status = status::gather(config)?;
    let mut facts = status.facts();
    if status.no_kvm.is_some() && status.accelerator.is_none() {
        facts.push(("", "To emulate guests instead, set `accelerator = \"auto\"` under [supervisor].".into()));
    }
    if let Some(key) = files::read(Path::new(data::SUPERVISOR).join("admin.key"))? {
        facts.push(("Key", key.trim().into()));
        facts.push((
            "",
            "This admin key is shown until its first use: `mayfly login --url URL --fingerprint TLS`.".into(),
        ));
    }
    // A line of a bad configuration could hold anything.
    let line = |(name, value): (&str, String)| format!("  {name:<10}{}\n", value.replace(char::is_control, " "));
    let prompt = match prompt(config)? {
        Prompt::Nothing => String::new(),
        Prompt::Unlock => "Type the recovery key to unlock the data.".into(),
        Prompt::Reset => format!("Type `{RESET}` for a new admin key."),
        Prompt::ResetByRecoveryKey => "Type the recovery key for a new admin key.".into(),
    };
    Ok(format!("\nMayfly\n\n{}\n{prompt}\n", facts.into_iter().map(line).collect::<String>()))
}

fn obey(line: &str, config: &HostConfig) -> Result<()> {
    let is_reset = match prompt(config)? {
        Prompt::Unlock if !line.is_empty() => return files::write(data::TYPED_KEY, line),
        Prompt::Reset => line == RESET,
        Prompt::ResetByRecoveryKey => {
            files::read(data::kept(data::RECOVERY_KEY))?.is_some_and(|key| key.trim() == line)
        }
        _ => false,
    };
    if is_reset {
        eprintln!("<4>a new admin key was asked for at the console");
        tool::systemctl(["kill", "--kill-whom=main", "--signal=USR1", "mayflyd.service"])?;
    }
    Ok(())
}

pub fn run(name: &str) -> Result<()> {
    let is_serial = name.starts_with("ttyS");
    if is_serial && files::read(format!("/sys/class/tty/{name}/type"))?.is_none_or(|kind| kind.trim() == "0") {
        return Ok(());
    }
    let terminal =
        File::options().read(true).write(true).custom_flags(nix::libc::O_NOCTTY).open(format!("/dev/{name}"));
    let mut terminal = terminal.with_context(|| format!("cannot open {name}"))?;
    let mut modes = termios::tcgetattr(&terminal)?;
    modes.set_speed(115_200)?;
    modes.control_modes.insert(ControlModes::CLOCAL);

    let (typed, lines) = mpsc::sync_channel(1);
    let keyboard = BufReader::new(terminal.try_clone()?);
    std::thread::spawn(move || keyboard.split(b'\n').map_while(Result::ok).try_for_each(|line| typed.send(line)));
    let mut shown = String::new();
    loop {
        let config = Settings::current()?.config;
        let page = page(&config)?;
        if page != shown {
            modes.local_modes.set(LocalModes::ECHO, prompt(&config)? == Prompt::Reset);
            termios::tcsetattr(&terminal, OptionalActions::Now, &modes)?;
            write!(terminal, "{}{page}", if is_serial { "" } else { CLEAR })?;
            shown = page;
        }
        match lines.recv_timeout(Duration::from_secs(1)) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            line => {
                obey(String::from_utf8_lossy(&line.context("the terminal has closed")?).trim(), &config)?;
                shown.clear();
            }
        }
    }
}
