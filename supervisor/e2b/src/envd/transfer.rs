//! envd's `/files`: contents going in and out.

use std::collections::BTreeMap;
use std::io::Write;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use mayfly_body::{Part, Parts};
use mayfly_protocol::Attributes;
use mayfly_types::{Error, Result, limits};
use serde_json::json;

use crate::envd::filesystem;
use crate::envd::visitor::{FileQuery, Visitor};
use crate::wire::reply::unsupported;
use crate::wire::values::text;

/// The most metadata that a file may have, counting the prefix of each name.
const MAX_METADATA_BYTES: usize = 4096;
const PREFIX_BYTES: usize = "user.e2b.".len();
const MAX_FILES: usize = 10_000;
/// How much is inflated at a time. It grows to a thousand times its size at most.
const INFLATE_BYTES: usize = 1024;

/// The guest wrote it, and it may be served at the console's origin, so no browser is to show it.
pub fn attachment(content: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, "sandbox"),
    ];
    (headers, Body::from_stream(content)).into_response()
}

pub async fn download(visitor: &Visitor, query: FileQuery) -> Result<Response> {
    let path = query.path.ok_or_else(|| Error::invalid("`path` is missing"))?;
    let name = path.rsplit('/').next().unwrap_or_default();
    let name = percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string();
    let content = attachment(visitor.access().await?.fetch(visitor.spot(path)).await?);
    Ok(([(header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}"))], content).into_response())
}

fn metadata(headers: &HeaderMap) -> Result<BTreeMap<String, String>> {
    let mut metadata = BTreeMap::new();
    for (name, value) in
        headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix("x-metadata-")?, value)))
    {
        limits::filled("a name in the metadata", name, 255 - PREFIX_BYTES)?;
        let value =
            value.to_str().map_err(|_| Error::invalid(format!("the metadata {name:?} is not printable ASCII")))?;
        metadata.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    let bytes = metadata.iter().map(|(name, value)| PREFIX_BYTES + name.len() + value.len()).sum();
    limits::at_most("the metadata", bytes, MAX_METADATA_BYTES, "bytes")?;
    Ok(metadata)
}

fn inflated(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> BoxStream<'static, Result<Bytes>> {
    let malformed = |error| Error::invalid(format!("the body is not gzip: {error}"));
    let inflated = async_stream::try_stream! {
        let mut pieces = Box::pin(pieces);
        let mut decoder = flate2::write::MultiGzDecoder::new(Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            for at in (0..piece.len()).step_by(INFLATE_BYTES) {
                decoder.write_all(&piece[at..piece.len().min(at + INFLATE_BYTES)]).map_err(malformed)?;
                if decoder.get_ref().len() >= mayfly_protocol::frame::MAX_DATA {
                    yield Bytes::from(std::mem::take(decoder.get_mut()));
                }
            }
        }
        yield decoder.finish().map_err(malformed)?.into();
    };
    inflated.try_filter(|piece: &Bytes| std::future::ready(!piece.is_empty())).boxed()
}

pub async fn upload(visitor: &Visitor, query: FileQuery, request: Request) -> Result<Response> {
    let (parts, body) = request.into_parts();
    let metadata = metadata(&parts.headers)?;
    let pieces = mayfly_body::pieces(body);
    let pieces = match text(&parts.headers, "content-encoding").unwrap_or("identity") {
        "identity" => pieces.boxed(),
        "gzip" => inflated(pieces),
        other => return Err(unsupported(format!("the encoding {other:.64?}"))),
    };
    let access = visitor.access().await?;
    let store = async |path: Option<String>, content: BoxStream<'static, Result<Bytes>>| {
        let spot = visitor.spot(path.ok_or_else(|| Error::invalid("`path` is missing"))?);
        let entry = access.store(spot, Attributes::default(), metadata.clone(), true, content).await?;
        Ok::<_, Error>(
            json!({"name": filesystem::name(&entry), "type": "file", "path": entry.path, "metadata": metadata}),
        )
    };
    let Some(boundary) = text(&parts.headers, "content-type").and_then(Parts::boundary) else {
        return Ok(axum::Json([store(query.path, pieces).await?]).into_response());
    };
    let mut parts = Parts::new(pieces, boundary);
    let mut written = Vec::new();
    while let Some(Part { name, file_name, content }) = parts.next().await? {
        if name != "file" {
            return Err(Error::invalid(format!("the form has the part {name:.64?}, and takes only `file`")));
        } else if query.path.is_some() && !written.is_empty() {
            return Err(Error::invalid("`path` goes with one file; several are each named by their `filename`"));
        } else if query.path.is_none() && query.signature.is_some() {
            return Err(Error::invalid("a signed URL needs a `path`"));
        }
        limits::at_most("the form", written.len() + 1, MAX_FILES, "files")?;
        written.push(store(query.path.clone().or(file_name), content).await?);
    }
    Ok(axum::Json(written).into_response())
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};

    use super::*;

    #[test]
    fn a_bomb_is_inflated_a_little_at_a_time_and_a_cut_one_is_an_error() {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(&vec![7; 8 << 20]).unwrap();
        let packed = Bytes::from(encoder.finish().unwrap());
        let sizes = |packed| inflated(stream::iter([Ok(packed)])).map_ok(|piece| piece.len()).try_collect::<Vec<_>>();
        let whole = sizes(packed.clone()).now_or_never().unwrap().unwrap();
        assert_eq!(whole.iter().sum::<usize>(), 8 << 20);
        assert!(whole.iter().all(|size| *size < 2 << 20), "{whole:?}");
        assert!(sizes(packed.slice(..packed.len() - 4)).now_or_never().unwrap().is_err());
    }
}
