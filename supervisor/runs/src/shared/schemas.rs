//! Applies users' JSON Schemas.
//!
//! A schema can be written to take for ever. So each organization gets one thread for this, and holds up no other.

use std::time::Duration;

use mayfly_types::{Error, OrgId, Result};
use mayfly_util::{KeyedMutex, answer_if_awaited};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::rules::schema::{self, Instance};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct SchemaChecker {
    lock_per_org: KeyedMutex,
}

impl SchemaChecker {
    /// Checks the schema that was given as `field`, and then `instance` against it.
    pub async fn check(
        &self,
        org: &OrgId,
        field: &'static str,
        schema: &Value,
        instance: Option<Instance>,
    ) -> Result<()> {
        match tokio::time::timeout(TIMEOUT, self.check_on_thread(org, field, schema, instance)).await {
            Ok(checked) => checked,
            Err(_) => Err(Error::invalid(format!(
                "`{field}`, or another of the organization's schemas, takes over {TIMEOUT:?} to apply"
            ))),
        }
    }

    async fn check_on_thread(
        &self,
        org: &OrgId,
        field: &'static str,
        schema: &Value,
        instance: Option<Instance>,
    ) -> Result<()> {
        let guard = self.lock_per_org.lock(org.as_str()).await;
        let schema = schema.clone();
        let (reply, answer) = oneshot::channel();
        let work = move || {
            let checked = schema::check(field, &schema, instance);
            // The thread holds the lock, since it may outlive a caller that has timed out.
            drop(guard);
            answer_if_awaited(reply, checked);
        };
        let thread = std::thread::Builder::new().name("schema".into()).stack_size(schema::STACK_BYTES);
        thread.spawn(work).map_err(Error::internal)?;
        answer.await.map_err(Error::internal)?
    }
}
