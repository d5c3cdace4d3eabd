//! The web console: static files, served from inside the binary. It is a client of /v1 like any other.

use axum::Router;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;

/// The page holds a key and shows what guests wrote. So it loads only its own files, talks only to its own origin, and
/// has no way to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

struct Asset {
    path: &'static str,
    media_type: &'static str,
    /// The file's `ETag`.
    tag: &'static str,
    content: &'static [u8],
}

static ASSETS: &[Asset] = include!(concat!(env!("OUT_DIR"), "/assets.rs"));

impl Asset {
    fn respond(&self, request: &HeaderMap) -> Response {
        let headers = [
            ("content-type", self.media_type),
            ("content-security-policy", POLICY),
            ("x-content-type-options", "nosniff"),
            ("referrer-policy", "no-referrer"),
            ("cross-origin-resource-policy", "same-origin"),
            // Asked about each time, so that an update never leaves a mixture of two versions.
            ("cache-control", "no-cache"),
            ("etag", self.tag),
        ];
        let known = request.get(header::IF_NONE_MATCH).and_then(|tags| tags.to_str().ok());
        match known.is_some_and(|tags| tags.contains(self.tag)) {
            true => (StatusCode::NOT_MODIFIED, headers).into_response(),
            false => (headers, self.content).into_response(),
        }
    }
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let home = || get(async || Redirect::temporary("/console/"));
    ASSETS.iter().fold(Router::new().route("/", home()).route("/console", home()), |router, asset| {
        let path = format!("/console/{}", if asset.path == "index.html" { "" } else { asset.path });
        router.route(&path, get(async move |request: HeaderMap| asset.respond(&request)))
    })
}
