//! File calls on behalf of a user, or inside a volume.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown, chroot};
use std::path::{Component, Path, PathBuf};

use mayfly_protocol::{Attributes, Entry, Error, FIRST_USER, Fault, FaultKind, Operation, Place, Reply};
use nix::sched::{CloneFlags, unshare};

use super::basic::{self, FileCall, cannot, require_regular};
use super::{entries, watches};
use crate::files::upload;
use crate::system::accounts::{self, Names};

/// Makes a path absolute, starting at `home`. `..` is taken by its spelling, as a shell's `cd` does.
fn resolve(home: &Path, path: &str) -> PathBuf {
    let path = if path == "~" { "" } else { path.strip_prefix("~/").unwrap_or(path) };
    let mut resolved = PathBuf::from("/");
    for component in home.join(path).components() {
        match component {
            Component::Normal(name) => resolved.push(name),
            Component::ParentDir => {
                resolved.pop();
            }
            _ => {}
        }
    }
    resolved
}

fn apply(path: &Path, Attributes { uid, gid, mode }: Attributes) -> io::Result<()> {
    if uid.is_some() || gid.is_some() {
        chown(path, uid, gid)?;
    }
    if let Some(mode) = mode {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// Makes a volume the root of the calling thread alone, and opens it.
fn enter_volume(mount_point: &str) -> Result<File, Error> {
    let path = Path::new(mount_point);
    let failed = cannot("enter", path);
    let device = fs::metadata(path).map_err(failed)?.dev();
    let parent_device = fs::metadata(path.join("..")).map_err(failed)?.dev();
    if device == parent_device {
        let message = format!("the volume has been unmounted from {mount_point:?}");
        return Err(Fault::new(FaultKind::Conflict, message).into());
    }
    unshare(CloneFlags::CLONE_FS).map_err(|error| failed(error.into()))?;
    chroot(path).map_err(failed)?;
    File::open("/").map_err(failed)
}

/// A file that a listing has yet to describe.
struct Unlisted {
    path: PathBuf,
    /// 1 for a file in the directory that is listed.
    level: u32,
}

/// Gives a directory's files with the last name first, so that popping takes them in order.
fn contents(directory: &Path, level: u32) -> io::Result<Vec<Unlisted>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        found.push(Unlisted { path: entry?.path(), level });
    }
    found.sort_unstable_by(|one, other| other.path.cmp(&one.path));
    Ok(found)
}

/// Where a call's paths start, and who owns the files that it makes.
struct Scope {
    home: PathBuf,
    owner: Attributes,
    names: Names,
    /// The volume that the call works in, which is flushed after a change.
    volume: Option<File>,
}

impl Scope {
    fn enter(place: &Place) -> Result<Self, Error> {
        let names = Names::read()?;
        let owner = |uid, gid| Attributes { uid: Some(uid), gid: Some(gid), mode: None };
        match place {
            Place::Home(user) => {
                let account = accounts::look_up(user)?;
                Ok(Self { home: account.home.into(), owner: owner(account.uid, account.gid), names, volume: None })
            }
            Place::Within(mount_point) => {
                let volume = enter_volume(mount_point)?;
                Ok(Self { home: "/".into(), owner: owner(FIRST_USER, FIRST_USER), names, volume: Some(volume) })
            }
        }
    }

    /// Fills in the owner where `attributes` name none.
    fn owned(&self, Attributes { uid, gid, mode }: Attributes) -> Attributes {
        Attributes { uid: uid.or(self.owner.uid), gid: gid.or(self.owner.gid), mode }
    }

    fn make_parents(&self, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
        for parent in missing.into_iter().rev() {
            match fs::create_dir(parent) {
                Ok(()) => apply(parent, self.owner)?,
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn flush(&self) -> Result<(), Fault> {
        let Some(volume) = &self.volume else { return Ok(()) };
        nix::unistd::syncfs(volume).map_err(|error| Fault::io("flush the volume", error))
    }

    fn entry(&self, path: &Path) -> Result<Reply, Error> {
        let entry = entries::describe(path, &self.names).map_err(cannot("stat", path))?;
        Ok(Reply::Entry(entry))
    }

    /// Sends an entry for each file down to `depth`. Links are not followed below the first directory.
    fn list(&self, call: &mut FileCall<'_>, top: &Path, depth: u32) -> Result<(), Error> {
        let mut unlisted = contents(top, 1).map_err(cannot("list", top))?;
        while let Some(file) = unlisted.pop() {
            match self.describe_and_descend(&file, depth, &mut unlisted) {
                Ok(entry) => call.reply(&Reply::Entry(entry))?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(cannot("list", &file.path)(error)),
            }
        }
        call.end()
    }

    /// Describes a file. If it is a directory above `depth`, adds its contents to `unlisted`.
    fn describe_and_descend(&self, file: &Unlisted, depth: u32, unlisted: &mut Vec<Unlisted>) -> io::Result<Entry> {
        let entry = entries::describe(&file.path, &self.names)?;
        let is_directory = entry.target.is_none() && entry.mode & libc::S_IFMT == libc::S_IFDIR;
        if is_directory && file.level < depth {
            unlisted.extend(contents(&file.path, file.level + 1)?);
        }
        Ok(entry)
    }

    /// Makes an empty file with its attributes and metadata, ready for its content.
    fn create_file(
        &self,
        path: &Path,
        attributes: Attributes,
        metadata: &BTreeMap<String, String>,
        replace: bool,
    ) -> Result<File, Error> {
        let failed = cannot_create("write", path);
        self.make_parents(path).map_err(failed)?;
        if let Ok(old) = fs::metadata(path) {
            require_regular(path, &old)?;
        }
        let mut options = File::options();
        options.write(true).create(true).truncate(true).create_new(!replace).custom_flags(libc::O_NONBLOCK);
        let file = options.open(path).map_err(failed)?;
        apply(path, self.owned(attributes)).map_err(failed)?;
        entries::replace_metadata(&file, path, metadata).map_err(failed)?;
        Ok(file)
    }

    fn make_directory(&self, path: &Path, attributes: Attributes, parents: bool) -> Result<(), Error> {
        let failed = cannot_create("make the directory", path);
        if parents {
            self.make_parents(path).map_err(failed)?;
        }
        if path.exists() && !path.is_dir() {
            return Err(Fault::new(FaultKind::Invalid, format!("{path:?} exists, and is no directory")).into());
        }
        fs::create_dir(path).map_err(failed)?;
        apply(path, self.owned(attributes)).map_err(failed)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        // No directory is made for a file that is not there.
        fs::symlink_metadata(from)?;
        self.make_parents(to)?;
        fs::rename(from, to)
    }
}

/// Turns a failed system call into a refusal as `cannot` does, but a file that exists already is a conflict.
fn cannot_create<'a>(verb: &'a str, path: &'a Path) -> impl Fn(io::Error) -> Error + Copy + 'a {
    move |error| match error.kind() {
        io::ErrorKind::AlreadyExists => Fault::new(FaultKind::Conflict, format!("{path:?} already exists")).into(),
        _ => cannot(verb, path)(error),
    }
}

impl FileCall<'_> {
    pub fn operate(&mut self, place: &Place, path: &str, operation: Operation) -> Result<(), Error> {
        let scope = Scope::enter(place)?;
        let mut path = resolve(&scope.home, path);
        match operation {
            Operation::Describe => return self.reply(&scope.entry(&path)?),
            Operation::List { depth } => return scope.list(self, &path, depth),
            Operation::Read => return self.send_file(&path, || scope.entry(&path)),
            Operation::Watch { id, recursive, entries } => {
                watches::begin(id, path, recursive, entries.then_some(scope.names))?;
                return self.reply(&Reply::Done);
            }
            Operation::Remove => {
                basic::remove(&path)?;
                scope.flush()?;
                return self.reply(&Reply::Done);
            }
            Operation::Write { attributes, metadata, replace } => {
                let mut file = scope.create_file(&path, attributes, &metadata, replace)?;
                self.receive_file(&mut file, &path)?;
                upload::make_durable(&file).map_err(cannot("write", &path))?;
            }
            Operation::MakeDirectory { attributes, parents } => scope.make_directory(&path, attributes, parents)?,
            Operation::Move { to } => {
                let to = resolve(&scope.home, &to);
                scope.rename(&path, &to).map_err(cannot("move", &path))?;
                path = to;
            }
            Operation::Change(attributes) => apply(&path, attributes).map_err(cannot("change", &path))?,
        }
        scope.flush()?;
        self.reply(&scope.entry(&path)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_start_at_home_and_stop_at_the_root() {
        for (path, expected) in [
            ("", "/home/user"),
            ("~", "/home/user"),
            ("~/a/./b/", "/home/user/a/b"),
            ("~a", "/home/user/~a"),
            ("a/../b", "/home/user/b"),
            ("../../../../etc", "/etc"),
            ("//tmp//x", "/tmp/x"),
        ] {
            assert_eq!(resolve(Path::new("/home/user"), path).to_str(), Some(expected));
        }
    }
}
