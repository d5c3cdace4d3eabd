//! One call to an HTTP connection.

use mayfly_outbound::CallError;
use mayfly_types::{Code, ConnectionType, Error, METHODS, Result};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, Method, Url};

use crate::answer::{Answer, unreachable};
use crate::rules::grants;
use crate::rules::target::is_plain_header;
use crate::service::broker::Broker;
use crate::service::connections::Granted;

/// The headers that a caller may send, beside those that describe content.
///
/// Others could change the method, the server or the path, or ask for a secret that
/// the server echoes in pieces too small to be found.
const CALLERS_HEADERS: [&str; 5] = ["idempotency-key", "if-match", "if-modified-since", "if-none-match", "prefer"];

pub struct HttpRequest {
    pub method: String,
    /// A path below the connection's URL, with its query.
    pub target: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// A request that has passed every check.
pub struct Permit<'a> {
    granted: &'a Granted,
    request: reqwest::RequestBuilder,
}

pub(crate) fn header_map<'a>(headers: impl Iterator<Item = (&'a String, &'a String)>) -> Result<HeaderMap> {
    let parse = |(name, value): (&String, &String)| {
        let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
        header.ok_or_else(|| Error::invalid(format!("the header {:?} cannot be sent", format!("{name:.100}"))))
    };
    headers.map(parse).collect()
}

/// The saved URL's own query stays, and cannot be overridden.
fn below(base: &Url, target: &str) -> Result<Url> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let mut url = base.clone();
    url.set_path(&format!("{}{path}", base.path().trim_end_matches('/')));
    url.set_query(Some(query));
    if url.query_pairs().any(|(name, _)| base.query_pairs().any(|(own, _)| own.eq_ignore_ascii_case(&name))) {
        return Err(Code::Forbidden.with("the query has a parameter that the connection sets itself"));
    }
    let parts: Vec<_> = base.query().into_iter().chain([query]).filter(|part| !part.is_empty()).collect();
    url.set_query(Some(parts.join("&")).filter(|query| !query.is_empty()).as_deref());
    Ok(url)
}

impl Broker {
    /// Makes a client that can reach only the connection's server. The errors here do not name that server.
    pub(crate) async fn client_of(&self, granted: &Granted) -> Result<Client> {
        self.require_saved(granted).await?;
        self.outbound.checked_client(&granted.target.url()?).await.map_err(|error| {
            let why = match error {
                CallError::Refused(_) => "has an address that the operator has not opened",
                CallError::Failed(_) => "cannot be found",
            };
            Code::ConnectionFailed.with(format!("the connection's server {why}"))
        })
    }

    /// Checks a request. Nothing is sent yet, so a refusal costs nothing.
    pub async fn permit<'a>(&self, granted: &'a Granted, request: HttpRequest) -> Result<Permit<'a>> {
        let HttpRequest { method, target, headers, body } = request;
        let method = method.to_ascii_uppercase();
        if granted.saved.kind != ConnectionType::Http || !METHODS.contains(&&*method) {
            return Err(Code::Forbidden.with(format!("the connection takes no {method:.20} request")));
        }
        grants::check_http(&granted.grants, &method, &target, &body)?;
        let is_passed = |name: &str| is_plain_header(name) || CALLERS_HEADERS.contains(&&*name.to_ascii_lowercase());
        let mut all =
            header_map(headers.iter().filter(|(name, _)| is_passed(name)).map(|(name, value)| (name, value)))?;
        all.insert("accept-encoding", HeaderValue::from_static("gzip"));
        all.extend(header_map(granted.target.headers.iter())?);
        let method = method.parse::<Method>().map_err(Error::invalid)?;
        let url = below(&granted.target.url()?, &target)?;
        let has_body = !matches!(method, Method::GET | Method::HEAD | Method::OPTIONS);
        let request = self.client_of(granted).await?.request(method, url).headers(all);
        Ok(Permit { granted, request: if has_body { request.body(body) } else { request } })
    }
}

impl Permit<'_> {
    /// A redirect is given as it is, and not followed.
    pub async fn send(self) -> Result<Answer> {
        let scrubber = &self.granted.scrubber;
        Answer::of(self.request.send().await.map_err(|error| scrubber.error(unreachable(error)))?, scrubber)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_goes_below_the_saved_url() {
        let base = Url::parse("https://a.test/v1/?key=k").unwrap();
        assert_eq!(below(&base, "/a b?q=1#x").unwrap().as_str(), "https://a.test/v1/a%20b?key=k&q=1%23x");
        assert_eq!(below(&base, "/@evil.test").unwrap().as_str(), "https://a.test/v1/@evil.test?key=k");
        assert_eq!(below(&base, "/?%4Bey=mine").unwrap_err().code, Code::Forbidden);
    }
}
