//! The local terminal.

use std::collections::BTreeMap;
use std::io::{self, stdin, stdout};

use mayfly_types::TerminalSize;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// The kinds of terminal that every Debian system has a description of. Any other is taken for an xterm.
const KNOWN_TERMINALS: &str = "ansi cygwin dumb linux rxvt rxvt-unicode rxvt-unicode-256color screen screen-256color \
                               screen.xterm-256color tmux tmux-256color vt100 vt102 vt220 xterm xterm-color";

/// Gives the variables that describe the terminal, as `ssh -t` passes them on.
pub fn variables() -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for name in ["TERM", "COLORTERM", "NO_COLOR"] {
        if let Ok(value) = std::env::var(name)
            && (name != "TERM" || KNOWN_TERMINALS.split(' ').any(|known| known == value))
        {
            variables.insert(name.to_owned(), value);
        }
    }
    variables
}

/// Makes the next Ctrl-C end the program. Once Ctrl-C has been waited for, its handler stays and would do nothing.
pub fn exit_on_interrupt() {
    tokio::spawn(async { tokio::signal::ctrl_c().await.map(|()| std::process::exit(130)) });
}

pub fn size() -> TerminalSize {
    match tcgetwinsize(stdout()) {
        Ok(size) if size.ws_row > 0 && size.ws_col > 0 => TerminalSize { rows: size.ws_row, cols: size.ws_col },
        _ => TerminalSize { rows: 24, cols: 80 },
    }
}

/// Asks a question whose answer is no unless it is yes.
pub fn confirm(question: &str) -> io::Result<bool> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

/// A change to the terminal, undone when this is dropped.
pub struct Mode(Termios);

impl Mode {
    pub fn raw() -> io::Result<Self> {
        Self::change(Termios::make_raw)
    }

    pub fn without_echo() -> io::Result<Self> {
        Self::change(|settings| settings.local_modes.remove(LocalModes::ECHO))
    }

    fn change(change: impl FnOnce(&mut Termios)) -> io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut after = before.clone();
        change(&mut after);
        tcsetattr(stdin(), OptionalActions::Now, &after)?;
        Ok(Self(before))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        // A terminal that has hung up needs no restoring.
        if let Err(error) = tcsetattr(stdin(), OptionalActions::Now, &self.0)
            && error != rustix::io::Errno::IO
        {
            eprintln!("mayfly: cannot restore the terminal: {error}");
        }
    }
}
