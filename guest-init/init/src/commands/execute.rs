//! Replaces a forked child with its program.
//!
//! The C library takes any file that the kernel cannot run for a shell script. A program for another processor would
//! then fail with a shell's syntax error. So the kernel is asked first, and the C library gets only what is left.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::io;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

const ELF_MAGIC: [u8; 4] = *b"\x7fELF";

/// A list of strings in the form that `execve` takes.
struct List {
    /// The last is null.
    pointers: Vec<*const c_char>,
    _strings: Vec<CString>,
}

// SAFETY: the pointers lead only into the strings, which are never changed.
unsafe impl Send for List {}
// SAFETY: nothing is changed through a shared reference.
unsafe impl Sync for List {}

impl List {
    fn new(texts: impl Iterator<Item = String>) -> io::Result<Self> {
        let strings = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _strings: strings })
    }
}

/// All that a child needs to run its program, made before the fork.
pub struct Invocation {
    /// The paths at which the program may be, in the order of `PATH`.
    candidates: Vec<CString>,
    argv: List,
    env: List,
}

impl Invocation {
    pub fn new(program: &str, argv: &[&str], env: &BTreeMap<&str, &str>) -> io::Result<Self> {
        let mut candidates = Vec::new();
        if program.contains('/') {
            candidates.push(CString::new(program)?);
        } else {
            for directory in env.get("PATH").unwrap_or(&"").split(':') {
                let directory = if directory.is_empty() { "." } else { directory };
                candidates.push(CString::new(format!("{directory}/{program}"))?);
            }
        }
        let argv = List::new(argv.iter().map(ToString::to_string))?;
        let env = List::new(env.iter().map(|(name, value)| format!("{name}={value}")))?;
        Ok(Self { candidates, argv, env })
    }

    /// Runs the program. Returns `Ok` if the C library is to try instead. It neither allocates nor locks.
    pub fn execute(&self) -> io::Result<()> {
        for path in &self.candidates {
            // SAFETY: each list ends in null, and its strings live as long as it does.
            unsafe { libc::execve(path.as_ptr(), self.argv.pointers.as_ptr(), self.env.pointers.as_ptr()) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES => {}
                Errno::ENOEXEC if is_elf(path) => return Err(Errno::ENOEXEC.into()),
                _ => break,
            }
        }
        Ok(())
    }
}

fn is_elf(path: &CStr) -> bool {
    let mut start = [0; ELF_MAGIC.len()];
    let file = open(path, OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
    file.and_then(|file| nix::unistd::read(file, &mut start)).is_ok() && start == ELF_MAGIC
}
