//! Requests and their replies.

use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::support::text::assert_contains;

/// Where a rig's supervisor listens, in the rig's network namespace.
pub const URL: &str = "http://127.0.0.1:7878";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(900);

/// A client with one key. It keeps no connection, so none is counted as a leak.
#[derive(Clone)]
pub struct Api {
    http: Client,
    url: String,
    pub key: String,
}

/// A reply that has been read to its end.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    pub fn read(response: Response) -> reqwest::Result<Self> {
        Ok(Self { status: response.status().as_u16(), headers: response.headers().clone(), text: response.text()? })
    }

    /// Checks the status, and gives the body as JSON. An empty body is null.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:.2000}", self.text);
        if self.text.is_empty() { Value::Null } else { serde_json::from_str(&self.text).unwrap() }
    }

    /// Checks an error's status and code, and that its message names the cause.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str, cause: &str) {
        let body = self.expect(status);
        assert_eq!(body["code"], code, "{body}");
        assert_contains(body["error"].as_str().unwrap(), cause);
    }
}

impl Api {
    /// A client of a rig's supervisor. With a certificate authority in PEM, it speaks TLS.
    pub fn new(key: &str, authority: Option<&[u8]>) -> Self {
        let url = if authority.is_some() { URL.replace("http", "https") } else { URL.into() };
        Self::at(&url, key, authority)
    }

    /// A client of the server at `url`, which trusts only this certificate authority.
    pub fn at(url: &str, key: &str, authority: Option<&[u8]>) -> Self {
        mayfly_types::tls::install_crypto();
        let trusted = authority.map(|pem| reqwest::Certificate::from_pem(pem).unwrap());
        let builder = Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(REQUEST_TIMEOUT);
        let http = builder.tls_certs_only(trusted).build().unwrap();
        Self { http, url: url.into(), key: key.into() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.http.request(method.parse::<Method>().unwrap(), format!("{}{path}", self.url)).bearer_auth(&self.key)
    }

    /// Sends `body` as JSON, or no body if it is null. Gives `None` if the connection failed.
    pub fn try_send(&self, method: &str, path: &str, body: &Value) -> Option<Reply> {
        let request = self.request(method, path);
        let request = if body.is_null() { request } else { request.json(body) };
        request.send().and_then(Reply::read).ok()
    }

    pub fn try_get(&self, path: &str) -> Option<Reply> {
        self.try_send("GET", path, &Value::Null)
    }

    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: Value) -> Reply {
        self.try_send(method, path, &body).unwrap_or_else(|| panic!("{method} {path} got no reply"))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, Value::Null)
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, body)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, Value::Null)
    }

    /// Gets a path whose reply must be a list.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).expect(200).as_array().unwrap().clone()
    }
}
