//! Gathers what the code interpreter sends about one execution, within bounds. Nothing that it says is trusted.

use std::collections::BTreeMap;
use std::fmt::Display;

use mayfly_types::{Code, Error, Execution, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The server's own limit on an event.
const MAX_LINE_BYTES: usize = 8 << 20;
/// The limit on the events that are kept, by their size as the server sent them.
const MAX_KEPT_BYTES: usize = 16 << 20;
const MAX_RESULTS: usize = 1000;

/// Gives the error for an interpreter that has not answered as it should.
pub fn unusable(cause: impl Display) -> Error {
    Code::GuestUnresponsive.with(format!("the code interpreter gave no usable answer: {:.300}", cause.to_string()))
}

/// One line of the answer to running code.
#[derive(Deserialize)]
struct Event {
    r#type: String,
    traceback: Option<String>,
    text: Option<String>,
    html: Option<String>,
    markdown: Option<String>,
    latex: Option<String>,
    svg: Option<String>,
    png: Option<String>,
    jpeg: Option<String>,
    pdf: Option<String>,
    javascript: Option<String>,
    json: Option<Box<RawValue>>,
}

impl Event {
    /// Gives the forms of a result, by their media types.
    fn into_result(self) -> BTreeMap<String, String> {
        let forms = [
            ("text/plain", self.text),
            ("text/html", self.html),
            ("text/markdown", self.markdown),
            ("text/latex", self.latex),
            ("image/svg+xml", self.svg),
            ("image/png", self.png),
            ("image/jpeg", self.jpeg),
            ("application/pdf", self.pdf),
            ("application/javascript", self.javascript),
            ("application/json", self.json.map(|json| json.get().into())),
        ];
        forms.into_iter().filter_map(|(media_type, form)| Some((media_type.into(), form?))).collect()
    }
}

/// Gathers the events of one execution, however their lines are split.
#[derive(Default)]
pub struct Transcript {
    pub execution: Execution,
    pub has_ended: bool,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
    kept_bytes: usize,
}

impl Transcript {
    /// Takes the next bytes of the answer.
    pub fn push(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() > MAX_LINE_BYTES + 1 {
                return Err(unusable(format!("a line is over {MAX_LINE_BYTES} bytes")));
            }
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                let event = serde_json::from_slice(&line).map_err(unusable)?;
                self.add(event, line.len());
            }
        }
        Ok(())
    }

    fn add(&mut self, event: Event, bytes: usize) {
        self.kept_bytes = self.kept_bytes.saturating_add(bytes);
        let is_full = self.kept_bytes > MAX_KEPT_BYTES;

        let execution = &mut self.execution;
        match &*event.r#type {
            "end_of_execution" => self.has_ended = true,
            "error" => {
                execution.error = event.traceback;
                execution.exit_code = 1;
            }
            "stdout" | "stderr" if is_full => execution.truncated = true,
            "result" if is_full || execution.results.len() == MAX_RESULTS => execution.truncated = true,
            "stdout" => execution.stdout.extend(event.text),
            "stderr" => execution.stderr.extend(event.text),
            "result" => execution.results.push(event.into_result()),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn line(event: Value) -> Vec<u8> {
        format!("{event}\n").into()
    }

    #[test]
    fn what_a_guest_sends_is_bounded() {
        let mut transcript = Transcript::default();
        for _ in 0..=MAX_RESULTS {
            line(json!({"type": "result", "json": [1]})).chunks(3).for_each(|piece| transcript.push(piece).unwrap());
        }
        let flood = line(json!({"type": "stdout", "text": "x".repeat(5 << 20)}));
        (0..5).for_each(|_| transcript.push(&flood).unwrap());
        transcript.push(&line(json!({"type": "error", "traceback": "raised"}))).unwrap();
        let Execution { results, stdout, error, truncated, .. } = &transcript.execution;
        assert_eq!((results.len(), &*results[0]["application/json"]), (MAX_RESULTS, "[1]"));
        assert_eq!((stdout.len(), error.as_deref(), *truncated), (15 << 20, Some("raised"), true));

        assert!(transcript.push(&vec![b' '; MAX_LINE_BYTES + 2]).unwrap_err().error.contains("a line is over"));
        assert_eq!(Transcript::default().push(b"<html>\n").unwrap_err().code, Code::GuestUnresponsive);
    }
}
