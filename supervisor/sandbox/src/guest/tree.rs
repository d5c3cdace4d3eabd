//! Calls on a guest's files on behalf of one of its users, and watches on its directories.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures_util::Stream;
use mayfly_protocol::{Attributes, Entry, MAX_CHANGES, Noticed, Operation, Place, Reply, Request};
use mayfly_types::{Result, limits, new_id};
use serde_json::json;

use crate::guest::access::{Access, unexpected};

fn entry_of(reply: Reply) -> Result<Entry> {
    if let Reply::Entry(entry) = reply { Ok(entry) } else { Err(unexpected()) }
}

/// A path in a guest, and the place that it is resolved from.
#[derive(Clone)]
pub struct Spot {
    pub place: Place,
    pub path: String,
}

impl Spot {
    fn request(self, operation: Operation) -> Result<Request> {
        limits::text("path", &self.path, limits::PATH_BYTES)?;
        if let Place::Home(user) = &self.place {
            limits::filled("the user", user, limits::NAME_BYTES)?;
        }
        Ok(Request::Operate { place: self.place, path: self.path, operation })
    }
}

impl Access {
    /// Carries out an operation that takes as long as the guest's disk does.
    async fn operate(&self, spot: Spot, operation: Operation) -> Result<Reply> {
        let mut call = self.open(&spot.request(operation)?).await?;
        self.wait(call.receiver.reply()).await
    }

    /// Carries out an operation that changes a file, and logs it as `event`.
    async fn alter(&self, spot: Spot, operation: Operation, event: &'static str) -> Result<Entry> {
        let detail = json!({"path": spot.path});
        let altered = entry_of(self.operate(spot, operation).await?)?;
        self.log(event, detail).await;
        Ok(altered)
    }

    pub async fn describe(&self, spot: Spot) -> Result<Entry> {
        entry_of(self.ask(&spot.request(Operation::Describe)?).await?)
    }

    /// Lists a directory, down to `depth` levels.
    pub async fn walk(&self, spot: Spot, depth: u32) -> Result<Vec<Entry>> {
        self.list(&spot.request(Operation::List { depth })?, limits::DIRECTORY_ENTRIES, entry_of).await
    }

    pub async fn make_directory(&self, spot: Spot, attributes: Attributes, parents: bool) -> Result<Entry> {
        self.alter(spot, Operation::MakeDirectory { attributes, parents }, "file.written").await
    }

    pub async fn change_attributes(&self, spot: Spot, attributes: Attributes) -> Result<Entry> {
        self.alter(spot, Operation::Change(attributes), "file.changed").await
    }

    pub async fn rename(&self, spot: Spot, to: String) -> Result<Entry> {
        limits::text("the destination", &to, limits::PATH_BYTES)?;
        let detail = json!({"path": spot.path, "to": to});
        let moved = entry_of(self.operate(spot, Operation::Move { to }).await?)?;
        self.log("file.moved", detail).await;
        Ok(moved)
    }

    pub async fn delete(&self, spot: Spot) -> Result<()> {
        let detail = json!({"path": spot.path});
        self.operate(spot, Operation::Remove).await?;
        self.log("file.removed", detail).await;
        Ok(())
    }

    /// Reads a file. The stream ends in an error if the file did not arrive whole.
    pub async fn fetch(self, spot: Spot) -> Result<impl Stream<Item = Result<Bytes>>> {
        let (first, call) = self.call(&spot.request(Operation::Read)?).await?;
        entry_of(first)?;
        Ok(self.download(call))
    }

    /// Writes a file in place. If `body` fails, the file has what had arrived.
    pub async fn store(
        &self,
        spot: Spot,
        attributes: Attributes,
        metadata: BTreeMap<String, String>,
        replace: bool,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<Entry> {
        let path = spot.path.clone();
        let (_, call) = self.call(&spot.request(Operation::Write { attributes, metadata, replace })?).await?;
        let written = entry_of(self.upload(call, body).await?)?;
        self.log("file.written", json!({"path": path, "size": written.size})).await;
        Ok(written)
    }

    /// Begins to watch a directory, and gives the watch's id.
    pub async fn watch(&self, spot: Spot, recursive: bool, entries: bool) -> Result<String> {
        let id = new_id("watch");
        self.operate(spot, Operation::Watch { id: id.clone(), recursive, entries }).await?;
        Ok(id)
    }

    /// Gives the changes that a watch has noticed since it was last asked. Even with `wait` there may be none.
    pub async fn changes(&self, id: &str, wait: bool) -> Result<Vec<Noticed>> {
        limits::filled("the watch's id", id, limits::NAME_BYTES)?;
        let noticed = |reply| if let Reply::Noticed(noticed) = reply { Ok(noticed) } else { Err(unexpected()) };
        self.list(&Request::Changes { id: id.into(), wait }, MAX_CHANGES, noticed).await
    }

    pub async fn unwatch(&self, id: &str) -> Result<()> {
        limits::filled("the watch's id", id, limits::NAME_BYTES)?;
        self.ask(&Request::Unwatch { id: id.into() }).await?;
        Ok(())
    }
}
