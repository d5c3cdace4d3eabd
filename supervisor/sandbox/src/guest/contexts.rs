//! Code contexts, as an HTTP client of the interpreter's server in the guest. Nothing that it says is trusted.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use hyper_util::rt::TokioIo;
use mayfly_tenancy::IdempotencyKey;
use mayfly_types::{
    Code, CodeContext, CreateCodeContext, Error, Execution, INTERPRETER_PORT, INTERPRETER_TEMPLATE, Result, RunCode,
    TIMEOUT_EXIT_CODE,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::guest::access::{Access, REPLY_TIMEOUT};
use crate::guest::transcript::{Transcript, unusable};
use crate::guest::tunnel::Tunnel;

const MAX_HEAD_BYTES: usize = 64 * 1024;
/// The limit on any answer but that to running code.
const MAX_ANSWER_BYTES: usize = 1 << 20;

impl Access {
    pub async fn code_contexts(self) -> Result<Vec<CodeContext>> {
        self.fetch_from_interpreter(Method::GET, "/contexts", json!({})).await
    }

    /// Creates a context from a request that has been validated.
    pub(crate) async fn create_code_context(
        self,
        request: CreateCodeContext,
        idempotency_key: IdempotencyKey,
    ) -> Result<CodeContext> {
        let ledger = self.ledger().clone();
        let context: CodeContext = self.fetch_from_interpreter(Method::POST, "/contexts", json!(request)).await?;
        if idempotency_key.name().is_none() {
            return Ok(context);
        }
        Ok(ledger.write("reply", move |db| idempotency_key.remember(db, context)).await?)
    }

    pub async fn remove_code_context(self, context: &str) -> Result<()> {
        if !context.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return Err(Code::NotFound.with(format!("there is no context {context:?}")));
        }
        self.ask_interpreter(Method::DELETE, &format!("/contexts/{context}"), json!({})).await?;
        Ok(())
    }

    /// Logs that code was sent to the interpreter, without the code itself.
    pub async fn log_code(&self, context: Option<&str>) {
        self.log("code.sent", json!({"context": context})).await;
    }

    /// Sends code to a context, and returns once the interpreter has accepted it.
    pub async fn run_code(self, context: &str, request: RunCode) -> Result<RunningCode> {
        request.validate()?;
        self.log_code(Some(context)).await;

        let began = Instant::now();
        let limit = request.timeout_ms.map(Duration::from_millis);
        let body = json!({"code": request.code, "context_id": context, "env_vars": request.env});
        let answer = self.ask_interpreter(Method::POST, "/execute", body).await?;
        Ok(RunningCode { answer, began, limit })
    }

    async fn fetch_from_interpreter<T: DeserializeOwned>(self, method: Method, path: &str, body: Value) -> Result<T> {
        let answer = self.ask_interpreter(method, path, body).await?;
        let bytes = promptly(answer.read_to_end()).await?;
        serde_json::from_slice(&bytes).map_err(unusable)
    }

    async fn ask_interpreter(self, method: Method, path: &str, body: Value) -> Result<Answer> {
        let tunnel = match self.connect(INTERPRETER_PORT).await {
            Err(error) if error.code == Code::PortClosed => return Err(no_interpreter()),
            outcome => outcome?,
        };
        let request = Request::builder().method(method).uri(path).header(header::HOST, "localhost");
        let request = request.body(body.to_string()).map_err(Error::internal)?;
        promptly(send(tunnel, request)).await
    }
}

fn no_interpreter() -> Error {
    Code::Unsupported.with(format!(
        "no code interpreter runs in the sandbox: it needs the built-in template {INTERPRETER_TEMPLATE:?}, \
         or one that is built on it"
    ))
}

/// Waits for something that the interpreter does at once.
async fn promptly<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    match timeout(REPLY_TIMEOUT, work).await {
        Ok(outcome) => outcome,
        Err(_) => Err(unusable(format!("it took over {REPLY_TIMEOUT:?}"))),
    }
}

/// Sends the one request of a connection, and gives the answer unless it is a refusal.
async fn send(tunnel: Tunnel, request: Request<String>) -> Result<Answer> {
    let mut builder = http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES);
    let (mut sender, connection) = builder.handshake(TokioIo::new(tunnel)).await.map_err(unusable)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(async {
        if let Err(error) = connection.await {
            tracing::debug!("the code interpreter broke off: {error}");
        }
    }));

    let response = sender.send_request(request).await.map_err(unusable)?;
    let status = response.status().as_u16();
    let answer = Answer { body: response.into_body(), _connection: connection };
    let code = match status {
        200 => return Ok(answer),
        400 => Code::InvalidRequest,
        404 => Code::NotFound,
        409 => Code::Conflict,
        413 => Code::TooLarge,
        _ => return Err(unusable(format!("its status is {status}"))),
    };
    let message = answer.read_to_end().await?;
    Err(code.with(format!("{:.5000}", String::from_utf8_lossy(&message))))
}

/// The body of the interpreter's answer. Dropping it hangs up, which interrupts the code.
struct Answer {
    body: Incoming,
    _connection: AbortOnDropHandle<()>,
}

impl Answer {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(frame) = poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await else { return Ok(None) };
        Ok(frame.map_err(unusable)?.into_data().ok())
    }

    async fn read_to_end(mut self) -> Result<Vec<u8>> {
        let mut whole = Vec::new();
        while let Some(bytes) = self.next().await? {
            if whole.len() + bytes.len() > MAX_ANSWER_BYTES {
                return Err(unusable(format!("it is over {MAX_ANSWER_BYTES} bytes")));
            }
            whole.extend(bytes);
        }
        Ok(whole)
    }

    /// Reads events up to the end of an execution.
    async fn read_into(&mut self, transcript: &mut Transcript) -> Result<()> {
        while !transcript.has_ended {
            let bytes = self.next().await?.ok_or_else(|| unusable("it stopped before the end"))?;
            transcript.push(&bytes)?;
        }
        Ok(())
    }
}

/// Code that the interpreter has accepted. Dropping this interrupts it.
pub struct RunningCode {
    answer: Answer,
    began: Instant,
    limit: Option<Duration>,
}

impl RunningCode {
    /// Waits for the code to end. A failure is in the result, beside the output that came before it.
    pub async fn finish(mut self) -> Execution {
        let mut transcript = Transcript::default();
        let outcome = self.read_within_limit(&mut transcript).await;

        let execution = Execution { duration_ms: self.began.elapsed().as_millis() as u64, ..transcript.execution };
        let Err(failure) = outcome else { return execution };
        let exit_code = if failure.code == Code::Timeout { TIMEOUT_EXIT_CODE } else { -1 };
        Execution { error: Some(failure.error), code: Some(failure.code), exit_code, ..execution }
    }

    async fn read_within_limit(&mut self, transcript: &mut Transcript) -> Result<()> {
        let read = self.answer.read_into(transcript);
        let Some(limit) = self.limit else { return read.await };
        match timeout(limit.saturating_sub(self.began.elapsed()), read).await {
            Ok(outcome) => outcome,
            Err(_) => Err(Code::Timeout.with("timeout: the code was interrupted, because it passed `timeout_ms`")),
        }
    }
}
