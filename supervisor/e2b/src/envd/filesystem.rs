//! envd's service `filesystem.Filesystem`.

use axum::body::Body;
use axum::http::HeaderMap;
use futures_util::StreamExt;
use jiff::Timestamp;
use mayfly_protocol::{Attributes, Entry, Happening, Noticed};
use mayfly_types::{Code, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::envd::visitor::Visitor;
use crate::wire::connect::{self, Messages, Pace, Replies};
use crate::wire::reply::unsupported;
use crate::wire::values;

pub const SERVICE: &str = "/filesystem.Filesystem/";
/// Attempts to ask a watch again, such as after a snapshot.
const MAX_RESUMES: u32 = 3;

/// The fields of all its requests.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Asked {
    path: String,
    depth: u32,
    source: String,
    destination: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
    /// No kind of mount is refused.
    #[serde(rename = "allowNetworkMounts")]
    _allow_network_mounts: bool,
}

pub enum Kind {
    File,
    Directory,
    /// A symbolic link that leads nowhere.
    Link,
    Other,
}

pub fn kind(entry: &Entry) -> Kind {
    match entry.mode >> 12 {
        0o10 => Kind::File,
        0o04 => Kind::Directory,
        0o12 => Kind::Link,
        _ => Kind::Other,
    }
}

pub fn name(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

/// The guest chose it, and the SDKs take only years of four digits.
pub fn time(unix_ms: i64) -> String {
    values::time(Timestamp::from_millisecond(unix_ms.max(0)).unwrap_or_default())
}

fn describe(entry: &Entry) -> Value {
    let (letter, kind) = match kind(entry) {
        Kind::Directory => ('d', "FILE_TYPE_DIRECTORY"),
        Kind::Link => ('L', "FILE_TYPE_SYMLINK"),
        Kind::File | Kind::Other => ('-', "FILE_TYPE_FILE"),
    };
    let rights =
        "rwxrwxrwx".char_indices().map(|(at, right)| if entry.mode & (0o400 >> at) == 0 { '-' } else { right });
    let permissions = String::from_iter([if entry.target.is_some() { 'L' } else { letter }].into_iter().chain(rights));
    json!({
        "name": name(entry), "type": kind, "path": entry.path, "size": entry.size.to_string(),
        "mode": entry.mode & 0o777, "permissions": permissions, "owner": entry.owner, "group": entry.group,
        "modifiedTime": time(entry.times[1]), "symlinkTarget": entry.target, "metadata": entry.metadata,
    })
}

fn event(Noticed { name, what, entry }: Noticed) -> Value {
    let kind = match what {
        Happening::Create => "EVENT_TYPE_CREATE",
        Happening::Write => "EVENT_TYPE_WRITE",
        Happening::Remove => "EVENT_TYPE_REMOVE",
        Happening::Rename => "EVENT_TYPE_RENAME",
        Happening::Chmod => "EVENT_TYPE_CHMOD",
    };
    json!({"name": name, "type": kind, "entry": entry.as_ref().map(describe)})
}

pub async fn call(visitor: &Visitor, method: &str, body: Body) -> Result<Value> {
    let asked: Asked = connect::message(body).await?;
    let access = visitor.access().await?;
    let spot = visitor.spot(asked.path);
    let entry = |entry| json!({"entry": describe(&entry)});
    Ok(match method {
        "Stat" => entry(access.describe(spot).await?),
        "MakeDir" => entry(access.make_directory(spot, Attributes::default(), true).await?),
        "Move" => entry(access.rename(visitor.spot(asked.source), asked.destination).await?),
        "ListDir" => json!({"entries": Vec::from_iter(access.walk(spot, asked.depth).await?.iter().map(describe))}),
        "Remove" => match access.delete(spot).await {
            Err(error) if error.code != Code::NotFound => return Err(error),
            _ => json!({}),
        },
        "CreateWatcher" => json!({"watcherId": access.watch(spot, asked.recursive, asked.include_entry).await?}),
        "GetWatcherEvents" => {
            json!({"events": Vec::from_iter(access.changes(&asked.watcher_id, false).await?.into_iter().map(event))})
        }
        "RemoveWatcher" => access.unwatch(&asked.watcher_id).await.map(|()| json!({}))?,
        _ => return Err(unsupported(format_args!("the call {SERVICE}{method:.64}"))),
    })
}

/// A watch that ends with its stream.
struct Watch {
    access: std::sync::Arc<mayfly_interfaces::Access>,
    id: String,
}

impl Drop for Watch {
    fn drop(&mut self) {
        let access = self.access.clone();
        let id = std::mem::take(&mut self.id);
        tokio::spawn(async move {
            // guest-init forgets one that nobody asks about.
            access.unwatch(&id).await.unwrap_or_else(|error| tracing::debug!("cannot end a watch: {error}"));
        });
    }
}

pub async fn stream(
    visitor: &Visitor,
    method: &str,
    headers: &HeaderMap,
    mut messages: Messages,
) -> Result<(Pace, Replies)> {
    if method != "WatchDir" {
        return Err(unsupported(format_args!("the stream {SERVICE}{method:.64}")));
    }
    let pace = Pace::of(headers, json!({"keepalive": {}}))?;
    let asked: Asked = messages.first().await?;
    let access = visitor.access().await?;
    let id = access.watch(visitor.spot(asked.path), asked.recursive, asked.include_entry).await?;
    let watch = Watch { access: access.into(), id };
    let events = async_stream::try_stream! {
        let watch = watch;
        let mut resumes = 0;
        yield json!({"start": {}});
        loop {
            match watch.access.changes(&watch.id, true).await {
                Err(error) if error.code == Code::GuestUnresponsive && resumes < MAX_RESUMES => resumes += 1,
                changes => {
                    resumes = 0;
                    for change in changes? {
                        yield json!({"filesystem": event(change)});
                    }
                }
            }
        }
    };
    Ok((pace, events.boxed()))
}
