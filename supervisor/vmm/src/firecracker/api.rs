//! A client of Firecracker's API. The VMM may have been subverted by its guest, so answers and waits are bounded.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::cell;
use crate::files::connect;

const MAX_ANSWER: usize = 64 * 1024;
/// A snapshot writes all that the guest has changed.
const TIMEOUT: Duration = Duration::from_secs(300);

/// A null body is none, and so is an empty answer.
pub async fn call(cell: &Path, method: &str, path: &str, body: Value) -> Result<Value> {
    let exchange = async {
        let stream = TokioIo::new(connect(cell, cell::API).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let response = sender.send_request(hyper::Request::builder().method(method).uri(path).body(body)?).await?;
        let is_done = response.status().is_success();
        let answer = Limited::new(response.into_body(), MAX_ANSWER).collect().await.map_err(|error| anyhow!(error))?;
        let answer = match answer.to_bytes() {
            bytes if bytes.is_empty() => Value::Null,
            bytes => serde_json::from_slice(&bytes)?,
        };
        ensure!(is_done, "{:.500}", answer["fault_message"].as_str().unwrap_or("it gave no reason"));
        Ok(answer)
    };
    let outcome = tokio::time::timeout(TIMEOUT, exchange).await.context("it does not answer").flatten();
    outcome.with_context(|| format!("Firecracker's `{method} {path}` failed"))
}
