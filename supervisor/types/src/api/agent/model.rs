//! The models that runs use, and the credits that pay for them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::base::units::Micros;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum ModelApi {
    /// Chat Completions
    Openai,
    /// Messages
    Anthropic,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RegisterModel {
    pub name: String,
    pub api: ModelApi,
    /// The server's base URL, as the SDK for its `api` takes it.
    pub base_url: String,
    /// The key for the server. It is not shown again.
    pub api_key: Option<String>,
    /// What the server calls it. `name` by default.
    pub model: Option<String>,
    #[serde(default)]
    pub input_micros_per_mtok: Micros,
    #[serde(default)]
    pub output_micros_per_mtok: Micros,
    /// Whether the server keeps nothing of what it is sent.
    #[serde(default)]
    pub zero_retention: bool,
    /// 128,000 by default.
    pub context_tokens: Option<u64>,
    /// The most tokens in one reply. 4,096 by default.
    pub max_output_tokens: Option<u64>,
    /// For an `openai` server that knows only `max_tokens`, and would ignore `max_completion_tokens`.
    #[serde(default)]
    pub legacy_max_tokens: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Model {
    pub name: String,
    pub api: ModelApi,
    pub model: String,
    pub input_micros_per_mtok: Micros,
    pub output_micros_per_mtok: Micros,
    pub zero_retention: bool,
    pub context_tokens: u64,
    pub max_output_tokens: u64,
    pub legacy_max_tokens: bool,
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AddCredits {
    pub amount_micros: Micros,
    /// The organization. The caller's own by default.
    pub org: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CreditsOf {
    /// The organization. The caller's own by default.
    pub org: Option<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PostingFilter {
    /// The organization. The caller's own by default.
    pub org: Option<String>,
    /// How many transactions a page has. Without it the list is complete.
    pub limit: Option<u64>,
    /// Starts after the transaction with this number.
    pub after: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Credits {
    /// What new runs can reserve.
    pub balance_micros: Micros,
    /// The budgets of the runs that have not ended.
    pub reserved_micros: Micros,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Account {
    /// Where credits come from, so it is the only one below zero.
    Granted,
    Balance,
    Reserved,
    Model,
    Compute,
    Tools,
    Surcharge,
}

/// One side of a transaction. A transaction's postings add up to zero.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Posting {
    pub transaction: u64,
    pub at: Timestamp,
    pub run: Option<String>,
    pub account: Account,
    pub amount_micros: i64,
}
