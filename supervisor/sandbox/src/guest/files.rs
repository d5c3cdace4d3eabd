//! Files in a guest. Contents pass through in pieces; the host never holds or interprets one.

use bytes::Bytes;
use futures_util::Stream;
use mayfly_protocol::frame::{Frame, Sender};
use mayfly_protocol::{Call, Reply, Request};
use mayfly_types::{ByteCount, Directory, FileInfo, Result, WriteFile, limits};
use serde_json::json;

use crate::guest::access::{Access, unexpected};

/// A name has at most 255 bytes, and each that is not UTF-8 becomes three.
const MAX_NAME_BYTES: usize = 3 * 255;

fn file(reply: Reply) -> Result<FileInfo> {
    match reply {
        Reply::File(file) if file.name.len() <= MAX_NAME_BYTES => Ok(FileInfo {
            name: file.name,
            is_dir: file.is_dir,
            is_symlink: file.is_symlink,
            size: ByteCount(file.size),
            mode: format!("{:04o}", file.mode),
            mtime: file.mtime,
        }),
        _ => Err(unexpected()),
    }
}

impl Access {
    pub async fn stat(&self, path: String) -> Result<FileInfo> {
        limits::path(&path)?;
        file(self.call(&Request::Stat { path }).await?.0)
    }

    pub async fn list_directory(&self, path: String) -> Result<Directory> {
        limits::path(&path)?;
        let mut entries = self.list(&Request::ListDir { path: path.clone() }, limits::DIRECTORY_ENTRIES, file).await?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(Directory { path, entries })
    }

    pub async fn remove(&self, path: String) -> Result<()> {
        limits::path(&path)?;
        let (_sender, mut call) = self.open(&Request::Remove { path: path.clone() }).await?;
        self.wait(call.done()).await?;
        self.log("file.removed", json!({"path": path})).await;
        Ok(())
    }

    /// The stream ends in an error if the file did not arrive whole.
    pub async fn read_file(self, path: String) -> Result<impl Stream<Item = Result<Bytes>>> {
        limits::path(&path)?;
        let (first, sender, call) = self.call(&Request::ReadFile { path }).await?;
        file(first).map(|_| self.download(sender, call))
    }

    pub(crate) fn download(self, sender: Sender, call: Call) -> impl Stream<Item = Result<Bytes>> {
        futures_util::stream::try_unfold((self, sender, call), |(access, sender, mut call)| async {
            match access.promptly(call.next()).await? {
                Frame::Bytes(_, bytes) => Ok(Some((bytes, (access, sender, call)))),
                Frame::End => Ok(None),
                Frame::Message(_) => Err(unexpected()),
            }
        })
    }

    /// If `body` fails, the old file stays as it was.
    pub async fn write_file(&self, target: WriteFile, body: impl Stream<Item = Result<Bytes>>) -> Result<FileInfo> {
        let mode = target.checked_mode()?;
        let (_, sender, call) =
            self.call(&Request::WriteFile { path: target.path.clone(), mode, user: target.user }).await?;
        let written = file(self.upload(sender, call, body).await?)?;
        self.log("file.written", json!({"path": target.path, "size": written.size})).await;
        Ok(written)
    }
}
