//! Delivers callbacks.
//!
//! A callback is in the ledger from its run's start. The commit that ends the run arms it, and it is then sent until
//! the receiver takes it. So it may arrive twice, with the same id.

use futures_util::future::join_all;
use mayfly_ledger::Connection;
use mayfly_outbound::{CallError, Request, TIMEOUT};
use mayfly_tenancy::Caller;
use mayfly_types::{Callback, CallbackAttempt, Error, HttpCall, Result, limits};
use reqwest::Url;

use crate::db::callbacks::{self, Delivery};
use crate::db::runs;
use crate::rules::callback::{is_delivered, retry_delay, signature_headers};
use crate::rules::text::root_cause;
use crate::service::front::Runs;

const DELIVERIES_AT_ONCE: u32 = 64;

impl Runs {
    /// Lists the attempts to deliver a run's callback, oldest first.
    pub async fn deliveries(&self, caller: &Caller, id: &str) -> Result<Vec<CallbackAttempt>> {
        let org = caller.org.id.clone();
        let id = id.to_owned();
        let read = move |db: &Connection| {
            runs::find(db, &org, &id)?;
            callbacks::attempts(db, &id)
        };
        Ok(self.context.ledger.read(read).await?)
    }

    /// Refuses a callback that could not be sent now.
    pub(super) async fn check_callback(&self, callback: &Callback) -> Result<()> {
        limits::filled("callback.secret", &callback.secret, limits::RESOURCE_NAME_BYTES)?;
        let name_field = |error: Error| error.code.with(format!("`callback`: {error}"));
        let call = HttpCall { url: callback.url.clone(), ..HttpCall::default() };
        let request = Request::new(&call).map_err(name_field)?;
        self.context.outbound.check(&request).await.map_err(name_field)
    }

    pub(super) async fn deliver_due_callbacks(&self) -> Result<()> {
        let now = self.context.now();
        let due = self.context.ledger.read(move |db| callbacks::due(db, now, DELIVERIES_AT_ONCE)).await?;
        let deliveries: Vec<_> = due.into_iter().map(|run| self.deliver(run)).collect();
        join_all(deliveries).await.into_iter().collect()
    }

    /// Makes one attempt, and records it with the time of the next.
    async fn deliver(&self, run: String) -> Result<()> {
        let vault = self.context.vault.clone();
        let id = run.clone();
        let at = self.context.now();
        let Some(delivery) = self.context.ledger.read(move |db| callbacks::find(db, &vault, &id)).await? else {
            return Ok(());
        };
        let answer = match tokio::time::timeout(TIMEOUT, self.post(&run, delivery)).await {
            Ok(answer) => answer,
            Err(_) => Err(format!("no answer came within {TIMEOUT:?}")),
        };
        let status = answer.as_ref().ok().copied();
        let error = answer.err().map(|why| format!("{why:.300}"));

        let now = self.context.now();
        let record = move |db: &Connection| {
            let mut attempts = callbacks::attempts(db, &run)?;
            let next_at = retry_delay(attempts.len(), status).map(|delay| now + delay);
            attempts.push(CallbackAttempt { at, delivered: is_delivered(status), status, error, next_at });
            callbacks::set_attempts(db, &run, attempts)?;
            if next_at.is_none() {
                callbacks::close(db, &run)?;
            }
            Ok(())
        };
        Ok(self.context.ledger.write_even_if_full("callback", record).await?)
    }

    /// Gives the answer's status, or why there was none. The answer's body is never read.
    async fn post(&self, run: &str, delivery: Delivery) -> Result<u16, String> {
        let Delivery { callback, body } = delivery;
        let url = Url::parse(&callback.url).map_err(|error| error.to_string())?;
        let client = match self.context.outbound.checked_client(&url).await {
            Ok(client) => client,
            Err(CallError::Refused(error)) => return Err(error.to_string()),
            Err(CallError::Failed(error)) => return Err(error.root_cause().to_string()),
        };
        let mut request = client.post(url).header("content-type", "application/json");
        let unix_time = self.context.now().as_second();
        for (name, value) in signature_headers(&callback.secret, &format!("msg_{run}"), unix_time, &body) {
            request = request.header(name, value);
        }
        let response = request.body(body).send().await.map_err(root_cause)?;
        Ok(response.status().as_u16())
    }
}
