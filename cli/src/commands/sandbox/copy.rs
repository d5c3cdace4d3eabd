//! `mayfly cp`. A file goes as it is; a directory goes as a tar stream, which the guest's `tar` packs or unpacks.

use std::fs::{Metadata, Permissions};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use mayfly_types::{Code, Exec, FileInfo, WriteFile};
use reqwest::{Body, Method};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::client::{CallResult, Client};
use crate::commands::sandbox::session::Remote;
use crate::transfer::tree;
use crate::ui::print;

/// A script that unpacks into its argument. Directories that exist keep their modes, since one may be /tmp.
const UNPACK: &str = r#"[ ! -d "$1" ] || keep=--no-overwrite-dir
mkdir -p -- "$1" && exec tar -xp --xattrs --no-same-owner $keep --warning=none -f - -C "$1""#;
const PACK: &str = r#"exec tar -c --format=posix --xattrs --xattrs-include='user.*' --warning=none -f - -C "$1" ."#;

#[derive(Args)]
pub struct Copy {
    /// A local path, SANDBOX:/PATH, or - for standard input
    source: String,
    /// The same, or - for standard output. An existing directory receives the source under its own name
    target: String,
    /// Who owns what is copied in [default: root]
    #[arg(short, long)]
    user: Option<String>,
}

/// A path in a sandbox.
struct Place<'a> {
    client: &'a Client,
    sandbox: &'a str,
    path: String,
}

impl Copy {
    pub async fn run(&self, client: &Client) -> Result<()> {
        let place = |text| Place::parse(client, text);
        match (place(&self.source), place(&self.target)) {
            (None, Some(target)) => target.receive(&self.source, self.user.clone()).await,
            (Some(source), None) => source.send(&self.target).await,
            _ => bail!("exactly one side must be SANDBOX:/PATH; write a local name with a colon as ./NAME"),
        }
    }
}

fn base_name(path: &Path) -> Result<&str> {
    path.file_name().and_then(|name| name.to_str()).with_context(|| format!("{path:?} has no name to copy it under"))
}

impl<'a> Place<'a> {
    fn parse(client: &'a Client, text: &'a str) -> Option<Self> {
        let (sandbox, path) = text.split_once(':').filter(|(sandbox, _)| !sandbox.contains(['/', '.']))?;
        Some(Self { client, sandbox, path: path.into() })
    }

    async fn stat(&self) -> CallResult<FileInfo> {
        self.client.get(&["sandboxes", self.sandbox, "fs", "stat"]).query(&[("path", &self.path)]).fetch().await
    }

    /// Runs `script` with this path as its argument.
    async fn shell(
        &self,
        script: &str,
        user: Option<String>,
        input: impl AsyncRead,
        output: impl AsyncWrite + Unpin,
    ) -> Result<()> {
        let argv = ["sh", "-c", script, "sh", &self.path].map(str::to_owned).into();
        let remote =
            Remote::start(self.client, self.sandbox, Exec { argv: Some(argv), user, ..Exec::default() }).await?;
        let mut errors = Vec::new();
        let ((), exit) = tokio::try_join!(remote.feed(input, true), remote.drain(output, &mut errors))?;
        ensure!(
            exit.exit_code == 0 && errors.is_empty(),
            "in the sandbox: {:.2000}",
            String::from_utf8_lossy(&errors).trim()
        );
        Ok(())
    }

    async fn receive(mut self, source: &str, user: Option<String>) -> Result<()> {
        let into_directory = match self.stat().await {
            Err(error) if error.code() == Some(Code::NotFound) => self.path.ends_with('/'),
            found => found?.is_dir,
        };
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
        let (reader, writer) = tokio::io::duplex(1 << 20);
        let writer = tokio_util::io::SyncIoBridge::new(writer);
        let local = local.to_owned();
        let packing = tokio::task::spawn_blocking(move || tree::pack(&local, writer));
        self.shell(UNPACK, user, print::transfer(None).wrap_async_read(reader), tokio::io::sink()).await?;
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

    async fn read(&self, size: u64, into: impl AsyncWrite + Unpin) -> Result<()> {
        let response =
            self.client.get(&["sandboxes", self.sandbox, "fs"]).query(&[("path", &self.path)]).send().await?;
        let mut body = response.bytes_stream();
        let mut into = print::transfer(Some(size)).wrap_async_write(into);
        while let Some(bytes) = body.try_next().await.context("the download broke off")? {
            into.write_all(&bytes).await?;
        }
        Ok(into.flush().await?)
    }

    /// The guest is not trusted: it chooses no local name, sets no special mode, and unpacks nothing outside the target.
    async fn send(self, target: &str) -> Result<()> {
        let found = self.stat().await?;
        if target == "-" {
            return self.read(found.size.0, tokio::io::stdout()).await;
        }
        let mut local = PathBuf::from(target);
        if (local.is_dir() || target.ends_with('/')) && !self.path.ends_with("/.") {
            local.push(base_name(Path::new(&self.path))?);
        }
        if local.is_file() {
            local = std::fs::canonicalize(local)?;
        }
        let failed = || format!("cannot write {local:?}");
        let local_directory = local.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
        std::fs::create_dir_all(local_directory).with_context(failed)?;
        if !found.is_dir && local.exists() && !local.is_file() {
            let device = tokio::fs::File::options().write(true).open(&local).await.with_context(failed)?;
            return self.read(found.size.0, device).await;
        }
        // Nothing local changes until all has arrived.
        let mut partial = tempfile::NamedTempFile::new_in(if local.is_dir() { &local } else { local_directory })
            .with_context(failed)?;
        let spool = tokio::fs::File::from_std(partial.as_file().try_clone()?);
        if found.is_dir {
            self.shell(PACK, None, tokio::io::empty(), print::transfer(None).wrap_async_write(spool)).await?;
            partial.seek(SeekFrom::Start(0))?;
            return tree::unpack(partial, &local).with_context(failed);
        }
        self.read(found.size.0, spool).await?;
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
