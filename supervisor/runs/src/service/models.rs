//! The host's models. Only its operator registers one, so its server may have any address, and its prices bind all.

use mayfly_ledger::vault::Vault;
use mayfly_ledger::{Connection, Json, change, rows};
use mayfly_tenancy::events::Act;
use mayfly_tenancy::{Caller, IdempotencyKey};
use mayfly_types::{Code, Error, Model, RegisterModel, Result, limits};
use reqwest::Url;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Runs;

const DEFAULT_CONTEXT_TOKENS: u64 = 128_000;
const DEFAULT_OUTPUT_TOKENS: u64 = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub base_url: String,
    pub api_key: Option<String>,
}

fn key_owner(name: &str) -> String {
    format!("model:{name}")
}

fn all(db: &Connection) -> mayfly_ledger::Result<Vec<Model>> {
    rows(db, "SELECT record FROM models ORDER BY name", [], |row| Ok(row.get::<_, Json<_>>(0)?.0))
}

fn no_such_model(name: &str) -> Error {
    Code::NotFound.with(format!("there is no model {:?}: `mayfly model ls` lists them", format!("{name:.128}")))
}

fn check(model: &Model, Endpoint { base_url, api_key }: &Endpoint) -> Result<()> {
    limits::filled("name", &model.name, limits::NAME_BYTES)?;
    limits::filled("model", &model.model, limits::RESOURCE_NAME_BYTES)?;
    limits::filled("base_url", base_url, limits::URL_BYTES)?;
    api_key.iter().try_for_each(|key| limits::text("api_key", key, limits::URL_BYTES))?;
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
        let act = Act::by(caller, self.host.now());
        let vault = self.host.vault.clone();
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
            limits::at_most("the host", all(db)?.len() + 1, limits::DEFINITIONS_PER_ORG, "models")?;
            let sealed = Json(vault.seal(db, &key_owner(&model.name), &endpoint)?);
            if !change(db, "INSERT OR IGNORE INTO models VALUES (?, ?, ?)", (&model.name, Json(&model), sealed))? {
                return Err(Code::Conflict.with(format!("there is a model {:?} already", model.name)).into());
            }
            act.record(db, "model.registered", &model.name, json!(model))?;
            idempotency_key.remember(db, model)
        };
        Ok(self.host.ledger.write("model", insert).await?)
    }

    pub async fn models(&self) -> Result<Vec<Model>> {
        Ok(self.host.ledger.read(all).await?)
    }

    /// Runs that have started on it go on.
    pub async fn remove_model(&self, caller: &Caller, name: String) -> Result<()> {
        let act = Act::by(caller, self.host.now());
        let remove = move |db: &Connection| {
            if !change(db, "DELETE FROM models WHERE name = ?", [&name])? {
                return Err(no_such_model(&name).into());
            }
            Vault::destroy_key(db, &key_owner(&name))?;
            act.record(db, "model.removed", &name, json!({}))
        };
        Ok(self.host.ledger.write_even_if_full("model_removed", remove).await?)
    }

    pub(crate) async fn open_model(&self, name: String) -> Result<(Model, Endpoint)> {
        let vault = self.host.vault.clone();
        let open = move |db: &Connection| {
            let read = |row: &rusqlite::Row<'_>| Ok((row.get::<_, Json<Model>>(0)?, row.get::<_, Json<_>>(1)?));
            let found = rows(db, "SELECT record, sealed FROM models WHERE name = ?", [&name], read)?.pop();
            let (Json(model), Json(sealed)) = found.ok_or_else(|| no_such_model(&name))?;
            Ok((model, vault.open(db, &key_owner(&name), &sealed)?))
        };
        Ok(self.host.ledger.read(open).await?)
    }
}
