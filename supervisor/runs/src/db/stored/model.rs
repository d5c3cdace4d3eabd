//! A registered model as it is stored.

use jiff::Timestamp;
use mayfly_types::{Micros, Model};
use serde::{Deserialize, Serialize};

use super::enums::StoredModelApi;

/// Where a model's server is. This is what is sealed in `models.sealed`, and the API never shows it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    pub base_url: String,
    pub api_key: Option<String>,
}

/// The column `models.record`.
#[derive(Serialize, Deserialize)]
pub struct StoredModel {
    name: String,
    api: StoredModelApi,
    model: String,
    input_micros_per_mtok: Micros,
    output_micros_per_mtok: Micros,
    zero_retention: bool,
    context_tokens: u64,
    max_output_tokens: u64,
    legacy_max_tokens: bool,
    created_at: Timestamp,
}

impl From<Model> for StoredModel {
    fn from(model: Model) -> Self {
        Self {
            name: model.name,
            api: model.api.into(),
            model: model.model,
            input_micros_per_mtok: model.input_micros_per_mtok,
            output_micros_per_mtok: model.output_micros_per_mtok,
            zero_retention: model.zero_retention,
            context_tokens: model.context_tokens,
            max_output_tokens: model.max_output_tokens,
            legacy_max_tokens: model.legacy_max_tokens,
            created_at: model.created_at,
        }
    }
}

impl From<StoredModel> for Model {
    fn from(stored: StoredModel) -> Self {
        Self {
            name: stored.name,
            api: stored.api.into(),
            model: stored.model,
            input_micros_per_mtok: stored.input_micros_per_mtok,
            output_micros_per_mtok: stored.output_micros_per_mtok,
            zero_retention: stored.zero_retention,
            context_tokens: stored.context_tokens,
            max_output_tokens: stored.max_output_tokens,
            legacy_max_tokens: stored.legacy_max_tokens,
            created_at: stored.created_at,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::stored::assert_round_trip;

    #[test]
    fn a_model_is_stored_as_the_release_stored_it() {
        assert_round_trip::<StoredModel, Model>(concat!(
            r#"{"name":"a","api":"openai","model":"b","input_micros_per_mtok":1,"output_micros_per_mtok":2,"#,
            r#""zero_retention":true,"context_tokens":3,"max_output_tokens":4,"legacy_max_tokens":false,"#,
            r#""created_at":"2026-01-01T00:00:00Z"}"#,
        ));
        assert_round_trip::<Endpoint, Endpoint>(r#"{"base_url":"https://a.test/v1","api_key":"k"}"#);
    }
}
