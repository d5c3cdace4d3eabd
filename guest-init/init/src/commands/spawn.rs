//! Turns a [`Command`] into a running child, in its own session and cgroup.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use mayfly_protocol::{Command, Fault, FaultKind, Program, TerminalSize};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use nix::unistd::{Gid, Pid, Uid, setgid, setgroups, setsid, setuid};
use tokio::io::unix::AsyncFd;

use super::execute::Invocation;
use crate::system::accounts::{self, Account};
use crate::system::register;
use crate::system::systemd::{Systemd, inner_pid};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

nix::ioctl_write_int_bad!(take_terminal, libc::TIOCSCTTY);
nix::ioctl_write_ptr_bad!(set_window, libc::TIOCSWINSZ, libc::winsize);

/// guest-init's end of one of a child's streams.
pub type Pipe = AsyncFd<File>;

pub struct Child {
    pub pid: Pid,
    /// The id by which the other commands know it. That differs from `pid` in a guest with systemd.
    pub visible_pid: Pid,
    pub streams: Streams,
}

pub struct Streams {
    pub stdin: Option<Pipe>,
    pub stdout: Pipe,
    /// A terminal has no separate error stream.
    pub stderr: Option<Pipe>,
}

pub fn spawn(
    command: &Command,
    sandbox_env: &BTreeMap<String, String>,
    cgroup: &Path,
    systemd: Option<&Systemd>,
) -> Result<Child, Fault> {
    let account = accounts::look_up(command.user.as_deref().unwrap_or("0"))?;
    let home = if Path::new(&account.home).is_dir() { Path::new(&account.home) } else { Path::new("/") };
    let cwd = command.cwd.as_ref().map_or_else(|| home.to_owned(), |cwd| home.join(cwd));
    if !cwd.is_dir() {
        return Err(Fault::new(FaultKind::Invalid, format!("cwd {cwd:?} is not a directory in the sandbox")));
    }
    let shell = || if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let argv: Vec<&str> = match &command.program {
        Program::Shell(script) => vec![shell(), "-c", "--", script],
        Program::Argv(argv) => argv.iter().map(String::as_str).collect(),
    };
    let [program, arguments @ ..] = &argv[..] else { return Err(Fault::new(FaultKind::Invalid, "argv is empty")) };

    let env = environment(command, sandbox_env, &account);
    let mut child = std::process::Command::new(program);
    child.args(arguments).current_dir(&cwd).env_clear().envs(&env);

    let unprepared = |error| Fault::new(FaultKind::Exhausted, format!("cannot prepare the command: {error}"));
    let streams = match command.terminal {
        Some(size) => connect_terminal(&mut child, size, &account),
        None => connect_pipes(&mut child, command.stdin, &account),
    };
    let streams = streams.map_err(unprepared)?;
    confine(&mut child, &account, cgroup, command.terminal.is_some()).map_err(unprepared)?;

    let failed = |error| cannot_run(program, &cwd, &account, error);
    let invocation = Invocation::new(program, &argv, &env).map_err(failed)?;
    // SAFETY: `execute` makes system calls only.
    unsafe { child.pre_exec(move || invocation.execute()) };

    let Some(systemd) = systemd else {
        let pid = Pid::from_raw(child.spawn().map_err(failed)?.id() as i32);
        return Ok(Child { pid, visible_pid: pid, streams });
    };
    let pid = systemd.spawn(&mut child).map_err(failed)?;
    Ok(Child { pid, visible_pid: inner_pid(pid).map_err(failed)?, streams })
}

/// Gives a command's variables. Its own override the sandbox's, and those override the defaults.
fn environment<'a>(
    command: &'a Command,
    sandbox_env: &'a BTreeMap<String, String>,
    account: &'a Account,
) -> BTreeMap<&'a str, &'a str> {
    let mut env = BTreeMap::from([("PATH", PATH), ("LANG", "C.UTF-8")]);
    env.extend([("HOME", &*account.home), ("SHELL", &account.shell)]);
    env.extend([("USER", &*account.name), ("LOGNAME", &account.name)]);
    if command.terminal.is_some() {
        env.insert("TERM", "xterm-256color");
    }
    for (name, value) in sandbox_env.iter().chain(&command.env) {
        env.insert(name, value);
    }
    env
}

fn cannot_run(program: &str, cwd: &Path, account: &Account, error: io::Error) -> Fault {
    if error.raw_os_error() == Some(libc::ENOEXEC) {
        let why = "it is damaged, or for another processor than x86";
        return Fault::new(FaultKind::Invalid, format!("cannot run {program:?}: Exec format error: {why}"));
    }
    if error.kind() != io::ErrorKind::NotFound {
        return Fault::io(format_args!("run {program:?} in {cwd:?} as {}", account.name), error);
    }
    let is_there = program.contains('/') && cwd.join(program).is_file();
    let missing = if is_there { "the interpreter or loader that it names is" } else { "command" };
    Fault::new(FaultKind::CommandNotFound, format!("{program:?}: {missing} not found in the sandbox"))
}

fn confine(child: &mut std::process::Command, account: &Account, cgroup: &Path, terminal: bool) -> io::Result<()> {
    let mut members = fs::OpenOptions::new().write(true).open(cgroup.join("cgroup.procs"))?;
    let uid = Uid::from_raw(account.uid);
    let gid = Gid::from_raw(account.gid);
    let groups: Vec<Gid> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let enter = move || {
        members.write_all(b"0")?;
        setsid()?;
        if terminal {
            // SAFETY: the request takes an integer, and descriptor 0 is the terminal by now.
            unsafe { take_terminal(0, 0) }?;
        }
        setgroups(&groups)?;
        setgid(gid)?;
        Ok(setuid(uid)?)
    };
    // SAFETY: between fork and exec, `enter` makes system calls only; it neither allocates nor locks.
    unsafe { child.pre_exec(enter) };
    Ok(())
}

fn connect_pipes(child: &mut std::process::Command, with_stdin: bool, account: &Account) -> io::Result<Streams> {
    let pipe = || {
        let (reader, writer) = io::pipe()?;
        // So that the command may reopen /dev/stdout and its like.
        std::os::unix::fs::fchown(&reader, Some(account.uid), None)?;
        io::Result::Ok((OwnedFd::from(reader), OwnedFd::from(writer)))
    };
    let (stdout, child_stdout) = pipe()?;
    let (stderr, child_stderr) = pipe()?;
    child.stdin(Stdio::null()).stdout(child_stdout).stderr(child_stderr);
    let mut stdin = None;
    if with_stdin {
        let (child_stdin, writer) = pipe()?;
        child.stdin(child_stdin);
        stdin = Some(nonblocking(writer)?);
    }
    Ok(Streams { stdin, stdout: nonblocking(stdout)?, stderr: Some(nonblocking(stderr)?) })
}

fn connect_terminal(child: &mut std::process::Command, size: TerminalSize, account: &Account) -> io::Result<Streams> {
    let pty = nix::pty::openpty(None, None)?;
    for end in [&pty.master, &pty.slave] {
        fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    }
    resize(&pty.master, size)?;
    // With this, a backspace takes back a whole character, and not its last byte.
    let mut modes = tcgetattr(&pty.slave)?;
    modes.input_flags.insert(InputFlags::IUTF8);
    tcsetattr(&pty.slave, SetArg::TCSANOW, &modes)?;
    std::os::unix::fs::fchown(&pty.slave, Some(account.uid), None)?;
    child.stdin(pty.slave.try_clone()?).stdout(pty.slave.try_clone()?).stderr(pty.slave);
    let stdin = nonblocking(pty.master.try_clone()?)?;
    Ok(Streams { stdin: Some(stdin), stdout: nonblocking(pty.master)?, stderr: None })
}

pub fn resize(terminal: &impl AsRawFd, size: TerminalSize) -> io::Result<()> {
    let window = libc::winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request reads one `winsize`.
    unsafe { set_window(terminal.as_raw_fd(), &window) }?;
    Ok(())
}

fn nonblocking(end: OwnedFd) -> io::Result<Pipe> {
    fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    register(File::from(end))
}
