//! Archives to and from files: exports, imports and backups.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use reqwest::Body;
use serde::de::DeserializeOwned;

use crate::client::{Call, CallResult};
use crate::ui::print;

/// Saves a reply in a file. The file appears only once it is whole, and only its owner can read it. `-` is standard output.
pub async fn download(call: Call, path: &Path) -> Result<()> {
    let directory = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let failed = || format!("cannot write {}", path.display());
    let mut file = (path != Path::new("-"))
        .then(|| tempfile::NamedTempFile::new_in(directory))
        .transpose()
        .with_context(failed)?;
    let mut response = print::with_spinner("Preparing", call.send()).await?;
    let bar = print::transfer(None);
    while let Some(bytes) = response.chunk().await.context("it was cut short: the supervisor's log says why")? {
        bar.inc(bytes.len() as u64);
        match &mut file {
            Some(file) => file.write_all(&bytes).with_context(failed)?,
            None => std::io::stdout().write_all(&bytes)?,
        }
    }
    let Some(file) = file else { return Ok(std::io::stdout().flush()?) };
    file.as_file().sync_all().with_context(failed)?;
    file.persist(path).map(drop).with_context(failed)
}

pub async fn upload<T: DeserializeOwned>(call: Call, path: &Path) -> CallResult<T> {
    call.body(open(path).await?).fetch().await
}

/// Makes a request's body of the file at a path, or of standard input for `-`.
pub async fn open(path: &Path) -> Result<Body> {
    let path = if path == Path::new("-") { Path::new("/dev/stdin") } else { path };
    let file = tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?;
    body(file).await
}

/// Makes a request's body of a file, and shows the progress of sending it.
pub async fn body(file: tokio::fs::File) -> Result<Body> {
    let bar = print::transfer(Some(file.metadata().await?).filter(|found| found.is_file()).map(|found| found.len()));
    let pieces = tokio_util::io::ReaderStream::with_capacity(file, 1 << 18);
    Ok(Body::wrap_stream(pieces.inspect_ok(move |piece| bar.inc(piece.len() as u64))))
}
