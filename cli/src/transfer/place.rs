//! Copies to and from a path in a sandbox. A file goes as it is; a directory goes as a tar stream, which the guest's
//! `tar` packs or unpacks.

use std::fs::{Metadata, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use mayfly_types::{Code, Exec, FileInfo, WriteFile};
use reqwest::{Body, Method};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::client::{CallResult, Client, Remote};
use crate::transfer::tree;
use crate::ui::print;

/// A script that unpacks into its argument. Directories that exist keep their modes, since one may be /tmp. BusyBox's
/// tar knows none of GNU's options, and leaves such directories alone anyway.
const UNPACK: &str = r#"[ ! -d "$1" ] || keep=--no-overwrite-dir
mkdir -p -- "$1" || exit
case $(tar --version 2>&1) in
*GNU*) exec tar -xp --xattrs --no-same-owner $keep --warning=none -f - -C "$1" ;;
*) exec tar -x -o -f - -C "$1" ;;
esac"#;
/// A script that packs its argument. GNU's tar exits with 1 if a file, such as a log, has grown while it was read.
const PACK: &str = r#"case $(tar --version 2>&1) in
*GNU*) tar -c --format=posix --xattrs --xattrs-include='user.*' --warning=none -f - -C "$1" . || [ $? = 1 ] ;;
*) exec tar -c -f - -C "$1" . ;;
esac"#;

/// A path in a sandbox.
#[derive(Clone)]
pub struct Place<'a> {
    pub client: &'a Client,
    pub sandbox: &'a str,
    pub path: String,
    /// The longest outage that is waited through.
    pub reconnect: Duration,
}

fn base_name(path: &Path) -> Result<&str> {
    path.file_name().and_then(|name| name.to_str()).with_context(|| format!("{path:?} has no name to copy it under"))
}

impl Place<'_> {
    pub async fn stat(&self) -> CallResult<FileInfo> {
        let call = || self.client.get(&["sandboxes", self.sandbox, "fs", "stat"]).query(&[("path", &self.path)]);
        self.client.persist(self.reconnect, async || call().fetch().await).await
    }

    /// Tells whether it is a directory, or is written as one that is yet to be made.
    pub async fn is_directory(&self) -> CallResult<bool> {
        match self.stat().await {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(self.path.ends_with('/')),
            found => Ok(found?.is_dir),
        }
    }

    /// Runs `script` with this path as its argument. `settings` says as whom, and with which variables.
    pub async fn shell(
        &self,
        script: &str,
        settings: Exec,
        input: impl AsyncRead,
        output: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let argv = ["sh", "-c", script, "sh", &self.path].map(str::to_owned).into();
        let request = Exec { argv: Some(argv), ..settings };
        let remote = match Remote::start(self.client, self.sandbox, request, self.reconnect).await {
            Err(error) if error.code() == Some(Code::CommandNotFound) => {
                anyhow::bail!("copying a directory needs `sh` and `tar` in the sandbox: {error}")
            }
            started => started?,
        };
        let mut errors = Vec::new();
        let ((), exit) = tokio::try_join!(remote.feed(input), remote.drain(output, &mut errors))?;
        ensure!(
            exit.exit_code == 0 && errors.is_empty(),
            "in the sandbox: {:.2000}",
            String::from_utf8_lossy(&errors).trim()
        );
        Ok(())
    }

    /// Copies a local path, or standard input for `-`, here. A directory receives it under its own name.
    pub async fn receive(mut self, source: &str, user: Option<String>) -> Result<()> {
        let into_directory = self.is_directory().await?;
        if source == "-" {
            return self.write(tokio::io::stdin(), None, user).await;
        }
        let local = Path::new(source);
        let metadata = std::fs::metadata(local).with_context(|| format!("cannot read {local:?}"))?;
        // As with `cp`, DIR/. means the contents of DIR.
        if into_directory && source != "." && !source.ends_with("/.") {
            self.path = format!("{}/{}", self.path.trim_end_matches('/'), base_name(local)?);
        }
        if !metadata.is_dir() {
            let file = tokio::fs::File::open(local).await.with_context(|| format!("cannot read {local:?}"))?;
            return self.write(file, Some(metadata), user).await;
        }
        self.receive_contents(local, user).await
    }

    /// Copies all that is in a local directory into this one.
    pub async fn receive_contents(&self, local: &Path, user: Option<String>) -> Result<()> {
        let (reader, writer) = tokio::io::duplex(1 << 20);
        let writer = tokio_util::io::SyncIoBridge::new(writer);
        let local = local.to_owned();
        let packing = tokio::task::spawn_blocking(move || tree::pack(&local, writer));
        let settings = Exec { user, ..Exec::default() };
        self.shell(UNPACK, settings, print::transfer(None).wrap_async_read(reader), tokio::io::sink()).await?;
        packing.await?
    }

    async fn write(
        self,
        content: impl AsyncRead + Send + Unpin + 'static,
        source: Option<Metadata>,
        user: Option<String>,
    ) -> Result<()> {
        let size = source.as_ref().map(Metadata::len);
        let mode = source.as_ref().map(|source| format!("{:o}", source.permissions().mode() & 0o7777));
        let modified_at = source.and_then(|source| Timestamp::try_from(source.modified().ok()?).ok());
        let body = ReaderStream::with_capacity(print::transfer(size).wrap_async_read(content), 256 * 1024);
        let call = self.client.call(Method::PUT, &["sandboxes", self.sandbox, "fs"]);
        call.query(&WriteFile { path: self.path, mode, user, modified_at })
            .body(Body::wrap_stream(body))
            .send()
            .await?;
        Ok(())
    }

    async fn read(&self, size: u64, into: impl AsyncWrite + Unpin) -> CallResult<()> {
        let response =
            self.client.get(&["sandboxes", self.sandbox, "fs"]).query(&[("path", &self.path)]).send().await?;
        let mut body = response.bytes_stream();
        let mut into = print::transfer(Some(size)).wrap_async_write(into);
        while let Some(bytes) = body.try_next().await? {
            into.write_all(&bytes).await?;
        }
        Ok(into.flush().await?)
    }

    /// Copies this to a local path, or to standard output for `-`. A directory receives it under its own name.
    pub async fn send(self, target: &str) -> Result<()> {
        let found = self.stat().await?;
        if target == "-" {
            return Ok(self.read(found.size.0, tokio::io::stdout()).await?);
        }
        let mut local = PathBuf::from(target);
        if (local.is_dir() || target.ends_with('/')) && !self.path.ends_with("/.") {
            local.push(base_name(Path::new(&self.path))?);
        }
        self.save_as(&found, local).await
    }

    /// Copies this to exactly that local path. `found` is what [`Self::stat`] has given.
    ///
    /// The guest is not trusted: it chooses no local name, sets no special mode, and unpacks nothing outside the target.
    pub async fn save_as(&self, found: &FileInfo, mut local: PathBuf) -> Result<()> {
        if local.is_file() {
            local = std::fs::canonicalize(local)?;
        }
        let failed = || format!("cannot write {local:?}");
        let local_directory = local.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        std::fs::create_dir_all(local_directory).with_context(failed)?;
        if !found.is_dir && local.exists() && !local.is_file() {
            let device = tokio::fs::File::options().write(true).open(&local).await.with_context(failed)?;
            return Ok(self.read(found.size.0, device).await?);
        }
        // Nothing local changes until all has arrived.
        let mut partial = tempfile::NamedTempFile::new_in(if local.is_dir() { &local } else { local_directory })
            .with_context(failed)?;
        if found.is_dir {
            let spool = tokio::fs::File::from_std(partial.as_file().try_clone()?);
            // Single files are read as root too. The template's user may not be the one who has written these.
            let as_root = Exec { user: Some("0".into()), ..Exec::default() };
            self.shell(PACK, as_root, tokio::io::empty(), print::transfer(None).wrap_async_write(spool)).await?;
            partial.seek(SeekFrom::Start(0))?;
            let target = local.clone();
            return tokio::task::spawn_blocking(move || tree::unpack(partial, &target)).await?.with_context(failed);
        }
        let download = async || {
            let spool = tokio::fs::File::create(partial.path()).await?;
            self.read(found.size.0, spool).await
        };
        self.client.persist(self.reconnect, download).await?;
        let mode = u32::from_str_radix(&found.mode, 8)? & tree::PLAIN_MODE;
        // The guest may not open up a file that exists.
        let kept = std::fs::metadata(&local).map(|old| old.permissions());
        partial.as_file().set_permissions(kept.unwrap_or(Permissions::from_mode(mode)))?;
        if let Some(modified) = found.modified_at {
            tree::set_modified(partial.path(), modified).with_context(failed)?;
        }
        partial.persist(&local).map(drop).with_context(failed)
    }
}
