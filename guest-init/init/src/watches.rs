//! Watches on directories. Each has a thread that gathers changes until the host asks for them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use mayfly_protocol::{Error, Fault, FaultKind, Happening, MAX_CHANGES, Noticed, Reply};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::Notify;

use crate::accounts::Names;
use crate::entries;
use crate::files::{Blocking, cannot};

const MAX_WATCHES: usize = 64;
/// One that has not been asked about for so long makes way for a new one, if there is no room.
const FORGOTTEN: Duration = Duration::from_secs(600);
/// A call that waits is answered after this long, even if nothing has happened.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const HAPPENINGS: [(ReadFlags, Happening); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), Happening::Create),
    (ReadFlags::MODIFY, Happening::Write),
    (ReadFlags::DELETE, Happening::Remove),
    (ReadFlags::MOVED_FROM, Happening::Rename),
    (ReadFlags::ATTRIB, Happening::Chmod),
];

/// Closing the pipe ends the thread.
static WATCHES: Mutex<BTreeMap<String, (Arc<Watch>, PipeWriter)>> = Mutex::new(BTreeMap::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Watch {
    inotify: OwnedFd,
    top: PathBuf,
    recursive: bool,
    /// If changes are to come with their entries.
    names: Option<Names>,
    seen: Mutex<Seen>,
    changed: Notify,
}

struct Seen {
    /// Each from the top.
    directories: HashMap<i32, PathBuf>,
    changes: Vec<(PathBuf, Happening)>,
    /// Why some are missing.
    loss: Option<Fault>,
    asked_at: Instant,
}

impl Seen {
    fn note(&mut self, name: PathBuf, what: Happening) {
        if self.changes.len() < MAX_CHANGES {
            self.changes.push((name, what));
        } else {
            self.overflow();
        }
    }

    fn overflow(&mut self) {
        let why = format!("changes were lost: over {MAX_CHANGES} came before they were asked for");
        self.loss = Some(Fault::new(FaultKind::Exhausted, why));
    }
}

impl Watch {
    /// What a directory that `is_new` holds already has come too early to be noticed, so it is told as created.
    fn cover(&self, seen: &mut Seen, name: PathBuf, is_new: bool) -> io::Result<()> {
        let wanted = HAPPENINGS
            .iter()
            .fold(WatchFlags::ONLYDIR, |all, (flags, _)| all | WatchFlags::from_bits_retain(flags.bits()));
        let mut pending = vec![name];
        while let Some(name) = pending.pop() {
            let path = self.top.join(&name);
            let covered =
                inotify::add_watch(&self.inotify, &path, wanted).map_err(io::Error::from).and_then(|number| {
                    seen.directories.insert(number, name.clone());
                    for entry in self.recursive.then(|| path.read_dir()).transpose()?.into_iter().flatten() {
                        let entry = entry?;
                        let name = name.join(entry.file_name());
                        pending.extend(entry.file_type()?.is_dir().then(|| name.clone()));
                        if is_new {
                            seen.note(name, Happening::Create);
                        }
                    }
                    Ok(())
                });
            match covered {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    return Err(io::Error::other("there are more directories than `fs.inotify.max_user_watches`"));
                }
                // It went meanwhile.
                Err(error) if name != Path::new("") && !path.is_dir() => drop(error),
                covered => covered?,
            }
        }
        Ok(())
    }

    fn take_in(&self, seen: &mut Seen) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        // A busy directory must not keep its changes from being taken.
        for count in 0.. {
            if count > MAX_CHANGES && reader.is_buffer_empty() {
                break;
            }
            let event = match reader.next() {
                Err(Errno::AGAIN) => break,
                event => event?,
            };
            let flags = event.events();
            let number = event.wd();
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                seen.overflow();
            } else if flags.contains(ReadFlags::IGNORED) {
                seen.directories.remove(&number);
            }
            let what = HAPPENINGS.iter().find(|(of, _)| flags.intersects(*of));
            let (Some((_, what)), Some(directory), Some(name)) =
                (what, seen.directories.get(&number), event.file_name())
            else {
                continue;
            };
            let name = directory.join(OsStr::from_bytes(name.to_bytes()));
            seen.note(name.clone(), *what);
            match what {
                _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
                Happening::Create => self.cover(seen, name, true)?,
                Happening::Rename => seen.directories.retain(|_, directory| !directory.starts_with(&name)),
                _ => {}
            }
        }
        Ok(())
    }

    fn gather(&self) -> MutexGuard<'_, Seen> {
        let mut seen = lock(&self.seen);
        if let Err(error) = self.take_in(&mut seen) {
            seen.loss = Some(Fault::io(format_args!("watch all of {:?}", self.top), error));
        }
        seen
    }

    fn run(&self, stop: &PipeReader) {
        loop {
            let mut waiting = [self.inotify.as_fd(), stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            if poll(&mut waiting, PollTimeout::NONE).is_ok() && waiting[1].any() == Some(true) {
                return self.changed.notify_one();
            }
            drop(self.gather());
            self.changed.notify_one();
        }
    }
}

pub fn begin(id: String, top: PathBuf, recursive: bool, names: Option<Names>) -> Result<(), Error> {
    let failed = cannot("watch", &top);
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|error| failed(error.into()))?;
    let seen = Seen { directories: HashMap::new(), changes: Vec::new(), loss: None, asked_at: Instant::now() };
    let watch =
        Arc::new(Watch { inotify, top: top.clone(), recursive, names, seen: seen.into(), changed: Notify::new() });
    watch.cover(&mut lock(&watch.seen), PathBuf::new(), false).map_err(failed)?;
    let mut watches = lock(&WATCHES);
    if watches.len() >= MAX_WATCHES {
        watches.retain(|_, (watch, _)| lock(&watch.seen).asked_at.elapsed() < FORGOTTEN);
    }
    if watches.len() >= MAX_WATCHES {
        return Err(Fault::new(FaultKind::Exhausted, format!("the sandbox has {MAX_WATCHES} watches already")).into());
    }
    let (stopped, stop) = io::pipe().map_err(failed)?;
    let own = watch.clone();
    std::thread::Builder::new().spawn(move || own.run(&stopped)).map_err(failed)?;
    watches.insert(id, (watch, stop));
    Ok(())
}

fn unknown(id: &str) -> Fault {
    Fault::new(FaultKind::NotFound, format!("the sandbox has no watch {id:?}"))
}

impl Blocking<'_> {
    pub fn unwatch(&mut self, id: &str) -> Result<(), Error> {
        lock(&WATCHES).remove(id).ok_or_else(|| unknown(id))?;
        self.reply(&Reply::Done)
    }

    pub fn changes(&mut self, id: &str, wait: bool) -> Result<(), Error> {
        let watch = lock(&WATCHES).get(id).ok_or_else(|| unknown(id))?.0.clone();
        if wait && watch.gather().changes.is_empty() {
            self.runtime.block_on(async {
                tokio::select! {
                    () = watch.changed.notified() => Ok(()),
                    () = tokio::time::sleep(LONGEST_WAIT) => Ok(()),
                    error = self.sender.abandoned() => Err(error),
                }
            })?;
        }
        let mut seen = watch.gather();
        seen.asked_at = Instant::now();
        // A loss is told once, ahead of the changes that were kept.
        seen.loss.take().map_or(Ok(()), Err)?;
        let changes = std::mem::take(&mut seen.changes);
        drop(seen);
        for (name, what) in changes {
            let names = watch.names.as_ref().filter(|_| !matches!(what, Happening::Remove | Happening::Rename));
            let entry = names.and_then(|names| entries::describe(&watch.top.join(&name), names).ok());
            self.reply(&Reply::Noticed(Noticed { name: name.to_string_lossy().into_owned(), what, entry }))?;
        }
        self.runtime.block_on(self.sender.end())
    }
}
