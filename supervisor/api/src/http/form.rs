//! The bodies of builds: a form, URL-encoded or multipart, or one tar. Two are the same request if their contents are.

use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::header;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use mayfly_templates::{Spool, Uploads};
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{BuildTemplate, Error, Result, limits};

use crate::backend::Backend;
use crate::http::extract::{claim, gather, parse_form, steady_pieces};
use crate::http::reply::Failure;

/// This comes after a `Scope`, which has checked the caller.
pub struct BuildForm(pub BuildTemplate, pub Uploads, pub IdempotencyKey);

/// Gives the text fields, URL-encoded.
async fn read_parts(mut parts: mayfly_body::Parts, uploads: &mut Uploads) -> Result<String> {
    let mut fields = Vec::new();
    let mut room = limits::JSON_BODY_BYTES;
    while let Some(mayfly_body::Part { name, file_name, content }) = parts.next().await? {
        if file_name.is_some() {
            uploads.add(&name, content).await?;
            continue;
        }
        let value = gather(content, room).await?;
        room = room
            .checked_sub(name.len() + value.len() + 1)
            .ok_or_else(|| Error::invalid("the form has too many fields"))?;
        let value = String::from_utf8(value).map_err(|_| Error::invalid(format!("`{name:.100}` is not UTF-8 text")))?;
        fields.push((name, value));
    }
    serde_html_form::to_string(fields).map_err(Error::internal)
}

/// Begins the uploads of a request whose caller a `Scope` has checked.
fn uploads_for(parts: &Parts, backend: &Backend) -> Result<Uploads> {
    let caller = parts.extensions.get::<Caller>().ok_or_else(|| Error::internal("the caller is not known"))?;
    Ok(backend.services()?.builds.uploads(caller))
}

async fn read(parts: &Parts, body: axum::body::Body, backend: &Backend) -> Result<(BuildTemplate, Uploads)> {
    let kind = parts.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let mut uploads = uploads_for(parts, backend)?;
    let pieces = steady_pieces(body);
    let fields = match mayfly_body::Parts::boundary(kind) {
        Some(boundary) => read_parts(mayfly_body::Parts::new(pieces, boundary), &mut uploads).await?.into(),
        None if kind.starts_with("application/x-www-form-urlencoded") => {
            gather(pieces, limits::JSON_BODY_BYTES).await?
        }
        None => {
            return Err(Error::invalid("the body must be multipart/form-data or application/x-www-form-urlencoded"));
        }
    };
    Ok((parse_form("the form", &fields)?, uploads))
}

impl FromRequest<Arc<Backend>> for BuildForm {
    type Rejection = Response;

    async fn from_request(request: Request, backend: &Arc<Backend>) -> Result<Self, Response> {
        let (parts, body) = request.into_parts();
        let refuse = |error| Failure(error).into_response();
        let (form, uploads) = read(&parts, body, backend).await.map_err(refuse)?;
        let same = serde_json::json!([parts.uri.path(), form, uploads.digests().map_err(refuse)?]);
        Ok(Self(form, uploads, claim(&parts, backend, same).await.map_err(|reply| *reply)?))
    }
}

/// A query, and a body that has been set aside.
pub struct Spooled<T>(pub T, pub Spool, pub IdempotencyKey);

impl<T: serde::de::DeserializeOwned + Send> FromRequest<Arc<Backend>> for Spooled<T> {
    type Rejection = Response;

    async fn from_request(request: Request, backend: &Arc<Backend>) -> Result<Self, Response> {
        let (parts, body) = request.into_parts();
        let refuse = |error| Failure(error).into_response();
        let query = parse_form("the query", parts.uri.query().unwrap_or_default().as_bytes()).map_err(refuse)?;
        let spool = uploads_for(&parts, backend).map_err(refuse)?.spool(steady_pieces(body)).await.map_err(refuse)?;
        let same = serde_json::json!([parts.uri.to_string(), spool.digest]);
        Ok(Self(query, spool, claim(&parts, backend, same).await.map_err(|reply| *reply)?))
    }
}
