//! What a guest's root holds that its template does not: the overlay's upper layer, less what the bake wrote there.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use mayfly_protocol::{Change, Difference, Error, Fault, Reply};

/// Made last in a bake. Whatever has changed since is later than it.
const BASELINE: &str = "baseline";
/// What any use of a machine leaves, and nobody would miss.
const PASSING_PATHS: [&str; 6] = ["/tmp", "/var/tmp", "/var/log", "/var/cache", "/var/lib/apt/lists", "/run"];
const PASSING_NAMES: [&str; 6] =
    ["__pycache__", ".cache", ".bash_history", ".python_history", ".lesshst", ".sudo_as_admin_successful"];

/// The two filesystems under the root, which have no paths of their own.
pub struct Layers {
    pub disk: File,
    pub image: File,
}

fn inside(filesystem: &File, path: impl AsRef<Path>) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", filesystem.as_raw_fd()))
        .join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

fn changed_at(found: &Metadata) -> (i64, i64) {
    (found.ctime(), found.ctime_nsec())
}

/// By name. What goes while it is being read is left out.
fn entries(directory: &Path) -> io::Result<Vec<(std::ffi::OsString, Metadata)>> {
    let described = fs::read_dir(directory)
        .map(|all| all.map(|entry| entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))));
    let is_gone = |error: &io::Error| error.kind() == ErrorKind::NotFound;
    let mut found = match described {
        Err(error) if is_gone(&error) => Vec::new(),
        all => all?.filter(|entry| !entry.as_ref().is_err_and(is_gone)).collect::<io::Result<_>>()?,
    };
    found.sort_by(|(one, _), (other, _)| one.cmp(other));
    Ok(found)
}

impl Layers {
    pub fn mark_baseline(&self) -> io::Result<()> {
        File::create(inside(&self.disk, BASELINE)).map(drop)
    }

    /// A directory that is wholly new is one difference. Git repositories are told of wherever they are.
    pub fn compare(&self, mut tell: impl FnMut(Reply) -> Result<(), Error>) -> Result<(), Error> {
        let failed = |error| Fault::io("compare the sandbox with its template", error);
        let baseline = fs::metadata(inside(&self.disk, BASELINE)).map_or((0, 0), |found| changed_at(&found));
        let upper = inside(&self.disk, "upper");
        let mut differences = Vec::<Difference>::new();
        // Each directory, with the difference that it is part of if it is new.
        let mut pending: Vec<(PathBuf, Option<usize>)> = vec![("/".into(), None)];
        while let Some((directory, whole)) = pending.pop() {
            for (name, found) in
                entries(&upper.join(directory.strip_prefix("/").unwrap_or(&directory))).map_err(failed)?
            {
                let path = directory.join(&name);
                if name == ".git" {
                    tell(Reply::Repository(directory.to_string_lossy().into()))?;
                }
                let is_passing = PASSING_NAMES.iter().any(|passing| name == *passing)
                    || PASSING_PATHS.iter().any(|passing| path == Path::new(passing));
                let is_new = changed_at(&found) > baseline;
                let in_template = inside(&self.image, &path).symlink_metadata().is_ok();
                let is_deletion = found.file_type().is_char_device() && found.rdev() == 0;
                if is_passing || !is_new && !found.is_dir() {
                    continue;
                }
                let is_baked = found.created().is_ok_and(|at| {
                    at.duration_since(std::time::UNIX_EPOCH)
                        .is_ok_and(|at| (at.as_secs() as i64, i64::from(at.subsec_nanos())) <= baseline)
                });
                let change = match (is_deletion, in_template || is_baked) {
                    (true, _) => Change::Deleted,
                    (false, true) => Change::Changed,
                    (false, false) => Change::Added,
                };
                if found.is_dir() && change == Change::Changed && whole.is_none() {
                    pending.push((path, None));
                    continue;
                }
                let index = whole.unwrap_or(differences.len());
                if whole.is_none() {
                    differences.push(Difference {
                        path: path.to_string_lossy().into(),
                        change,
                        is_dir: found.is_dir(),
                        files: 0,
                        bytes: 0,
                    });
                }
                if found.is_dir() {
                    pending.push((path, Some(index)));
                } else if !is_deletion {
                    differences[index].files += 1;
                    differences[index].bytes += found.len();
                }
            }
        }
        differences.sort_by(|one, other| one.path.cmp(&other.path));
        differences.into_iter().try_for_each(|difference| tell(Reply::Difference(difference)))
    }
}
