//! What the supervisor asks and what guest-init answers.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use crate::{Entry, Noticed, Operation, Place};

/// Opens a call. Each variant says what follows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// `Done`.
    Ping,
    /// Ends a bake: marks all that is on the disk as the template's, and flushes it. `Done`.
    Sync,
    /// Flushes the disk and the volumes, and holds back all writes and all commands until `Identify` or `Resume`. `Done`.
    Freeze,
    /// Makes a clone distinct from its siblings, and does all that `Resume` does. `Done`.
    Identify(Identity),
    /// For a guest that has been stopped: sets its clock, lets it write again, and mounts its volumes. `Done`.
    Resume { unix_nanos: u64, volumes: Vec<Volume> },
    /// `Meters`.
    Meters,
    /// Starts a process unless `id` is known already. `Process`; with `attach`, then as for `Attach`.
    Start { id: String, command: Command, attach: bool },
    /// `Process`, then output from `offset` (after a `Gap` if that is no longer kept), then `Exited`.
    /// With `hold`, the process waits for this reader rather than overwrite what it has not read.
    Attach { id: String, offset: u64, hold: bool },
    /// Data frames follow, then `End`. `Done` once they are written. `initial` input is taken once, as a start is.
    Input { id: String, close: bool, initial: bool },
    /// `SIGKILL` reaches every descendant; other signals reach the process group. `Done`.
    Signal { id: String, signal: i32 },
    /// `Done`.
    Resize { id: String, size: TerminalSize },
    /// One `Process` for each, or for `id` alone, then `End`.
    Processes { id: Option<String> },
    /// A `Repository` for each and a `Difference` for each, then `End`.
    Compare,
    /// `Ports`.
    Ports,
    /// `Done` once a TCP connection is open. Data frames follow both ways, and an `End` closes each half.
    Connect { port: u16 },
    /// `File`, data frames, then `End`.
    ReadFile { path: String },
    /// `Done` once the file is open. Data frames follow, then `End`. `File` once it is in place.
    WriteFile { path: String, mode: Option<u32>, user: Option<String> },
    /// `File`.
    Stat { path: String },
    /// One `File` for each entry, then `End`.
    ListDir { path: String },
    /// Removes a file, or a directory with all in it. `Done`.
    Remove { path: String },
    /// The operation says what follows.
    Operate { place: Place, path: String, operation: Operation },
    /// A `Noticed` for each since the last such call, then `End`. With `wait`, it waits a while for the first.
    Changes { id: String, wait: bool },
    /// `Done`.
    Unwatch { id: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Fault(Fault),
    Meters(Meters),
    Process(Process),
    /// Output before `offset` has been overwritten.
    Gap {
        offset: u64,
    },
    Exited(Exit),
    File(File),
    Ports(Vec<u16>),
    Difference(Difference),
    /// The path of a git repository that may have changed.
    Repository(String),
    Entry(Entry),
    Noticed(Noticed),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub machine_id: [u8; 16],
    pub boot_id: [u8; 16],
    pub seed: [u8; 32],
    pub unix_nanos: u64,
    /// Given to every command.
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub volumes: Vec<Volume>,
}

/// The volume on the spare drive of the same index. One that is mounted already stays so.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Volume {
    pub path: String,
    pub read_only: bool,
    /// The size in bytes that its filesystem is to be grown to.
    pub grow_to: Option<u64>,
    /// If all are, they are mounted just after the reply, and before any later call is served.
    pub is_routine: bool,
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Identity").field("hostname", &self.hostname).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    Shell(String),
    Argv(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub program: Program,
    pub env: BTreeMap<String, String>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// Whether standard input stays open for `Input`. A terminal's always does.
    pub stdin: bool,
    pub terminal: Option<TerminalSize>,
    pub timeout_ms: Option<u64>,
    /// Keeps all output for a holding reader that is about to attach.
    pub hold: bool,
    /// Only given back.
    pub note: Option<String>,
}

impl Command {
    pub fn new(program: Program) -> Self {
        let env = BTreeMap::new();
        Self {
            program,
            env,
            cwd: None,
            user: None,
            stdin: false,
            terminal: None,
            timeout_ms: None,
            hold: false,
            note: None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub cols: u16,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub id: String,
    pub pid: u32,
    /// The start of the command line, for display.
    pub command: String,
    pub terminal: bool,
    pub started_unix_ms: u64,
    /// Bytes written so far to standard output and error together.
    pub output_bytes: u64,
    pub exit: Option<Exit>,
    pub note: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Exit {
    /// As a shell reports it: 128 plus the signal's number after a signal.
    pub code: i32,
    pub signal: Option<i32>,
    pub timed_out: bool,
    pub duration_ms: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub name: String,
    pub is_dir: bool,
    pub is_symlink: bool,
    pub size: u64,
    pub mode: u32,
    pub mtime: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Added,
    Changed,
    Deleted,
}

/// From the template.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub path: String,
    pub change: Change,
    pub is_dir: bool,
    pub files: u64,
    pub bytes: u64,
}

/// The guest's own account of itself. It adds detail and is never billed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Meters {
    pub cpu_ms: u64,
    pub peak_memory_bytes: u64,
    pub disk_used_bytes: u64,
    pub oom_kills: u64,
    #[serde(default)]
    pub memory_used_bytes: u64,
    #[serde(default)]
    pub memory_cached_bytes: u64,
}

/// guest-init's refusal of a request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FaultKind {
    NotFound,
    CommandNotFound,
    Invalid,
    /// The process has ended or closed its input.
    Conflict,
    DiskFull,
    PortClosed,
    /// Out of processes, descriptors or memory.
    Exhausted,
    #[serde(other)]
    Other,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// Whether the guest refused a request because its guest-init is too old to know it.
    ///
    /// This is the one place that looks at a message's text. Saved memory holds the guest-init that it was saved with
    /// and must keep resuming, and those guest-inits have no [`FaultKind`] for an unknown request.
    pub fn is_unknown_request(&self) -> bool {
        self.kind == FaultKind::Other && self.message.contains("unknown variant")
    }

    /// Classifies a failed system call. `action` completes "cannot …".
    pub fn io(action: impl std::fmt::Display, error: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let error = error.into();
        let kind = match error.kind() {
            Io::NotFound => FaultKind::NotFound,
            Io::StorageFull | Io::QuotaExceeded | Io::FileTooLarge => FaultKind::DiskFull,
            Io::OutOfMemory | Io::WouldBlock => FaultKind::Exhausted,
            Io::BrokenPipe => FaultKind::Conflict,
            _ => FaultKind::Invalid,
        };
        Self::new(kind, format!("cannot {action}: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_request_is_recognised_by_the_parsers_words() {
        let words = serde_json::from_str::<Request>(r#""from_a_later_version""#).unwrap_err().to_string();
        assert!(Fault::new(FaultKind::Other, &words).is_unknown_request());
        assert!(!Fault::new(FaultKind::NotFound, &words).is_unknown_request());
        assert!(!Fault::new(FaultKind::Other, "cannot set the clock").is_unknown_request());
    }
}
