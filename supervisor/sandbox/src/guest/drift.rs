//! What a sandbox holds that its template does not. It is the guest's own account.

use mayfly_protocol::{Change, Reply, Request};
use mayfly_tenancy::Caller;
use mayfly_types::{ByteCount, Difference, Drift, Exec, FileChange, Repository, Result, SandboxId, limits};
use serde::Serialize;

use crate::guest::access::unexpected;
use crate::service::front::Sandboxes;
use crate::internal::sandbox::as_root;

const MAX_REPOSITORIES: usize = 64;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// Prints how many commits are on no remote, then what is not committed. It runs as the repository's owner, since git
/// runs programs that the repository names.
const EXAMINE: &str = r#"set -e
cd "$1"
git="setpriv --reuid=$(stat -c %u .git) --regid=$(stat -c %g .git) --clear-groups env HOME=/ git --no-optional-locks"
$git rev-list --count --all --not --remotes --tags
$git status --porcelain | head -n 1000"#;

#[derive(Serialize)]
enum Finding {
    File(Difference),
    Repository(String),
}

fn finding(reply: Reply) -> Result<Finding> {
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

impl Sandboxes {
    pub async fn drift(&self, caller: &Caller, id: &SandboxId) -> Result<Drift> {
        let mut drift = Drift::default();
        let mut examined = 0..MAX_REPOSITORIES;
        for finding in
            self.access(caller, id).await?.list(&Request::Compare, limits::DIRECTORY_ENTRIES, finding).await?
        {
            let repository = match finding {
                Finding::File(difference) => {
                    drift.files.push(difference);
                    continue;
                }
                Finding::Repository(path) if examined.next().is_some() => self.examine(caller, id, path).await?,
                Finding::Repository(path) => {
                    let error = Some(format!("only {MAX_REPOSITORIES} repositories are examined"));
                    Repository { path, error, ..Repository::default() }
                }
            };
            if repository.unpushed > 0 || !repository.uncommitted.is_empty() || repository.error.is_some() {
                drift.repositories.push(repository);
            }
        }
        Ok(drift)
    }

    async fn examine(&self, caller: &Caller, id: &SandboxId, path: String) -> Result<Repository> {
        let command = Exec { timeout_seconds: Some(60), ..as_root(["sh", "-c", EXAMINE, "examine", &path]) };
        let (exit, said) = self.access(caller, id).await?.run(command, None).await?.gather(MAX_OUTPUT_BYTES).await?;
        let mut lines = said.lines().skip_while(|line| line.starts_with("warning"));
        Ok(match lines.next().and_then(|count| count.parse().ok()).filter(|_| exit.exit_code == 0) {
            Some(unpushed) => Repository { path, unpushed, uncommitted: lines.map(Into::into).collect(), error: None },
            None => {
                Repository { path, error: Some(format!("git failed: {:.300}", said.trim())), ..Repository::default() }
            }
        })
    }
}
