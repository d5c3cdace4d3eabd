//! A plain HTTP client. It uses none of the product's types, so that the tests pin what is on the wire.

use std::io::{BufRead, BufReader, Lines};
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::{URL, eventually};

#[derive(Clone)]
pub struct Api {
    http: Client,
    url: String,
    pub key: String,
}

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
        crate::assert_contains(body["error"].as_str().unwrap(), cause);
    }
}

impl Api {
    /// With a certificate authority in PEM, it speaks TLS. No connection is kept, so none is counted as a leak.
    pub fn new(key: &str, authority: Option<&[u8]>) -> Self {
        Self::at(&if authority.is_some() { URL.replace("http", "https") } else { URL.into() }, key, authority)
    }

    pub fn at(url: &str, key: &str, authority: Option<&[u8]>) -> Self {
        mayfly_types::tls::install_crypto();
        let trusted = authority.map(|pem| reqwest::Certificate::from_pem(pem).unwrap());
        let http = Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(Duration::from_secs(900));
        Self { http: http.tls_certs_only(trusted).build().unwrap(), url: url.into(), key: key.into() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.http.request(method.parse::<Method>().unwrap(), format!("{}{path}", self.url)).bearer_auth(&self.key)
    }

    /// `None` if the connection failed. A null body is none.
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

    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).expect(200).as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn create(&self, request: Value) -> Sandbox {
        self.sandbox(self.post("/v1/sandboxes", request).expect(201))
    }

    pub fn sandbox(&self, created: Value) -> Sandbox {
        Sandbox { api: self.clone(), id: created["id"].as_str().unwrap().into(), created }
    }
}

#[derive(Clone)]
pub struct Sandbox {
    pub api: Api,
    pub id: String,
    pub created: Value,
}

impl Sandbox {
    pub fn path(&self, rest: &str) -> String {
        format!("/v1/sandboxes/{}{rest}", self.id)
    }

    #[track_caller]
    pub fn get(&self, rest: &str) -> Reply {
        self.api.get(&self.path(rest))
    }

    #[track_caller]
    pub fn post(&self, rest: &str, body: Value) -> Reply {
        self.api.post(&self.path(rest), body)
    }

    #[track_caller]
    pub fn delete(&self, rest: &str) -> Reply {
        self.api.delete(&self.path(rest))
    }

    #[track_caller]
    pub fn put_file(&self, query: &str, body: impl Into<reqwest::blocking::Body>) -> Reply {
        Reply::read(self.api.request("PUT", &self.path(&format!("/fs?{query}"))).body(body).send().unwrap()).unwrap()
    }

    #[track_caller]
    pub fn exec(&self, request: Value) -> Value {
        self.post("/exec", request).expect(200)
    }

    /// Runs a script that must succeed, and gives its output less the final newline.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let result = self.exec(json!({"cmd": script}));
        assert_eq!(result["exit_code"], 0, "{script}: {result}");
        result["stdout"].as_str().unwrap().trim_end().into()
    }

    #[track_caller]
    pub fn succeeds(&self, script: &str) -> bool {
        self.exec(json!({"cmd": script}))["exit_code"] == 0
    }

    /// Starts a background command, and gives the path to it.
    #[track_caller]
    pub fn spawn(&self, request: Value) -> String {
        format!("/processes/{}", self.post("/processes", request).expect(201)["id"].as_str().unwrap())
    }

    #[track_caller]
    pub fn stream(&self, request: Value) -> Events {
        Events::new(self.api.request("POST", &self.path("/exec/stream")).json(&request))
    }

    #[track_caller]
    pub fn follow(&self, rest: &str) -> Events {
        Events::new(self.api.request("GET", &self.path(rest)))
    }

    #[track_caller]
    pub fn destroy(&self) -> Value {
        let receipt = self.delete("").expect(200);
        assert_eq!(receipt["status"], "destroyed", "{receipt}");
        receipt
    }

    /// Waits for it to be destroyed unasked, and gives the receipt.
    #[track_caller]
    pub fn await_receipt(&self) -> Value {
        eventually("the sandbox is destroyed", || match self.get("/receipt") {
            reply if reply.status == 200 && reply.expect(200)["status"] == "destroyed" => Ok(reply.expect(200)),
            reply => Err(reply.text),
        })
    }
}

/// Server-sent events, as names with their data.
pub struct Events(Lines<BufReader<Response>>);

impl Events {
    #[track_caller]
    pub fn new(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        assert_eq!(response.headers()["content-type"], "text/event-stream; charset=utf-8");
        Self(BufReader::with_capacity(1 << 17, response).lines())
    }

    /// Reads standard output until it holds `wanted`, and gives it with the offset reached.
    #[track_caller]
    pub fn until_output(&mut self, wanted: &str) -> (String, u64) {
        let mut seen = String::new();
        for (_, data) in self.filter(|(name, _)| name == "stdout") {
            seen += data["chunk"].as_str().unwrap();
            if seen.contains(wanted) {
                return (seen, data["offset"].as_u64().unwrap());
            }
        }
        panic!("the output ended without {wanted:?}: {seen:?}")
    }

    /// All the remaining standard output, and the last event.
    pub fn finish(self) -> (String, (String, Value)) {
        let mut events: Vec<_> = self.collect();
        let chunks =
            events.iter().filter(|(name, _)| name == "stdout").map(|(_, data)| data["chunk"].as_str().unwrap());
        (chunks.collect(), events.pop().unwrap())
    }
}

impl Iterator for Events {
    type Item = (String, Value);

    fn next(&mut self) -> Option<Self::Item> {
        let mut name = String::new();
        loop {
            let line = self.0.next()?.ok()?;
            if let Some(data) = line.strip_prefix("data: ") {
                return Some((name, serde_json::from_str(data).unwrap()));
            } else if let Some(event) = line.strip_prefix("event: ") {
                name = event.into();
            }
        }
    }
}
