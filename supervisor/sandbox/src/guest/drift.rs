//! Finds what a sandbox holds that its template does not. The answer is the guest's own account.

use mayfly_protocol::{Change, Reply, Request};
use mayfly_types::{ByteCount, Difference, Drift, Exec, FileChange, Repository, Result, limits};
use serde::Serialize;

use crate::guest::access::{Access, unexpected};
use crate::guest::exec::as_root;
use crate::guest::output::Gathered;

const MAX_REPOSITORIES: usize = 64;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// A script that prints how many commits are on no remote, and then what is not committed. It runs as the repository's
/// owner, since git runs programs that the repository names.
const EXAMINE: &str = r#"set -e
cd "$1"
git="setpriv --reuid=$(stat -c %u .git) --regid=$(stat -c %g .git) --clear-groups env HOME=/ git --no-optional-locks"
$git rev-list --count --all --not --remotes --tags
$git status --porcelain | head -n 1000"#;

/// One reply to a comparison.
#[derive(Serialize)]
enum Finding {
    File(Difference),
    Repository(String),
}

fn finding_of(reply: Reply) -> Result<Finding> {
    match reply {
        Reply::Repository(path) => Ok(Finding::Repository(path)),
        Reply::Difference(mayfly_protocol::Difference { path, change, is_dir, files, bytes }) => {
            let change = match change {
                Change::Added => FileChange::Added,
                Change::Changed => FileChange::Changed,
                Change::Deleted => FileChange::Deleted,
            };
            Ok(Finding::File(Difference { path, change, is_dir, files, size: ByteCount(bytes) }))
        }
        _ => Err(unexpected()),
    }
}

/// Compares a guest's files with its template's, and examines its git repositories.
///
/// Each of those steps is a call of its own, which `enter` begins.
pub async fn survey<F: Future<Output = Result<Access>>>(enter: impl Fn() -> F) -> Result<Drift> {
    let access = enter().await?;
    let findings = access.list(&Request::Compare, limits::DIRECTORY_ENTRIES, finding_of).await?;

    let mut drift = Drift::default();
    let mut paths = Vec::new();
    for finding in findings {
        match finding {
            Finding::File(difference) => drift.files.push(difference),
            Finding::Repository(path) => paths.push(path),
        }
    }

    for (index, path) in paths.into_iter().enumerate() {
        let repository = if index < MAX_REPOSITORIES {
            examine(enter().await?, path).await?
        } else {
            unexamined(path, format!("only {MAX_REPOSITORIES} repositories are examined"))
        };
        if repository.unpushed > 0 || !repository.uncommitted.is_empty() || repository.error.is_some() {
            drift.repositories.push(repository);
        }
    }
    Ok(drift)
}

async fn examine(access: Access, path: String) -> Result<Repository> {
    let command = Exec { timeout_seconds: Some(60), ..as_root(["sh", "-c", EXAMINE, "examine", &path]) };
    let output = access.run(command, None).await?;
    let Gathered { exit, text } = output.gather(MAX_OUTPUT_BYTES).await?;
    Ok(parse_examination(path, exit.exit_code, &text))
}

fn parse_examination(path: String, exit_code: i32, text: &str) -> Repository {
    let mut lines = text.lines().skip_while(|line| line.starts_with("warning"));
    match lines.next().map(str::parse) {
        Some(Ok(unpushed)) if exit_code == 0 => {
            Repository { path, unpushed, uncommitted: lines.map(Into::into).collect(), error: None }
        }
        _ => unexamined(path, format!("git failed: {:.300}", text.trim())),
    }
}

fn unexamined(path: String, why: String) -> Repository {
    Repository { path, error: Some(why), ..Repository::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_before_the_count_are_skipped() {
        let repository = parse_examination("/src".into(), 0, "warning: odd\n2\n M main.rs\n");

        assert_eq!(repository.unpushed, 2);
        assert_eq!(repository.uncommitted, [" M main.rs"]);
        assert_eq!(repository.error, None);
    }

    #[test]
    fn a_failure_is_never_taken_for_a_clean_repository() {
        assert_eq!(parse_examination("/src".into(), 128, "0\n").error.unwrap(), "git failed: 0");
        assert_eq!(parse_examination("/src".into(), 0, "fatal\n").error.unwrap(), "git failed: fatal");
    }
}
