//! The guest's console, which is also how its end is known.
//!
//! Firecracker writes it to a named pipe that it holds both ends of and never waits for. While no supervisor reads, what
//! does not fit is lost.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_types::limits;
use mayfly_util::lock;
use nix::sys::stat::Mode;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::interface::Ending;

const PIPE: &str = "console.pipe";
/// A serial port gives a byte at a time, so they are left to gather.
const PAUSE: Duration = Duration::from_millis(20);
/// Firecracker has no power switch. A guest that says it has halted, and nothing more for this long, is off.
const SILENCE: Duration = Duration::from_millis(500);
/// This much of the console's end holds a panic's message and its backtrace.
const LAST_BYTES: usize = 16 * 1024;

fn open(machine: &Path, for_writing: bool) -> io::Result<File> {
    File::options().read(true).write(for_writing).custom_flags(libc::O_NONBLOCK).open(machine.join(PIPE))
}

/// Makes the pipe, and gives the VMM's end.
pub fn make(machine: &Path) -> Result<File> {
    nix::unistd::mkfifo(&machine.join(PIPE), Mode::S_IRUSR | Mode::S_IWUSR).context("cannot make the console")?;
    Ok(open(machine, true)?)
}

/// Tells from the end of the console how the guest has ended, if it has.
fn ending(last: &[u8], has_exited: bool) -> Option<Ending> {
    let last = String::from_utf8_lossy(last);
    let reboot_message = last.trim_end().lines().last().and_then(|line| line.split_once("] reboot: "));
    match reboot_message {
        Some((_, words)) if words.contains("System halted") || words.starts_with("Power") => Some(Ending::PoweredOff),
        _ if !has_exited => None,
        _ if last.contains("] Kernel panic - not syncing") => Some(Ending::Panicked),
        Some(_) => Some(Ending::Rebooted),
        None => Some(Ending::Died),
    }
}

#[derive(Default)]
struct Output {
    /// What `Console::take` has not given yet.
    unread: VecDeque<u8>,
    /// The end of all that the guest has written.
    last: Vec<u8>,
    /// Whether the VMM has closed its end.
    has_exited: bool,
}

struct Pipe {
    file: AsyncFd<File>,
    output: Mutex<Output>,
}

impl Pipe {
    /// Reads what is in the pipe, up to a bound, and tells whether there may be more.
    fn drain(&self) -> io::Result<bool> {
        let mut output = lock(&self.output);
        let mut bytes = Vec::new();
        let has_more = match self.file.get_ref().take(limits::CONSOLE_BYTES as u64).read_to_end(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => false,
            read => {
                output.has_exited = read? < limits::CONSOLE_BYTES;
                !output.has_exited
            }
        };
        let Output { unread, last, .. } = &mut *output;
        unread.extend(&bytes);
        unread.drain(..unread.len().saturating_sub(limits::CONSOLE_BYTES));
        last.extend(bytes);
        last.drain(..last.len().saturating_sub(LAST_BYTES));
        Ok(has_more)
    }

    /// Reads the pipe until the guest has ended.
    async fn read_until_ending(&self) -> io::Result<Ending> {
        loop {
            let has_exited;
            let ending = {
                let output = lock(&self.output);
                has_exited = output.has_exited;
                ending(&output.last, has_exited)
            };
            let mut ready = match ending {
                Some(ending) if has_exited => return Ok(ending),
                Some(ending) => match tokio::time::timeout(SILENCE, self.file.readable()).await {
                    Ok(ready) => ready?,
                    Err(_) => return Ok(ending),
                },
                None => self.file.readable().await?,
            };
            tokio::time::sleep(PAUSE).await;
            if !self.drain()? {
                ready.clear_ready();
            }
        }
    }
}

pub struct Console {
    pipe: Arc<Pipe>,
    ending: watch::Receiver<Option<Ending>>,
    _task: AbortOnDropHandle<()>,
}

impl Console {
    pub fn open(machine: &Path) -> Result<Self> {
        let file = open(machine, false).context("cannot open the console")?;
        // SAFETY: a `File` owns its descriptor, which stays open and the same until it is dropped.
        let file = unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }.map_err(io::Error::from)?;
        let pipe = Arc::new(Pipe { file, output: Mutex::default() });
        let (ending_sender, ending) = watch::channel(None);
        // No event tells of a writer that had gone before the pipe was opened.
        pipe.drain()?;
        let reader = pipe.clone();
        let task = tokio::spawn(async move {
            match reader.read_until_ending().await {
                Ok(ending) => {
                    ending_sender.send_replace(Some(ending));
                }
                Err(error) => tracing::error!("cannot read a console: {error}"),
            }
        });
        Ok(Self { pipe, ending, _task: AbortOnDropHandle::new(task) })
    }

    pub fn take(&self) -> Result<Vec<u8>> {
        self.pipe.drain()?;
        let unread = std::mem::take(&mut lock(&self.pipe.output).unread);
        Ok(unread.into())
    }

    pub async fn ended(&self) -> Ending {
        let mut ending = self.ending.clone();
        match ending.wait_for(Option::is_some).await.as_deref() {
            Ok(Some(ending)) => *ending,
            _ => Ending::Died,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_last_words_say_how_it_ended() {
        for (last, running, exited) in [
            ("[ 1.5] reboot: System halted\r\n", Some(Ending::PoweredOff), Ending::PoweredOff),
            ("[ 1.5] reboot: System halted\r\nsaid an old log\r\n", None, Ending::Died),
            ("[ 1.5] reboot: Restarting system\r\n[ 1.6] reboot: machine restart\r\n", None, Ending::Rebooted),
            ("[ 1.5] Kernel panic - not syncing: x\r\n[ 1.6] Kernel Offset: disabled\r\n", None, Ending::Panicked),
            ("", None, Ending::Died),
        ] {
            assert_eq!([false, true].map(|has_exited| ending(last.as_bytes(), has_exited)), [running, Some(exited)]);
        }
    }
}
