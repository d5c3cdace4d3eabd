//! Building templates through the API.

use reqwest::blocking::RequestBuilder;
use reqwest::blocking::multipart::{Form, Part};
use serde_json::Value;

use crate::client::api::{Api, Reply};
use crate::support::text::assert_contains;

impl Api {
    /// The request for a build, with `files` as its context. A field whose value is a list is repeated.
    pub fn build_request(&self, fields: Value, files: &[(&str, &[u8])]) -> RequestBuilder {
        let mut form = Form::new().percent_encode_noop();
        for (name, value) in fields.as_object().unwrap() {
            let values = value.as_array().cloned().unwrap_or(vec![value.clone()]);
            for value in values {
                let text = value.as_str().map_or(value.to_string(), Into::into);
                form = form.text(name.clone(), text);
            }
        }
        for (path, content) in files {
            form = form.part(path.to_string(), Part::bytes(content.to_vec()).file_name("file"));
        }
        self.request("POST", "/v1/templates/build").multipart(form)
    }

    pub fn start_build(&self, fields: Value, files: &[(&str, &[u8])]) -> Reply {
        Reply::read(self.build_request(fields, files).send().unwrap()).unwrap()
    }

    /// Waits for a build to end, and gives the build with its `log`.
    #[track_caller]
    pub fn ended(&self, id: &Value) -> Value {
        let path = format!("/v1/templates/builds/{}", id.as_str().unwrap());
        let events = self.get(&format!("{path}/logs?follow=1")).text;
        let lines: Vec<_> = events.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        let log = lines.join("\n");
        eprintln!("{log}");

        let mut build = self.get(&path).expect(200);
        build["log"] = log.into();
        build
    }

    /// Waits for a build that must succeed, and gives the build with its `log`.
    #[track_caller]
    pub fn built(&self, id: &Value) -> Value {
        let build = self.ended(id);
        assert_eq!(build["status"], "done", "{}", build["error"]);
        build
    }

    /// Starts a build that must succeed, and waits for it.
    #[track_caller]
    pub fn build(&self, fields: Value, files: &[(&str, &[u8])]) -> Value {
        let started = self.start_build(fields, files).expect(201);
        self.built(&started["id"])
    }

    /// Starts a build that must fail for this cause, and gives the build once it has.
    #[track_caller]
    pub fn fail_to_build(&self, fields: Value, files: &[(&str, &[u8])], cause: &str) -> Value {
        let started = self.start_build(fields, files).expect(201);
        let build = self.ended(&started["id"]);
        assert_eq!(build["status"], "failed");
        assert_contains(build["error"].as_str().unwrap(), cause);
        build
    }
}
