//! Anthropic's Messages.

use std::collections::BTreeMap;

use mayfly_types::Model;
use serde_json::{Map, Value, json};

use super::interface::{Dialect, Finish, Message, Prompt, Reader, Reply, ToolCall, ToolResult, ToolSpec, Usage, text};

const INPUT_COUNTS: [&str; 3] = ["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"];

pub struct Anthropic;

impl Dialect for Anthropic {
    fn path(&self) -> &'static str {
        "/v1/messages"
    }

    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)> {
        // Its SDKs have sent each, so a server that imitates it may know only one.
        let keys =
            key.into_iter().flat_map(|key| [("x-api-key", key.into()), ("authorization", format!("Bearer {key}"))]);
        keys.chain([("anthropic-version", "2023-06-01".into())]).collect()
    }

    fn body(&self, model: &Model, Prompt { system, messages, tools }: &Prompt<'_>, output_tokens: u64) -> Value {
        let result = |ToolResult { id, text, is_error }: &ToolResult| json!({"type": "tool_result", "tool_use_id": id, "content": text, "is_error": is_error});
        let spell = |message: &Message| match message {
            Message::User(text) => json!({"role": "user", "content": text}),
            Message::Assistant(message) => message.clone(),
            Message::Results(results) => {
                json!({"role": "user", "content": results.iter().map(result).collect::<Value>()})
            }
        };
        let tool = |ToolSpec { name, description, schema }: &ToolSpec| json!({"name": name, "description": description, "input_schema": schema});
        let (messages, tools): (Value, Value) =
            (messages.iter().map(spell).collect(), tools.iter().map(tool).collect());
        json!({"model": model.model, "system": system, "messages": messages, "tools": tools, "max_tokens": output_tokens, "stream": true})
    }

    fn reader(&self) -> Box<dyn Reader> {
        Box::<Blocks>::default()
    }
}

#[derive(Default)]
struct Blocks {
    /// Each with its input, if that has come in pieces.
    blocks: BTreeMap<u64, (Map<String, Value>, String)>,
    counts: Map<String, Value>,
    finish: Option<Finish>,
    has_final_count: bool,
}

impl Blocks {
    fn count(&mut self, usage: &Value) {
        let counts = usage.as_object().into_iter().flatten().filter(|(_, count)| count.is_u64());
        self.counts.extend(counts.map(|(name, count)| (name.clone(), count.clone())));
    }

    fn end(&mut self, reason: &Value, usage: &Value) {
        self.count(usage);
        self.has_final_count = usage["output_tokens"].is_u64();
        self.finish = reason.as_str().map(|reason| match reason {
            "max_tokens" | "model_context_window_exceeded" => Finish::Cut,
            "refusal" => Finish::Refused,
            _ => Finish::Done,
        });
    }

    fn begin(&mut self, index: u64, block: &Value) -> String {
        self.blocks.insert(index, (block.as_object().cloned().unwrap_or_default(), String::new()));
        text(&block["text"]).into()
    }
}

impl Reader for Blocks {
    fn take(&mut self, event: &Value) -> String {
        let index = event["index"].as_u64().unwrap_or(0);
        let delta = &event["delta"];
        match text(&event["type"]) {
            "message_start" => self.count(&event["message"]["usage"]),
            "content_block_start" => return self.begin(index, &event["content_block"]),
            "content_block_delta" => {
                let (block, input) = self.blocks.entry(index).or_default();
                *input += text(&delta["partial_json"]);
                for (field, more) in ["text", "thinking", "signature"]
                    .into_iter()
                    .filter_map(|field| Some((field, delta[field].as_str()?)))
                {
                    if let Value::String(so_far) = block.entry(field).or_insert("".into()) {
                        *so_far += more;
                    }
                }
                return text(&delta["text"]).into();
            }
            "message_delta" => self.end(&delta["stop_reason"], &event["usage"]),
            "message" => {
                self.end(&event["stop_reason"], &event["usage"]);
                return (0..)
                    .zip(event["content"].as_array().into_iter().flatten())
                    .map(|(index, block)| self.begin(index, block))
                    .collect();
            }
            _ => {}
        }
        String::new()
    }

    fn usage(&self) -> Option<Usage> {
        if !self.has_final_count || self.finish.is_none() {
            return None;
        }
        let count = |name: &str| self.counts.get(name).and_then(Value::as_u64);
        let input_tokens = INPUT_COUNTS.iter().filter_map(|name| count(name)).reduce(u64::saturating_add)?;
        Some(Usage { input_tokens, output_tokens: count("output_tokens")? })
    }

    fn reply(&self) -> Option<Reply> {
        let finish = self.finish?;
        let mut said = String::new();
        let mut calls = Vec::new();
        let mut content = Vec::new();
        for (block, input) in self.blocks.values() {
            let mut block = Value::Object(block.clone());
            said += text(&block["text"]);
            if block["type"] == "tool_use" {
                let arguments = if input.is_empty() { block["input"].to_string() } else { input.clone() };
                block["input"] = serde_json::from_str::<Map<_, _>>(&arguments).unwrap_or_default().into();
                calls.push(ToolCall { id: text(&block["id"]).into(), name: text(&block["name"]).into(), arguments });
            }
            // The server refuses an empty text, even its own.
            if block["type"] != "text" || !text(&block["text"]).trim().is_empty() {
                content.push(block);
            }
        }
        Some(Reply { text: said, calls, finish, message: json!({"role": "assistant", "content": content}) })
    }
}
