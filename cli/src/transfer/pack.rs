//! A directory as a tar, for a build. The same files always give the same bytes, so an unchanged one is recognised.

use std::fs::{self, File};
use std::io::{BufWriter, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use globset::{GlobBuilder, GlobMatcher};
use mayfly_types::limits;

const LISTS: [&str; 2] = [".containerignore", ".dockerignore"];

/// The patterns of a .dockerignore, each with whether it excludes.
#[derive(Default)]
pub struct Ignored(Vec<(GlobMatcher, bool)>);

impl Ignored {
    pub fn parse(file: &[u8]) -> Result<Self> {
        let pattern = |line: &str| {
            let (text, excludes) = line.strip_prefix('!').map_or((line, true), |text| (text.trim(), false));
            let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
            // To Docker a brace is plain, and `**` crosses directories wherever it stands.
            let parts = parts.iter().map(|part| match part.strip_prefix("**") {
                Some(rest) if !rest.is_empty() => format!("**/*{rest}"),
                _ => part.to_string(),
            });
            let glob = parts.collect::<Vec<_>>().join("/").replace('{', "[{]").replace('}', "[}]");
            let glob = GlobBuilder::new(&glob).literal_separator(true).backslash_escape(true).build();
            Ok((glob.with_context(|| format!("the pattern {line:?}"))?.compile_matcher(), excludes))
        };
        let text = mayfly_devcontainer::text_of(file)?;
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim).filter(|line| !line.is_empty());
        lines.map(pattern).collect::<Result<_>>().map(Self)
    }

    /// The last pattern that matches it, or a directory above it, decides.
    fn excludes(&self, path: &Path) -> bool {
        let above = || path.ancestors().filter(|part| *part != Path::new(""));
        self.0
            .iter()
            .rev()
            .find(|(glob, _)| above().any(|part| glob.is_match(part)))
            .is_some_and(|(_, excludes)| *excludes)
    }

    /// Whether something within an excluded directory may be let back in.
    fn reaches_into(&self, directory: &Path) -> bool {
        self.0.iter().filter(|(_, excludes)| !excludes).any(|(glob, _)| {
            let is_literal = |part: &&str| !part.contains(['*', '?', '[', '\\']);
            let start: PathBuf = glob.glob().glob().split('/').take_while(is_literal).collect();
            let is_whole = start == Path::new(glob.glob().glob());
            start.starts_with(directory) || (!is_whole && directory.starts_with(start))
        })
    }
}

/// Adds all below `within` that is not ignored. No link is followed.
fn walk(root: &Path, within: &Path, ignored: &Ignored, paths: &mut Vec<PathBuf>) -> Result<()> {
    let directory = root.join(within);
    for entry in fs::read_dir(&directory).with_context(|| format!("cannot list {}", directory.display()))? {
        let entry = entry?;
        let path = within.join(entry.file_name());
        let kind = entry.file_type()?;
        let is_excluded = ignored.excludes(&path);
        if kind.is_dir() && (!is_excluded || ignored.reaches_into(&path)) {
            walk(root, &path, ignored, paths)?;
        }
        paths.extend((!is_excluded).then_some(path));
        ensure!(paths.len() <= limits::CONTEXT_FILES, "{} has over {} files", root.display(), limits::CONTEXT_FILES);
    }
    Ok(())
}

/// A repository's settings, less all that may be a credential.
fn without_credentials(config: &str) -> String {
    let is_secret = |line: &&str| {
        let key = line.split('=').next().unwrap_or_default().trim().to_ascii_lowercase();
        ["extraheader", "helper", "cookiefile", "sshcommand"].contains(&&*key)
            || ["password", "pass", "token", "secret"].iter().any(|end| key.ends_with(end))
    };
    let without_login = |line: &str| match line.split_once("://") {
        Some((start, rest)) if start.ends_with("http") || start.ends_with("https") => {
            let login = rest.split('/').next().and_then(|server| server.rfind('@')).map_or(0, |at| at + 1);
            format!("{start}://{}\n", &rest[login..])
        }
        _ => format!("{line}\n"),
    };
    config.lines().filter(|line| !is_secret(line)).map(without_login).collect()
}

fn append(tar: &mut tar::Builder<BufWriter<File>>, root: &Path, path: &Path) -> Result<()> {
    let source = root.join(path);
    let found = match fs::symlink_metadata(&source) {
        // Git still lists a file that has been deleted.
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&found);
    let mode = header.mode()?;
    header.set_metadata_in_mode(&found, tar::HeaderMode::Deterministic);
    header.set_mode(mode & 0o7777);
    if found.is_symlink() {
        tar.append_link(&mut header, path, fs::read_link(&source)?)?;
    } else if found.is_dir() {
        tar.append_data(&mut header, path, std::io::empty())?;
    } else if found.is_file()
        && path.iter().any(|part| part == ".git")
        && ["config", "config.worktree"].iter().any(|name| path.ends_with(name))
    {
        let config = without_credentials(&String::from_utf8_lossy(&fs::read(&source)?));
        header.set_size(config.len() as u64);
        tar.append_data(&mut header, path, config.as_bytes())?;
    } else if found.is_file() {
        // A tar whose header and content disagree is rubbish from there on.
        let mut content = std::io::Read::take(File::open(&source)?, found.len());
        tar.append_data(&mut header, path, &mut content)?;
        ensure!(content.limit() == 0, "it changed while it was being read");
    }
    Ok(())
}

fn pack(root: &Path, mut paths: Vec<PathBuf>) -> Result<File> {
    paths.sort();
    paths.dedup();
    let mut tar = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    for path in paths {
        append(&mut tar, root, &path).with_context(|| format!("cannot pack {}", root.join(&path).display()))?;
    }
    let mut file = tar.into_inner()?.into_inner()?;
    file.rewind()?;
    Ok(file)
}

/// `DOCKERFILE.dockerignore` comes before the context's own. The builder gets no list, so it ignores nothing more.
pub fn context(root: &Path, dockerfile: &Path) -> Result<File> {
    let own = LISTS.map(|list| PathBuf::from(format!("{}{list}", dockerfile.display())));
    let list = own.into_iter().chain(LISTS.map(|list| root.join(list))).find(|list| list.is_file());
    let read = |list: PathBuf| Ignored::parse(&fs::read(&list)?).with_context(|| list.display().to_string());
    let mut paths = Vec::new();
    walk(root, Path::new(""), &list.map(read).transpose()?.unwrap_or_default(), &mut paths)?;
    paths.retain(|path| !LISTS.iter().any(|list| path == Path::new(list)));
    pack(root, paths)
}

/// Adds all below `within` that git does not ignore, in submodules and other repositories there too.
fn list_with_git(root: &Path, within: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    let directory = root.join(within);
    let listing = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let failed = || format!("git cannot list the files of {}", directory.display());
    let listed = Command::new("git").arg("-C").arg(&directory).args(listing).output().with_context(failed)?;
    ensure!(listed.status.success(), "{}: {}", failed(), String::from_utf8_lossy(&listed.stderr).trim());
    for name in String::from_utf8(listed.stdout).context("a file's name is not UTF-8")?.split_terminator('\0') {
        let path = within.join(name.trim_end_matches('/'));
        if !root.join(&path).is_symlink() && root.join(&path).join(".git").exists() {
            list_with_git(root, &path, paths)?;
        }
        paths.push(path);
    }
    Ok(())
}

/// Packs a directory. Of a git repository it takes all that git does not ignore, and `.git` too if that is there.
pub fn workspace(root: &Path) -> Result<File> {
    let mut paths = Vec::new();
    match root.canonicalize()?.ancestors().any(|directory| directory.join(".git").exists()) {
        true => list_with_git(root, Path::new(""), &mut paths)?,
        false => walk(root, Path::new(""), &Ignored::default(), &mut paths)?,
    }
    if root.join(".git").is_dir() {
        walk(root, Path::new(".git"), &Ignored::parse(b".git/FETCH_HEAD\n.git/logs\n.git/modules")?, &mut paths)?;
    }
    pack(root, paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        let list =
            "\u{feff}# note\r\n/target/\r\n*.md\r\n!README.md\r\n**/*.pyc\r\n**.log\r\ndocs\r\n! docs/keep\r\n{a}\r\n";
        let ignored = Ignored::parse(list.as_bytes()).unwrap();
        for path in ["target/a/b", "NOTES.md", "a.pyc", "a/b/c.pyc", "a/b.log", "docs/other", "{a}"] {
            assert!(ignored.excludes(Path::new(path)), "{path}");
        }
        for path in ["src/target", "README.md", "src/NOTES.md", "docs/keep/file", "a", "# note"] {
            assert!(!ignored.excludes(Path::new(path)), "{path}");
        }
        assert!(ignored.reaches_into(Path::new("docs")) && !ignored.reaches_into(Path::new("target")));
    }

    #[test]
    fn what_is_ignored_is_not_sent() {
        let root = tempfile::tempdir().unwrap();
        let script =
            "git init -q; git init -q lib; echo .env | tee lib/.gitignore >.containerignore; touch .env lib/.env lib/a";
        assert!(Command::new("sh").args(["-ec", script]).current_dir(&root).status().unwrap().success());
        let names = |tar: Result<File>| {
            let mut tar = tar::Archive::new(tar.unwrap());
            let names = tar.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
            names.filter(|name| !name.contains(".git")).collect::<Vec<_>>()
        };
        assert_eq!(names(context(root.path(), Path::new("Containerfile"))), ["lib", "lib/.env", "lib/a"]);
        assert_eq!(names(workspace(root.path())), [".containerignore", ".env", "lib", "lib/a"]);
    }

    #[test]
    fn a_repositorys_settings_lose_their_credentials() {
        let config =
            "[url \"https://t@h/\"]\n\turl = https://me:p@ss@h/a@b\n\textraHeader = Basic x\n\turl = ssh://git@h/a\n";
        assert_eq!(without_credentials(config), "[url \"https://h/\"]\n\turl = https://h/a@b\n\turl = ssh://git@h/a\n");
    }
}
