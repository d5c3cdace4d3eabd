//! A sandbox's console.

use axum::response::Response;
use futures_util::stream;
use mayfly_types::Encoding;
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use crate::http::auth::{Look, Scope};
use crate::http::extract::Query;
use crate::http::reply::{self, Result};
use crate::http::sse;
use crate::http::text::Decoder;

/// A longer line is sent in parts.
const MAX_LINE: usize = 16 * 1024;

#[derive(Default, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// `true` or `1` streams events until the sandbox ends.
    #[serde(deserialize_with = "mayfly_types::switch")]
    follow: bool,
    /// Accepted for other platforms' clients. A console is one stream.
    stream: Option<String>,
}

/// Read the last 256 KiB of the console.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/logs", params(("id" = String, Path), Options),
    responses((status = 200, description = "Text; with `follow`, events `line`", content(("text/plain"), ("text/event-stream")))))]
pub async fn logs(scope: Scope<Look>, Query(options): Query<Options>) -> Result<Response> {
    let mut console = scope.host.guests.console(&scope.caller, &scope.id).await?;
    if !options.follow {
        let text = String::from_utf8_lossy(&console.read().await?).into_owned();
        return Ok(reply::streamed("text/plain; charset=utf-8", stream::iter([Ok(text)])));
    }
    Ok(sse::respond(async_stream::try_stream! {
        let mut decoder = Decoder::new(Encoding::Utf8);
        let mut line = String::new();
        while let Some(bytes) = console.follow().await? {
            for piece in decoder.push(&bytes).split_inclusive('\n') {
                line += piece;
                if line.ends_with('\n') || line.len() >= MAX_LINE {
                    yield sse::event("line", &json!({"line": line.trim_end_matches('\n')}))?;
                    line.clear();
                }
            }
        }
        line += &decoder.finish();
        if !line.is_empty() {
            yield sse::event("line", &json!({"line": line}))?;
        }
    }))
}
