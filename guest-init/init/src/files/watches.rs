//! Watches on directories. Each has a thread that gathers changes until the host asks for them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, PipeReader, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use mayfly_protocol::{Error, Fault, FaultKind, Happening, MAX_CHANGES, Noticed, Reply};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use tokio::sync::Notify;

use super::basic::{FileCall, cannot};
use super::entries;
use crate::system::accounts::Names;
use crate::system::lock;

const MAX_WATCHES: usize = 64;
/// A watch that has not been asked about for so long makes way for a new one, if there is no room.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// A call that waits is answered after this long, even if nothing has happened.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const HAPPENINGS: [(ReadFlags, Happening); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), Happening::Create),
    (ReadFlags::MODIFY, Happening::Write),
    (ReadFlags::DELETE, Happening::Remove),
    (ReadFlags::MOVED_FROM, Happening::Rename),
    (ReadFlags::ATTRIB, Happening::Chmod),
];

/// The watches, by id.
static WATCHES: Mutex<BTreeMap<String, RunningWatch>> = Mutex::new(BTreeMap::new());

struct RunningWatch {
    watch: Arc<Watch>,
    /// Closing this pipe ends the watch's thread.
    _stop: PipeWriter,
}

struct Watch {
    inotify: OwnedFd,
    top: PathBuf,
    recursive: bool,
    /// Set if each change is to come with its file's entry.
    names: Option<Names>,
    state: Mutex<WatchState>,
    changed: Notify,
}

struct FileChange {
    /// The file's path from the top of the watch.
    name: PathBuf,
    what: Happening,
}

struct WatchState {
    /// The path of each watched directory from the top, by inotify's number for it.
    directories: HashMap<i32, PathBuf>,
    /// The changes that the host has not asked for yet.
    changes: Vec<FileChange>,
    /// Why some changes are missing, if any are.
    loss: Option<Fault>,
    asked_at: Instant,
}

impl WatchState {
    fn record(&mut self, name: PathBuf, what: Happening) {
        if self.changes.len() < MAX_CHANGES {
            self.changes.push(FileChange { name, what });
        } else {
            self.overflow();
        }
    }

    fn overflow(&mut self) {
        let why = format!("changes were lost: over {MAX_CHANGES} came before they were asked for");
        self.loss = Some(Fault::new(FaultKind::Exhausted, why));
    }
}

fn watch_flags() -> WatchFlags {
    // A file with no name, such as an upload that is under way, is not reported.
    let mut wanted = WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
    for (flags, _) in HAPPENINGS {
        wanted |= WatchFlags::from_bits_retain(flags.bits());
    }
    wanted
}

impl Watch {
    /// Watches a directory, and all below it if the watch is recursive.
    ///
    /// What a directory that `is_new` holds already came too early for inotify, so it is recorded as created.
    fn add_tree(&self, state: &mut WatchState, name: PathBuf, is_new: bool) -> io::Result<()> {
        let mut unwatched = vec![name];
        while let Some(name) = unwatched.pop() {
            let Err(error) = self.add_directory(state, &name, is_new, &mut unwatched) else { continue };
            if error.kind() == io::ErrorKind::StorageFull {
                return Err(io::Error::other("there are more directories than `fs.inotify.max_user_watches`"));
            }
            let is_top = name == Path::new("");
            let went_meanwhile = !is_top && !self.top.join(&name).is_dir();
            if !went_meanwhile {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Watches one directory. If the watch is recursive, adds the directories in it to `unwatched`.
    fn add_directory(
        &self,
        state: &mut WatchState,
        name: &Path,
        is_new: bool,
        unwatched: &mut Vec<PathBuf>,
    ) -> io::Result<()> {
        let path = self.top.join(name);
        let number = inotify::add_watch(&self.inotify, &path, watch_flags())?;
        state.directories.insert(number, name.to_owned());
        if !self.recursive {
            return Ok(());
        }
        for entry in path.read_dir()? {
            let entry = entry?;
            let name = name.join(entry.file_name());
            if entry.file_type()?.is_dir() {
                unwatched.push(name.clone());
            }
            if is_new {
                state.record(name, Happening::Create);
            }
        }
        Ok(())
    }

    /// Records the events that inotify has ready.
    fn read_events(&self, state: &mut WatchState) -> io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        for count in 0.. {
            // A busy directory must not keep its changes from being taken.
            if count > MAX_CHANGES && reader.is_buffer_empty() {
                break;
            }
            match reader.next() {
                Err(Errno::AGAIN) => break,
                event => self.record_event(state, &event?)?,
            }
        }
        Ok(())
    }

    fn record_event(&self, state: &mut WatchState, event: &inotify::Event<'_>) -> io::Result<()> {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            state.overflow();
        } else if flags.contains(ReadFlags::IGNORED) {
            state.directories.remove(&event.wd());
        }
        let Some(&(_, what)) = HAPPENINGS.iter().find(|(of, _)| flags.intersects(*of)) else { return Ok(()) };
        let Some(directory) = state.directories.get(&event.wd()) else { return Ok(()) };
        let Some(file_name) = event.file_name() else { return Ok(()) };
        let name = directory.join(OsStr::from_bytes(file_name.to_bytes()));
        state.record(name.clone(), what);

        if self.recursive && flags.contains(ReadFlags::ISDIR) {
            match what {
                Happening::Create => self.add_tree(state, name, true)?,
                Happening::Rename => state.directories.retain(|_, directory| !directory.starts_with(&name)),
                _ => {}
            }
        }
        Ok(())
    }

    /// Brings the state up to date, and gives it locked.
    fn update(&self) -> MutexGuard<'_, WatchState> {
        let mut state = lock(&self.state);
        if let Err(error) = self.read_events(&mut state) {
            state.loss = Some(Fault::io(format_args!("watch all of {:?}", self.top), error));
        }
        state
    }

    /// Gathers changes until the other end of `stop` is closed. Blocks.
    fn run(&self, stop: &PipeReader) {
        loop {
            let mut waiting = [self.inotify.as_fd(), stop.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let polled = poll(&mut waiting, PollTimeout::NONE);
            let is_stopped = polled.is_ok() && waiting[1].any() == Some(true);
            if is_stopped {
                self.changed.notify_one();
                return;
            }
            drop(self.update());
            self.changed.notify_one();
        }
    }

    /// Takes the changes so far. A loss is reported once, ahead of the changes that were kept.
    fn take_changes(&self) -> Result<Vec<FileChange>, Fault> {
        let mut state = self.update();
        state.asked_at = Instant::now();
        if let Some(loss) = state.loss.take() {
            return Err(loss);
        }
        Ok(std::mem::take(&mut state.changes))
    }

    fn describe(&self, FileChange { name, what }: FileChange) -> Noticed {
        let is_still_there = !matches!(what, Happening::Remove | Happening::Rename);
        let entry = match &self.names {
            Some(names) if is_still_there => entries::describe(&self.top.join(&name), names).ok(),
            _ => None,
        };
        Noticed { name: name.to_string_lossy().into_owned(), what, entry }
    }
}

pub fn begin(id: String, top: PathBuf, recursive: bool, names: Option<Names>) -> Result<(), Error> {
    let failed = cannot("watch", &top);
    let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|error| failed(error.into()))?;
    let state = WatchState { directories: HashMap::new(), changes: Vec::new(), loss: None, asked_at: Instant::now() };
    let state = Mutex::new(state);
    let watch = Arc::new(Watch { inotify, top: top.clone(), recursive, names, state, changed: Notify::new() });
    watch.add_tree(&mut lock(&watch.state), PathBuf::new(), false).map_err(failed)?;

    let mut watches = lock(&WATCHES);
    if watches.len() >= MAX_WATCHES {
        watches.retain(|_, running| lock(&running.watch.state).asked_at.elapsed() < IDLE_TIMEOUT);
    }
    if watches.len() >= MAX_WATCHES {
        return Err(Fault::new(FaultKind::Exhausted, format!("the sandbox has {MAX_WATCHES} watches already")).into());
    }
    let (stop_reader, stop_writer) = io::pipe().map_err(failed)?;
    let for_thread = watch.clone();
    std::thread::Builder::new().spawn(move || for_thread.run(&stop_reader)).map_err(failed)?;
    watches.insert(id, RunningWatch { watch, _stop: stop_writer });
    Ok(())
}

fn unknown(id: &str) -> Fault {
    Fault::new(FaultKind::NotFound, format!("the sandbox has no watch {id:?}"))
}

impl FileCall<'_> {
    pub fn unwatch(&mut self, id: &str) -> Result<(), Error> {
        lock(&WATCHES).remove(id).ok_or_else(|| unknown(id))?;
        self.reply(&Reply::Done)
    }

    /// Sends a watch's changes. With `wait`, first waits a while for there to be any.
    pub fn changes(&mut self, id: &str, wait: bool) -> Result<(), Error> {
        let watch = lock(&WATCHES).get(id).ok_or_else(|| unknown(id))?.watch.clone();
        if wait && watch.update().changes.is_empty() {
            self.runtime.block_on(async {
                tokio::select! {
                    () = watch.changed.notified() => Ok(()),
                    () = tokio::time::sleep(LONGEST_WAIT) => Ok(()),
                    error = self.sender.abandoned() => Err(error),
                }
            })?;
        }
        for change in watch.take_changes()? {
            self.reply(&Reply::Noticed(watch.describe(change)))?;
        }
        self.end()
    }
}
