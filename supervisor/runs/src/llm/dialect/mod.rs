//! What differs between the vendors' APIs: how a request is spelt, and how a reply is put together from its events.

mod anthropic;
mod openai;

use mayfly_types::{Model, ModelApi};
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

pub fn of(api: ModelApi) -> &'static dyn Dialect {
    match api {
        ModelApi::Openai => &openai::OpenAi,
        ModelApi::Anthropic => &anthropic::Anthropic,
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn pieces(text: &str, size: usize) -> Vec<String> {
        text.chars().collect::<Vec<_>>().chunks(size).map(String::from_iter).collect()
    }

    /// Some text and two calls, whose pieces take turns where the vendor allows that.
    fn events(api: ModelApi, size: usize) -> Vec<Value> {
        let said = pieces("Looking é", size);
        let arguments = pieces(r#"{"a":"é"}"#, size);
        let mut all = Vec::new();
        if api == ModelApi::Openai {
            let delta = |delta: Value| json!({"choices": [{"delta": delta}], "usage": null});
            all.extend(said.iter().map(|piece| delta(json!({"content": piece}))));
            all.extend([0, 1].map(|n| {
                delta(json!({"tool_calls": [{"index": n, "id": format!("c{n}"), "function": {"name": "f"}}]}))
            }));
            for (piece, n) in arguments.iter().flat_map(|piece| [(piece, 0), (piece, 1)]) {
                all.push(delta(json!({"tool_calls": [{"index": n, "function": {"arguments": piece}}]})));
            }
            all.push(json!({"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}));
            all.push(json!({"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 7}}));
            return all;
        }
        let start = |n, block: Value| json!({"type": "content_block_start", "index": n, "content_block": block});
        let delta = |n, delta: Value| json!({"type": "content_block_delta", "index": n, "delta": delta});
        let usage = json!({"input_tokens": 10, "cache_read_input_tokens": 20, "output_tokens": 1});
        all.extend([
            json!({"type": "message_start", "message": {"usage": usage}}),
            start(0, json!({"type": "text", "text": ""})),
        ]);
        all.extend(said.iter().map(|piece| delta(0, json!({"type": "text_delta", "text": piece}))));
        for n in [1, 2] {
            all.push(start(n, json!({"type": "tool_use", "id": format!("c{}", n - 1), "name": "f", "input": {}})));
            all.extend(
                arguments.iter().map(|piece| delta(n, json!({"type": "input_json_delta", "partial_json": piece}))),
            );
        }
        all.push(json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}}));
        all
    }

    proptest! {
        #[test]
        fn a_reply_is_whole_however_it_is_split_and_has_no_usage_until_its_end(size in 1..12usize, is_openai: bool) {
            let api = if is_openai { ModelApi::Openai } else { ModelApi::Anthropic };
            let mut reader = of(api).reader();
            let mut said = String::new();
            for (index, event) in events(api, size).iter().enumerate() {
                prop_assert!(reader.usage().is_none() && (reader.reply().is_none() || index + 1 == events(api, size).len()));
                said += &reader.take(event);
            }
            let reply = reader.reply().unwrap();
            let calls = ["c0", "c1"].map(|id| ToolCall { id: id.into(), name: "f".into(), arguments: r#"{"a":"é"}"#.into() });
            prop_assert_eq!((&*said, &*reply.text, &reply.calls[..], reader.usage()), ("Looking é", "Looking é", &calls[..], Some(Usage { input_tokens: 30, output_tokens: 7 })));
        }
    }
}
