//! The file calls of Mayfly's own API, and what all file calls share.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

use bytes::Bytes;
use mayfly_protocol::frame::{Frame, MAX_DATA, Receiver, Sender, Stream};
use mayfly_protocol::{Error, Fault, FaultKind, FileTime, Reply, Request};
use nix::errno::Errno;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use tokio::runtime::Handle;

use crate::files::upload::Upload;
use crate::system::accounts::{self, Account};

/// A call's two halves, for use from blocking code.
pub struct FileCall<'a> {
    pub runtime: Handle,
    pub sender: &'a mut Sender,
    pub receiver: &'a mut Receiver,
}

/// Turns a failed system call on `path` into a refusal that names both.
pub fn cannot<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |error| match error.kind() {
        // A file where a directory should be: what was asked for is absent.
        io::ErrorKind::NotADirectory if matches!(verb, "read" | "stat" | "remove") => {
            Fault::new(FaultKind::NotFound, format!("cannot {verb} {path:?}: {error}")).into()
        }
        _ => Fault::io(format_args!("{verb} {path:?}"), error).into(),
    }
}

pub fn require_regular(path: &Path, metadata: &Metadata) -> Result<(), Fault> {
    if metadata.is_file() {
        return Ok(());
    }
    let what = if metadata.is_dir() { "a directory" } else { "not a regular file" };
    Err(Fault::new(FaultKind::Invalid, format!("{path:?} is {what}")))
}

/// A link is described by its target, unless it has none.
fn describe(path: &Path) -> io::Result<Reply> {
    let own = fs::symlink_metadata(path)?;
    let is_symlink = own.is_symlink();
    let metadata = if is_symlink { fs::metadata(path).unwrap_or(own) } else { own };
    Ok(Reply::File(mayfly_protocol::File {
        name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
        is_dir: metadata.is_dir(),
        is_symlink,
        size: metadata.len(),
        mode: metadata.mode() & 0o7777,
        mtime: metadata.mtime(),
        mtime_nanoseconds: metadata.mtime_nsec() as u32,
    }))
}

/// Gives the calling thread a user's rights to files, until it ends.
fn act_as(account: &Account) -> io::Result<()> {
    // SAFETY: the call reads as many ids as it is told. The C library's wrapper would change every thread.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, account.groups.len(), account.groups.as_ptr()) })?;
    setfsgid(Gid::from_raw(account.gid));
    setfsuid(Uid::from_raw(account.uid));
    Ok(())
}

pub fn remove(path: &Path) -> Result<(), Error> {
    let failed = cannot("remove", path);
    if !fs::symlink_metadata(path).map_err(failed)?.is_dir() {
        fs::remove_file(path).map_err(failed)
    } else if fs::canonicalize(path).map_err(failed)? == Path::new("/") {
        Err(Fault::new(FaultKind::Invalid, "cannot remove the root directory").into())
    } else {
        fs::remove_dir_all(path).map_err(failed)
    }
}

impl FileCall<'_> {
    pub fn reply(&mut self, reply: &Reply) -> Result<(), Error> {
        self.runtime.block_on(self.sender.message(reply))
    }

    /// Says that there are no more replies.
    pub fn end(&mut self) -> Result<(), Error> {
        self.runtime.block_on(self.sender.end())
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        nix::unistd::sync();
        self.reply(&Reply::Done)
    }

    pub fn stat(&mut self, path: &Path) -> Result<(), Error> {
        let description = describe(path).map_err(cannot("stat", path))?;
        self.reply(&description)
    }

    pub fn list(&mut self, path: &Path) -> Result<(), Error> {
        let failed = cannot("list", path);
        for entry in fs::read_dir(path).map_err(failed)? {
            let entry = entry.map_err(failed)?;
            match describe(&entry.path()) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                described => self.reply(&described.map_err(failed)?)?,
            }
        }
        self.end()
    }

    pub fn remove(&mut self, path: &Path) -> Result<(), Error> {
        remove(path)?;
        self.reply(&Reply::Done)
    }

    pub fn read(&mut self, path: &Path) -> Result<(), Error> {
        self.send_file(path, || describe(path).map_err(cannot("stat", path)))
    }

    /// Sends a file's content. `head` makes the reply that goes ahead of the content.
    pub fn send_file(&mut self, path: &Path, head: impl FnOnce() -> Result<Reply, Error>) -> Result<(), Error> {
        let failed = cannot("read", path);
        // Opening a FIFO would wait for a writer.
        let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).map_err(failed)?;
        require_regular(path, &file.metadata().map_err(failed)?)?;
        self.reply(&head()?)?;
        let mut buffer = vec![0; MAX_DATA];
        while let length @ 1.. = file.read(&mut buffer).map_err(failed)? {
            self.runtime.block_on(self.sender.bytes(Stream::Data, Bytes::copy_from_slice(&buffer[..length])))?;
        }
        self.end()
    }

    /// Asks for the content, and writes all of it.
    pub fn receive_file(&mut self, file: &mut File, path: &Path) -> Result<(), Error> {
        self.reply(&Reply::Done)?;
        loop {
            match self.runtime.block_on(self.receiver.next::<Request>())? {
                Frame::Bytes(_, bytes) => file.write_all(&bytes).map_err(cannot("write", path))?,
                Frame::End => return Ok(()),
                Frame::Message(_) => return Err(Error::unexpected()),
            }
        }
    }

    /// Replaces the file in one step once all of it has arrived, so a broken upload leaves the old one whole.
    pub fn write(
        &mut self,
        path: &Path,
        mode: Option<u32>,
        user: Option<&str>,
        modified: Option<FileTime>,
    ) -> Result<(), Error> {
        let failed = cannot("write", path);
        if let Some(user) = user {
            act_as(&accounts::look_up(user)?).map_err(failed)?;
        }
        let mut target = path.to_owned();
        let mut old = None;
        match fs::canonicalize(path) {
            Ok(existing) => {
                let metadata = fs::metadata(path).map_err(failed)?;
                require_regular(path, &metadata)?;
                target = existing;
                old = Some(metadata);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(failed(error)),
        }
        let directory = target.parent().unwrap_or(&target);
        fs::create_dir_all(directory).map_err(failed)?;
        let mut upload = Upload::begin(directory).map_err(failed)?;
        let file = &mut upload.file;
        if user.is_none()
            && let Some(old) = &old
        {
            fchown(&*file, Some(old.uid()), Some(old.gid())).map_err(failed)?;
        }
        let mode = mode.or(old.map(|old| old.mode() & 0o7777));
        let set_mode = |file: &File| mode.map_or(Ok(()), |mode| file.set_permissions(Permissions::from_mode(mode)));
        set_mode(file).map_err(failed)?;
        self.receive_file(file, path)?;
        // A user's write clears the set-user-id bit.
        set_mode(file).map_err(failed)?;
        if let Some(FileTime { seconds, nanoseconds }) = modified {
            let modified = TimeSpec::new(seconds, nanoseconds.into());
            futimens(&*file, &TimeSpec::UTIME_OMIT, &modified).map_err(|error| failed(error.into()))?;
        }
        upload.finish(&target).map_err(failed)?;
        self.stat(path)
    }
}
