//! A job's files: the directory that is copied in, and the artifacts that are brought back.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_types::{Code, Exec, Sandbox, limits};

use crate::client::{CallError, Client};
use crate::commands::sandbox::session::Session;
use crate::transfer::place::Place;
use crate::ui::print;

const DEFAULT_DIRECTORY: &str = "/work";
const MAX_ARTIFACTS: usize = 256;
/// A script for root, which makes a directory for the user in `$OWNER`. One that all users share is left as it is.
const MAKE_DIRECTORY: &str = r#"mkdir -p -- "$1" && { [ -k "$1" ] || chown -- "$OWNER" "$1"; }"#;

/// A local directory, and where in the sandbox its contents go.
struct Copy {
    local: PathBuf,
    directory: String,
}

#[derive(Default)]
pub struct Files {
    copy: Option<Copy>,
    artifacts: Vec<String>,
}

/// Parses an artifact's path, which must stay within the working directory on both sides.
pub fn artifact(text: &str) -> Result<String> {
    limits::filled("PATH", text, limits::PATH_BYTES)?;
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    ensure!(!text.starts_with('/') && !parts.contains(&".."), "expected a relative path with no `..` in it");
    Ok(if parts.is_empty() { ".".into() } else { parts.join("/") })
}

/// Lists `directory`, and those within it that lead to one of the `mounts`. The guest has made the latter for root.
fn directories_of_copy<'a>(directory: &'a str, mounts: impl Iterator<Item = &'a str>) -> BTreeSet<&'a Path> {
    let above_mounts = mounts.flat_map(|mount| Path::new(mount).ancestors().skip(1));
    above_mounts.filter(|above| above.starts_with(directory)).chain([Path::new(directory)]).collect()
}

impl Files {
    /// Checks the flags, and has `command` run in the copy if there is one.
    pub fn new(copy: Option<PathBuf>, artifacts: Vec<String>, command: &mut Exec) -> Result<Self> {
        limits::at_most("--artifact", artifacts.len(), MAX_ARTIFACTS, "paths")?;
        let Some(local) = copy else { return Ok(Self { copy: None, artifacts }) };
        std::fs::read_dir(&local).with_context(|| format!("cannot copy the directory {}", local.display()))?;

        let cwd = command.cwd.take();
        let directory = cwd.clone().filter(|cwd| cwd.starts_with('/')).unwrap_or(DEFAULT_DIRECTORY.into());
        command.cwd = Some(match cwd {
            Some(within) if !within.starts_with('/') => format!("{directory}/{within}"),
            _ => directory.clone(),
        });
        Ok(Self { copy: Some(Copy { local, directory }), artifacts })
    }

    pub fn is_empty(&self) -> bool {
        self.copy.is_none() && self.artifacts.is_empty()
    }

    pub fn copy_directory(&self) -> Option<&str> {
        self.copy.as_ref().map(|copy| copy.directory.as_str())
    }

    /// Copies the directory in, and gives the directory from which the artifacts' paths start.
    pub async fn send(&self, client: &Client, sandbox: &Sandbox, session: &Session) -> Result<String> {
        let place = |path: &str| Place {
            client,
            sandbox: sandbox.id.as_str(),
            path: path.into(),
            reconnect: session.reconnect,
        };
        let user = session.request.user.clone().or(sandbox.run_as.user.clone());
        let Some(Copy { local, directory }) = &self.copy else {
            if self.artifacts.is_empty() {
                return Ok(String::new());
            }
            let settings = Exec { user, cwd: session.request.cwd.clone(), ..Exec::default() };
            let mut printed = Vec::new();
            place(".").shell("pwd", settings, tokio::io::empty(), &mut printed).await?;
            return Ok(String::from_utf8_lossy(&printed).trim_end_matches('\n').into());
        };

        let target = place(directory);
        let failed = || format!("cannot copy {} to {directory}", local.display());
        if let Some(user) = &user {
            let settings =
                Exec { user: Some("0".into()), env: [("OWNER".into(), user.clone())].into(), ..Exec::default() };
            let mounts = sandbox.volumes.iter().map(|mount| mount.path.as_str());
            for path in directories_of_copy(directory, mounts) {
                let owned = place(&path.to_string_lossy());
                let making = owned.shell(MAKE_DIRECTORY, settings.clone(), tokio::io::empty(), tokio::io::sink());
                making.await.with_context(failed)?;
            }
        }
        target.receive_contents(local, user).await.with_context(failed)?;
        Ok(directory.clone())
    }

    /// Brings each artifact back. A failure with one does not stop the others, unless it is too long an outage.
    pub async fn bring_back(&self, client: &Client, sandbox: &str, directory: &str, reconnect: Duration) -> Result<()> {
        let mut outcome: Result<()> = Ok(());
        for path in &self.artifacts {
            let source = Place { client, sandbox, path: format!("{directory}/{path}"), reconnect };
            let brought = bring_back(&source, path).await.with_context(|| format!("cannot bring back {path}"));
            if brought.is_err()
                && let Err(earlier) = std::mem::replace(&mut outcome, brought)
            {
                print::error(&earlier);
            }
            if outcome.as_ref().is_err_and(CallError::comes_of_outage) {
                break;
            }
        }
        outcome
    }
}

async fn bring_back(source: &Place<'_>, path: &str) -> Result<()> {
    let found = match source.stat().await {
        Err(error) if error.code() == Some(Code::NotFound) => {
            print::error(&format!("warning: there is no artifact {path}: {error}"));
            return Ok(());
        }
        found => found?,
    };
    require_no_link(Path::new(path))?;
    source.save_as(&found, path.into()).await
}

/// Refuses a path that leads through a link. An earlier artifact, or the job's own source, may have made that.
fn require_no_link(path: &Path) -> Result<()> {
    match path.ancestors().find(|above| above.is_symlink()) {
        Some(link) => anyhow::bail!("{} is a symbolic link here, and nothing is written through one", link.display()),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_artifacts_path_has_one_spelling_and_stays_inside() {
        assert_eq!(["./out//a/", "out/.", "."].map(|path| artifact(path).unwrap()), ["out/a", "out", "."]);
        for path in ["", "/etc", "..", "out/../../x"] {
            assert!(artifact(path).is_err(), "{path}");
        }
    }

    #[test]
    fn the_copy_has_the_directories_that_lead_to_its_caches() {
        let mounts = ["/work/web/app/modules", "/work/target", "/workshop/deep/cache"];
        let found: Vec<_> = directories_of_copy("/work", mounts.into_iter()).into_iter().collect();
        assert_eq!(found, ["/work", "/work/web", "/work/web/app"].map(Path::new));
    }

    #[test]
    fn an_absolute_cwd_moves_the_copy_and_a_relative_one_is_within_it() {
        for (cwd, copied_to, runs_in) in
            [(None, "/work", "/work"), (Some("/src"), "/src", "/src"), (Some("web"), "/work", "/work/web")]
        {
            let mut command = Exec { cwd: cwd.map(Into::into), ..Exec::default() };
            let files = Files::new(Some(".".into()), Vec::new(), &mut command).unwrap();
            assert_eq!(files.copy_directory(), Some(copied_to));
            assert_eq!(command.cwd.as_deref(), Some(runs_in));
        }
    }
}
