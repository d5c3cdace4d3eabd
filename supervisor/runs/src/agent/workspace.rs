//! A run's sandbox: its files, its commands, and what it leaves. All that the model asks for there is done as a user who
//! owns only two directories.

use bytes::Bytes;
use mayfly_sandbox::{InternalSandbox, as_root};
use mayfly_types::{Error, Exec, Exit, Result, limits};

pub const INPUT: &str = "/input";
pub const SCRATCH: &str = "/scratch";
pub const OUTPUT: &str = "/output";
const USER: &str = "65534:65534";
/// Of one tool's result.
pub const MAX_RESULT_BYTES: usize = 32 << 10;
const FILE_SECONDS: u64 = 60;

const PREPARE: &str = r#"mkdir -p "$1" "$2" "$3" && chmod 755 "$1" && chown "$4" "$2" "$3""#;
/// Takes a path, the first byte to give, and how many.
const READ: &str = r#"[ ! -d "$1" ] || exec ls -lA -- "$1"
[ -f "$1" ] && [ -r "$1" ] || { echo "$1 is not a file that you can read"; exit 1; }
tail -c "+$2" -- "$1" | head -c "$3""#;
const WRITE: &str = r#"mkdir -p -- "$(dirname -- "$1")" && cat >"$1""#;

pub struct Desk(pub InternalSandbox);

fn as_agent(exec: Exec, seconds: u64) -> Exec {
    let user = Some(USER.into());
    let cwd = Some(SCRATCH.into());
    let env = [("HOME".into(), SCRATCH.into())].into();
    Exec { user, cwd, env, timeout_seconds: Some(seconds), ..exec }
}

fn script(text: &str, arguments: &[&str]) -> Exec {
    as_root([&["/bin/sh", "-c", text, "sh"], arguments].concat())
}

impl Desk {
    pub async fn lay_out(&self, files: &[(String, Bytes)]) -> Result<()> {
        self.0
            .answer("make the run's directories, which needs sh", script(PREPARE, &[INPUT, SCRATCH, OUTPUT, USER]))
            .await?;
        for (name, content) in files {
            self.0.write_with_mode(&format!("{INPUT}/{name}"), "444", content.clone()).await?;
        }
        Ok(())
    }

    async fn succeed(&self, exec: Exec, stdin: Option<Bytes>) -> Result<String> {
        match self.0.capture(as_agent(exec, FILE_SECONDS), stdin, MAX_RESULT_BYTES + 1).await? {
            (Exit { exit_code: 0, .. }, said) => Ok(said),
            (Exit { exit_code, .. }, said) => {
                Err(Error::invalid(format!("it failed with code {exit_code}: {}", said.trim())))
            }
        }
    }

    /// Gives a little more than a result can hold, if there is more.
    pub async fn read(&self, path: &str, offset: u64) -> Result<String> {
        let first = offset.saturating_add(1).to_string();
        let count = (MAX_RESULT_BYTES + 1).to_string();
        self.succeed(script(READ, &[path, &first, &count]), None).await
    }

    pub async fn write(&self, path: &str, content: String) -> Result<()> {
        self.succeed(script(WRITE, &[path]), Some(content.into())).await.map(drop)
    }

    pub async fn shell(&self, command: String, seconds: u64) -> Result<(Exit, String)> {
        self.0
            .capture(as_agent(Exec { cmd: Some(command), ..Exec::default() }, seconds), None, 2 * MAX_RESULT_BYTES)
            .await
    }

    /// The plain files in `OUTPUT`. The guest is hostile, so their names are checked as a user's are.
    pub async fn outputs(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let listing =
            Exec { timeout_seconds: Some(FILE_SECONDS), ..as_root(["find", OUTPUT, "-type", "f", "-print0"]) };
        let listing = self.0.answer("list the run's files", listing).await?;
        let mut names: Vec<_> =
            listing.split_terminator('\0').filter_map(|path| path.strip_prefix(OUTPUT)?.strip_prefix('/')).collect();
        limits::at_most(OUTPUT, names.len(), limits::FILES_PER_RUN, "files")?;
        names.sort_unstable();
        let mut files = Vec::new();
        let mut total = 0;
        for name in names {
            crate::files::check_name(name)?;
            let content = self.0.read(&format!("{OUTPUT}/{name}"), limits::FILE_BYTES).await?;
            let content =
                content.ok_or_else(|| Error::invalid(format!("{name:?} has gone, or its name is not UTF-8")))?;
            total += content.len();
            limits::at_most(OUTPUT, total, limits::FILE_BYTES_PER_RUN, "bytes or more")?;
            files.push((name.to_owned(), content));
        }
        Ok(files)
    }
}
