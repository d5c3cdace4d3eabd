//! Code contexts, as a client of the interpreter's server in the guest. Nothing that it says is trusted.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{
    Code, CodeContext, CreateCodeContext, Error, Execution, INTERPRETER_PORT, INTERPRETER_TEMPLATE, Result, RunCode,
    SandboxId, TIMEOUT_EXIT_CODE,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::guest::access::{Access, TIMEOUT};
use crate::service::front::Sandboxes;

const MAX_HEAD_BYTES: usize = 64 * 1024;
/// Of any answer but that to running code.
const MAX_ANSWER_BYTES: usize = 1 << 20;
/// The server's own limit on an event.
const MAX_LINE_BYTES: usize = 8 << 20;
/// Of the events that are kept, as the server sent them.
const MAX_KEPT_BYTES: usize = 16 << 20;
const MAX_RESULTS: usize = 1000;

fn broken(cause: impl std::fmt::Display) -> Error {
    Code::GuestUnresponsive.with(format!("the code interpreter gave no usable answer: {:.300}", cause.to_string()))
}

async fn promptly<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(broken(format!("it took over {TIMEOUT:?}"))))
}

/// Dropping it hangs up, which interrupts the code.
struct Answer {
    body: Incoming,
    _connection: AbortOnDropHandle<()>,
}

impl Answer {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let frame = poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await.transpose().map_err(broken)?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    async fn whole(mut self) -> Result<Vec<u8>> {
        let mut whole = Vec::new();
        while let Some(bytes) = self.next().await? {
            if whole.len() + bytes.len() > MAX_ANSWER_BYTES {
                return Err(broken(format!("it is over {MAX_ANSWER_BYTES} bytes")));
            }
            whole.extend(bytes);
        }
        Ok(whole)
    }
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

/// Gathers the events of one execution, however their lines are split.
#[derive(Default)]
struct Transcript {
    execution: Execution,
    line: Vec<u8>,
    kept_bytes: usize,
    has_ended: bool,
}

impl Transcript {
    fn push(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(piece);
            if self.line.len() > MAX_LINE_BYTES + 1 {
                return Err(broken(format!("a line is over {MAX_LINE_BYTES} bytes")));
            }
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                self.take(serde_json::from_slice(&line).map_err(broken)?, line.len());
            }
        }
        Ok(())
    }

    fn take(&mut self, event: Event, bytes: usize) {
        self.kept_bytes = self.kept_bytes.saturating_add(bytes);
        let execution = &mut self.execution;
        let is_full = self.kept_bytes > MAX_KEPT_BYTES;
        match &*event.r#type {
            "end_of_execution" => self.has_ended = true,
            "error" => (execution.error, execution.exit_code) = (event.traceback, 1),
            "stdout" | "stderr" if is_full => execution.truncated = true,
            "result" if is_full || execution.results.len() == MAX_RESULTS => execution.truncated = true,
            "stdout" => execution.stdout.extend(event.text),
            "stderr" => execution.stderr.extend(event.text),
            "result" => {
                let forms = [
                    ("text/plain", event.text),
                    ("text/html", event.html),
                    ("text/markdown", event.markdown),
                    ("text/latex", event.latex),
                    ("image/svg+xml", event.svg),
                    ("image/png", event.png),
                    ("image/jpeg", event.jpeg),
                    ("application/pdf", event.pdf),
                    ("application/javascript", event.javascript),
                    ("application/json", event.json.map(|json| json.get().into())),
                ];
                let given = forms.into_iter().filter_map(|(mime, form)| Some((mime.into(), form?)));
                execution.results.push(given.collect());
            }
            _ => {}
        }
    }
}

/// Code that the interpreter has accepted. Dropping this interrupts it.
pub struct RunningCode {
    answer: Answer,
    began: Instant,
    limit: Option<Duration>,
}

impl RunningCode {
    /// A failure is in the result, beside the output that came before it.
    pub async fn finish(mut self) -> Execution {
        let mut transcript = Transcript::default();
        let read = async {
            while !transcript.has_ended {
                transcript.push(&self.answer.next().await?.ok_or_else(|| broken("it stopped before the end"))?)?;
            }
            Ok(())
        };
        let late = |_| Err(Code::Timeout.with("timeout: the code was interrupted, because it passed `timeout_ms`"));
        let outcome = match self.limit {
            Some(limit) => timeout(limit.saturating_sub(self.began.elapsed()), read).await.unwrap_or_else(late),
            None => read.await,
        };
        let execution = Execution { duration_ms: self.began.elapsed().as_millis() as u64, ..transcript.execution };
        let Err(Error { error, code }) = outcome else { return execution };
        let exit_code = if code == Code::Timeout { TIMEOUT_EXIT_CODE } else { -1 };
        Execution { error: Some(error), code: Some(code), exit_code, ..execution }
    }
}

impl Access {
    async fn ask_interpreter(self, method: Method, path: &str, body: Value) -> Result<Answer> {
        let tunnel = self.connect(INTERPRETER_PORT).await.map_err(|error| match error.code {
            Code::PortClosed => Code::Unsupported.with(format!(
                "no code interpreter runs in the sandbox: it needs the built-in template {INTERPRETER_TEMPLATE:?}, \
                 or one that is built on it"
            )),
            _ => error,
        })?;
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let request = request.body(body.to_string()).map_err(Error::internal)?;
        promptly(async {
            let mut builder = hyper::client::conn::http1::Builder::new();
            let (mut sender, connection) =
                builder.max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(tunnel)).await.map_err(broken)?;
            let connection = AbortOnDropHandle::new(tokio::spawn(async {
                connection.await.unwrap_or_else(|error| tracing::debug!("the code interpreter broke off: {error}"))
            }));
            let (head, body) = sender.send_request(request).await.map_err(broken)?.into_parts();
            let answer = Answer { body, _connection: connection };
            let code = match head.status.as_u16() {
                200 => return Ok(answer),
                400 => Code::InvalidRequest,
                404 => Code::NotFound,
                409 => Code::Conflict,
                413 => Code::TooLarge,
                status => return Err(broken(format!("its status is {status}"))),
            };
            Err(code.with(format_args!("{:.5000}", String::from_utf8_lossy(&answer.whole().await?))))
        })
        .await
    }

    async fn fetch_from_interpreter<T: DeserializeOwned>(self, method: Method, path: &str, body: Value) -> Result<T> {
        let answer = self.ask_interpreter(method, path, body).await?;
        serde_json::from_slice(&promptly(answer.whole()).await?).map_err(broken)
    }

    pub async fn code_contexts(self) -> Result<Vec<CodeContext>> {
        self.fetch_from_interpreter(Method::GET, "/contexts", json!({})).await
    }

    pub async fn remove_code_context(self, context: &str) -> Result<()> {
        if !context.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Err(Code::NotFound.with(format!("there is no context {context:?}")));
        }
        self.ask_interpreter(Method::DELETE, &format!("/contexts/{context}"), json!({})).await.map(drop)
    }

    pub async fn log_code(&self, context: Option<&str>) {
        self.log("code.sent", json!({"context": context})).await;
    }

    pub async fn run_code(self, context: &str, request: RunCode) -> Result<RunningCode> {
        request.validate()?;
        self.log_code(Some(context)).await;
        let began = Instant::now();
        let limit = request.timeout_ms.map(Duration::from_millis);
        let body = json!({"code": request.code, "context_id": context, "env_vars": request.env});
        Ok(RunningCode { answer: self.ask_interpreter(Method::POST, "/execute", body).await?, began, limit })
    }
}

impl Sandboxes {
    pub async fn create_code_context(
        &self,
        caller: &Caller,
        id: &SandboxId,
        request: CreateCodeContext,
        idempotency_key: IdempotencyKey,
    ) -> Result<CodeContext> {
        request.validate()?;
        let access = self.access(caller, id).await?;
        let context: CodeContext = access.fetch_from_interpreter(Method::POST, "/contexts", json!(request)).await?;
        if idempotency_key.name().is_none() {
            return Ok(context);
        }
        Ok(self.host.ledger.write("reply", move |db| idempotency_key.remember(db, context)).await?)
    }
}

#[cfg(test)]
mod tests {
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
