//! Streams of server-sent events.

use std::io::{BufRead, BufReader, Lines};

use reqwest::blocking::{RequestBuilder, Response};
use serde_json::Value;

const BUFFER_BYTES: usize = 128 * 1024;

/// Server-sent events, as names with their data.
pub struct Events(Lines<BufReader<Response>>);

impl Events {
    #[track_caller]
    pub fn new(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        assert_eq!(response.headers()["content-type"], "text/event-stream; charset=utf-8");
        Self(BufReader::with_capacity(BUFFER_BYTES, response).lines())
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

    /// Reads to the end, and gives the remaining standard output and the last event.
    pub fn finish(self) -> (String, (String, Value)) {
        let mut events: Vec<_> = self.collect();
        let printed = events.iter().filter(|(name, _)| name == "stdout");
        let output = printed.map(|(_, data)| data["chunk"].as_str().unwrap()).collect();
        let last = events.pop().unwrap();
        (output, last)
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
            }
            if let Some(event) = line.strip_prefix("event: ") {
                name = event.into();
            }
        }
    }
}
