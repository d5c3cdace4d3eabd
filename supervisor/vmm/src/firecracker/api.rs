//! A client of Firecracker's API. The VMM may have been subverted by its guest, so answers and waits are bounded.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::directory::API_SOCKET;
use crate::system::files::connect;

const MAX_ANSWER: usize = 64 * 1024;
/// The longest call is a snapshot, which writes all that the guest has changed.
const TIMEOUT: Duration = Duration::from_secs(300);

/// Calls the Firecracker that works in `directory`. A null body is not sent, and an empty answer is given as null.
pub async fn call(directory: &Path, method: &str, path: &str, body: Value) -> Result<Value> {
    let in_time = tokio::time::timeout(TIMEOUT, exchange(directory, method, path, body)).await;
    let outcome = in_time.context("it does not answer").flatten();
    outcome.with_context(|| format!("Firecracker's `{method} {path}` failed"))
}

async fn exchange(directory: &Path, method: &str, path: &str, body: Value) -> Result<Value> {
    let stream = connect(directory, API_SOCKET).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));

    let body = if body.is_null() { String::new() } else { body.to_string() };
    let request = hyper::Request::builder().method(method).uri(path).body(body)?;
    let response = sender.send_request(request).await?;

    let status = response.status();
    let collected = Limited::new(response.into_body(), MAX_ANSWER).collect().await;
    let bytes = collected.map_err(|error| anyhow!(error))?.to_bytes();
    let answer = if bytes.is_empty() { Value::Null } else { serde_json::from_slice(&bytes)? };
    ensure!(status.is_success(), "{:.500}", answer["fault_message"].as_str().unwrap_or("it gave no reason"));
    Ok(answer)
}
