//! Checks a call that a user has described.

use mayfly_types::{Error, HttpCall, Result, limits};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Method, Url};

const METHODS: [Method; 5] = [Method::DELETE, Method::POST, Method::PUT, Method::PATCH, Method::GET];
/// These headers describe the connection, which is for the client to do.
const RESERVED_HEADERS: [&str; 5] = ["host", "connection", "content-length", "transfer-encoding", "upgrade"];

/// A call that is well formed. Its errors never repeat its URL's path or its headers, which may be secret.
pub struct Request {
    pub(crate) method: Method,
    pub(crate) url: Url,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Option<String>,
}

impl Request {
    pub fn new(call: &HttpCall) -> Result<Self> {
        let method = parse_method(call.method.as_deref().unwrap_or("DELETE"))?;
        let url = parse_url(&call.url)?;
        limits::at_most("headers", call.headers.len(), limits::HEADERS, "entries")?;
        limits::at_most("body", call.body.as_ref().map_or(0, String::len), limits::CALL_BODY_BYTES, "bytes")?;
        let mut headers = HeaderMap::new();
        for (name, value) in &call.headers {
            add_header(&mut headers, name, value)?;
        }
        Ok(Self { method, url, headers, body: call.body.clone() })
    }

    /// Gives what may be shown of the call: the method and the server.
    pub fn describe(&self) -> String {
        format!("{} {}", self.method, self.url.origin().ascii_serialization())
    }
}

fn parse_method(text: &str) -> Result<Method> {
    let known = METHODS.into_iter().find(|method| method.as_str().eq_ignore_ascii_case(text));
    known.ok_or_else(|| Error::invalid("`method` must be DELETE, POST, PUT, PATCH or GET"))
}

fn parse_url(text: &str) -> Result<Url> {
    limits::filled("url", text, limits::URL_BYTES)?;
    let url = Url::parse(text).map_err(|error| Error::invalid(format!("`url` is not a URL: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(Error::invalid("`url` must begin with http:// or https://"));
    }
    Ok(url)
}

fn add_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<()> {
    limits::filled("a name in headers", name, limits::NAME_BYTES)?;
    limits::text(&format!("headers.{name}"), value, limits::URL_BYTES)?;
    let refusal = || Error::invalid(format!("the header {name:?} cannot be sent as it is"));
    let name = HeaderName::try_from(name).map_err(|_| refusal())?;
    let value = HeaderValue::try_from(value).map_err(|_| refusal())?;
    if RESERVED_HEADERS.contains(&name.as_str()) {
        return Err(refusal());
    }
    headers.append(name, value);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(url: &str) -> Result<Request> {
        Request::new(&HttpCall { url: url.into(), ..HttpCall::default() })
    }

    #[test]
    fn only_the_server_is_ever_shown() {
        assert_eq!(
            request("https://me:secret@a.test:8443/secret?secret").unwrap().describe(),
            "DELETE https://a.test:8443"
        );
        let split = HttpCall {
            url: "http://a.test".into(),
            headers: [("A".into(), "secret\r\nB: c".into())].into(),
            ..HttpCall::default()
        };
        for refused in [Request::new(&split), request("file:///secret"), request("secret")] {
            assert!(!refused.err().unwrap().error.contains("secret"));
        }
    }
}
