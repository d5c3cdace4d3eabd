//! Creating, using and destroying a sandbox.

use serde_json::{Value, json};

use crate::client::api::{Api, Reply};
use crate::client::events::Events;
use crate::support::wait::eventually;

impl Api {
    #[track_caller]
    pub fn create(&self, request: Value) -> Sandbox {
        self.sandbox(self.post("/v1/sandboxes", request).expect(201))
    }

    /// Wraps the reply to a create, or any object with a sandbox's `id`.
    pub fn sandbox(&self, created: Value) -> Sandbox {
        Sandbox { api: self.clone(), id: created["id"].as_str().unwrap().into(), created }
    }
}

/// A sandbox, and the client that calls it. The paths that its methods take are relative to its own.
#[derive(Clone)]
pub struct Sandbox {
    pub api: Api,
    pub id: String,
    /// The reply to its create.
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
        let request = self.api.request("PUT", &self.path(&format!("/fs?{query}"))).body(body);
        Reply::read(request.send().unwrap()).unwrap()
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
        let process = self.post("/processes", request).expect(201);
        format!("/processes/{}", process["id"].as_str().unwrap())
    }

    /// Runs a command, and gives the events of its output.
    #[track_caller]
    pub fn stream(&self, request: Value) -> Events {
        Events::new(self.api.request("POST", &self.path("/exec/stream")).json(&request))
    }

    /// Gets a path whose reply is a stream of events.
    #[track_caller]
    pub fn follow(&self, rest: &str) -> Events {
        Events::new(self.api.request("GET", &self.path(rest)))
    }

    /// Destroys the sandbox, and gives its receipt.
    #[track_caller]
    pub fn destroy(&self) -> Value {
        let receipt = self.delete("").expect(200);
        assert_eq!(receipt["status"], "destroyed", "{receipt}");
        receipt
    }

    /// Waits for the supervisor to destroy the sandbox by itself, and gives the receipt.
    #[track_caller]
    pub fn await_receipt(&self) -> Value {
        eventually("the sandbox is destroyed", || match self.get("/receipt") {
            reply if reply.status == 200 && reply.expect(200)["status"] == "destroyed" => Ok(reply.expect(200)),
            reply => Err(reply.text),
        })
    }
}
