//! The host's models. Only the operator registers one, so its server may have any address, and all pay its prices.

use mayfly_ledger::Connection;
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Error, Model, RegisterModel, Result, limits};
use reqwest::Url;
use serde_json::json;

use crate::db::models::{self, Endpoint, RegisteredModel};
use crate::service::front::Runs;

const DEFAULT_CONTEXT_TOKENS: u64 = 128_000;
const DEFAULT_OUTPUT_TOKENS: u64 = 4096;

fn check(model: &Model, Endpoint { base_url, api_key }: &Endpoint) -> Result<()> {
    limits::filled("name", &model.name, limits::NAME_BYTES)?;
    limits::filled("model", &model.model, limits::RESOURCE_NAME_BYTES)?;
    limits::filled("base_url", base_url, limits::URL_BYTES)?;
    if let Some(key) = api_key {
        limits::text("api_key", key, limits::URL_BYTES)?;
    }
    if !Url::parse(base_url).is_ok_and(|url| matches!(url.scheme(), "http" | "https") && url.username().is_empty()) {
        return Err(Error::invalid("`base_url` must begin with http:// or https://, and have no user"));
    }
    if api_key.as_ref().is_some_and(|key| !key.chars().all(|c| c.is_ascii_graphic())) {
        return Err(Error::invalid("`api_key` has a space, or a character that cannot be sent"));
    }
    limits::within("input_micros_per_mtok", model.input_micros_per_mtok.0, limits::MICROS)?;
    limits::within("output_micros_per_mtok", model.output_micros_per_mtok.0, limits::MICROS)?;
    limits::within("context_tokens", model.context_tokens, 256..=10_000_000)?;
    limits::within("max_output_tokens", model.max_output_tokens, 1..=1_000_000)
}

impl Runs {
    pub async fn register_model(
        &self,
        caller: &Caller,
        request: RegisterModel,
        idempotency_key: IdempotencyKey,
    ) -> Result<Model> {
        let act = Act::by(caller, self.context.now());
        let vault = self.context.vault.clone();
        let endpoint = Endpoint { base_url: request.base_url, api_key: request.api_key.filter(|key| !key.is_empty()) };
        let model = Model {
            model: request.model.unwrap_or(request.name.clone()),
            name: request.name,
            api: request.api,
            input_micros_per_mtok: request.input_micros_per_mtok,
            output_micros_per_mtok: request.output_micros_per_mtok,
            zero_retention: request.zero_retention,
            context_tokens: request.context_tokens.unwrap_or(DEFAULT_CONTEXT_TOKENS),
            max_output_tokens: request.max_output_tokens.unwrap_or(DEFAULT_OUTPUT_TOKENS),
            legacy_max_tokens: request.legacy_max_tokens,
            created_at: act.at,
        };
        check(&model, &endpoint)?;
        let insert = move |db: &Connection| {
            limits::at_most("the host", models::list(db)?.len() + 1, limits::DEFINITIONS_PER_ORG, "models")?;
            models::insert(db, &vault, &model, &endpoint)?;
            act.record(db, "model.registered", &model.name, json!(model))?;
            idempotency_key.remember(db, model)
        };
        Ok(self.context.ledger.write("model", insert).await?)
    }

    pub async fn models(&self) -> Result<Vec<Model>> {
        Ok(self.context.ledger.read(models::list).await?)
    }

    /// Removes a model. Runs that have started on it go on.
    pub async fn remove_model(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, self.context.now());
        let remove = move |db: &Connection| {
            models::delete(db, &name)?;
            act.record(db, "model.removed", &name, json!({}))
        };
        Ok(self.context.ledger.write_even_if_full("model_removed", remove).await?)
    }

    pub(super) async fn open_model(&self, name: String) -> Result<RegisteredModel> {
        let vault = self.context.vault.clone();
        Ok(self.context.ledger.read(move |db| models::find(db, &vault, &name)).await?)
    }
}
