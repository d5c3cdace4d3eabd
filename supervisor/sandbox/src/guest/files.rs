//! The API's calls on files in a guest, which take absolute paths.

use bytes::Bytes;
use futures_util::Stream;
use jiff::Timestamp;
use mayfly_protocol::{FileTime, Reply, Request};
use mayfly_types::{ByteCount, Directory, FileInfo, Result, WriteFile, limits};
use serde_json::json;

use crate::guest::access::{Access, unexpected};

/// A name has at most 255 bytes, and each that is not UTF-8 becomes three.
const MAX_NAME_BYTES: usize = 3 * 255;

impl Access {
    pub async fn stat(&self, path: String) -> Result<FileInfo> {
        limits::path(&path)?;
        file_of(self.ask(&Request::Stat { path }).await?)
    }

    /// Lists a directory, in the order of its entries' names.
    pub async fn list_directory(&self, path: String) -> Result<Directory> {
        limits::path(&path)?;
        let request = Request::ListDir { path: path.clone() };
        let mut entries = self.list(&request, limits::DIRECTORY_ENTRIES, file_of).await?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(Directory { path, entries })
    }

    pub async fn remove(&self, path: String) -> Result<()> {
        limits::path(&path)?;
        let mut call = self.open(&Request::Remove { path: path.clone() }).await?;
        self.wait(call.receiver.done()).await?;
        self.log("file.removed", json!({"path": path})).await;
        Ok(())
    }

    /// Reads a file. The stream ends in an error if the file did not arrive whole.
    pub async fn read_file(self, path: String) -> Result<impl Stream<Item = Result<Bytes>>> {
        limits::path(&path)?;
        let (first, call) = self.call(&Request::ReadFile { path }).await?;
        file_of(first)?;
        Ok(self.download(call))
    }

    /// Writes a file. If `body` fails, the old file stays as it was.
    pub async fn write_file(&self, target: WriteFile, body: impl Stream<Item = Result<Bytes>>) -> Result<FileInfo> {
        let mode = target.checked_mode()?;
        let modified = target.modified_at.map(file_time);
        let request = Request::WriteFile { path: target.path.clone(), mode, user: target.user, modified };
        let (_, call) = self.call(&request).await?;
        let written = file_of(self.upload(call, body).await?)?;
        self.log("file.written", json!({"path": target.path, "size": written.size})).await;
        Ok(written)
    }
}

fn file_time(time: Timestamp) -> FileTime {
    let total = time.as_nanosecond();
    FileTime { seconds: total.div_euclid(1_000_000_000) as i64, nanoseconds: total.rem_euclid(1_000_000_000) as u32 }
}

fn file_of(reply: Reply) -> Result<FileInfo> {
    match reply {
        Reply::File(file) if file.name.len() <= MAX_NAME_BYTES => Ok(FileInfo {
            name: file.name,
            is_dir: file.is_dir,
            is_symlink: file.is_symlink,
            size: ByteCount(file.size),
            mode: format!("{:04o}", file.mode),
            mtime: file.mtime,
            modified_at: Timestamp::new(file.mtime, file.mtime_nanoseconds as i32).ok(),
        }),
        _ => Err(unexpected()),
    }
}
