//! What every dialect provides, and the messages that all of them share.

use mayfly_types::Model;
use serde_json::Value;

pub struct ToolSpec {
    pub name: String,
    pub description: String,
    pub schema: Value,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// The arguments as the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Debug, Clone)]
pub struct ToolResult {
    pub id: String,
    pub text: String,
    pub is_error: bool,
}

pub enum Message {
    User(String),
    /// A reply in the vendor's own form, since parts of it must go back unchanged.
    Assistant(Value),
    Results(Vec<ToolResult>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Finish {
    Done,
    /// The reply reached its limit of tokens.
    Cut,
    Refused,
}

#[derive(Debug, PartialEq)]
pub struct Reply {
    pub text: String,
    pub calls: Vec<ToolCall>,
    pub finish: Finish,
    pub message: Value,
}

pub struct Prompt<'a> {
    pub system: &'a str,
    pub messages: &'a [Message],
    pub tools: &'a [ToolSpec],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
}

/// Puts one reply together from its events.
pub trait Reader: Send {
    /// Takes an event, or a whole reply from a server that does not stream. Gives the text that it adds.
    fn take(&mut self, event: &Value) -> String;

    /// Gives the token counts, once both are final.
    fn usage(&self) -> Option<Usage>;

    /// Gives the whole reply, or `None` if it broke off.
    fn reply(&self) -> Option<Reply>;
}

pub trait Dialect: Send + Sync {
    /// The path of the API below a model's base URL.
    fn path(&self) -> &'static str;

    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)>;

    fn body(&self, model: &Model, prompt: &Prompt<'_>, output_tokens: u64) -> Value;

    fn reader(&self) -> Box<dyn Reader>;
}

/// Gives a JSON string, or nothing for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
