//! OpenAI's Chat Completions, which local servers speak too.

use std::collections::BTreeMap;

use mayfly_types::Model;
use serde_json::{Value, json};

use super::interface::{Dialect, Finish, Message, Prompt, Reader, Reply, ToolCall, ToolSpec, Usage, text};

pub struct OpenAi;

impl Dialect for OpenAi {
    fn path(&self) -> &'static str {
        "/chat/completions"
    }

    fn headers(&self, key: Option<&str>) -> Vec<(&'static str, String)> {
        key.map(|key| ("authorization", format!("Bearer {key}"))).into_iter().collect()
    }

    fn body(&self, model: &Model, Prompt { system, messages, tools }: &Prompt<'_>, output_tokens: u64) -> Value {
        let spell = |message: &Message| match message {
            Message::User(text) => vec![json!({"role": "user", "content": text})],
            Message::Assistant(message) => vec![message.clone()],
            Message::Results(results) => {
                results.iter().map(|one| json!({"role": "tool", "tool_call_id": one.id, "content": one.text})).collect()
            }
        };
        let messages: Value =
            [json!({"role": "system", "content": system})].into_iter().chain(messages.iter().flat_map(spell)).collect();
        let mut body = json!({"model": model.model, "messages": messages, "stream": true, "stream_options": {"include_usage": true}});
        body[if model.legacy_max_tokens { "max_tokens" } else { "max_completion_tokens" }] = output_tokens.into();
        let tool = |ToolSpec { name, description, schema }: &ToolSpec| json!({"type": "function", "function": {"name": name, "description": description, "parameters": schema}});
        body["tools"] = tools.iter().map(tool).collect();
        body
    }

    fn reader(&self) -> Box<dyn Reader> {
        Box::<Completion>::default()
    }
}

#[derive(Default)]
struct Completion {
    text: String,
    /// Some servers want it back with the calls that it led to.
    reasoning: String,
    is_refusal: bool,
    calls: BTreeMap<u64, ToolCall>,
    finish: Option<Finish>,
    usage: Option<Usage>,
}

impl Reader for Completion {
    fn take(&mut self, event: &Value) -> String {
        let choice = &event["choices"][0];
        let usage = &event["usage"];
        if let Some(input_tokens) = usage["prompt_tokens"].as_u64()
            && let Some(output_tokens) = usage["completion_tokens"].as_u64()
        {
            self.usage = Some(Usage { input_tokens, output_tokens });
        }
        self.finish = match text(&choice["finish_reason"]) {
            "" => self.finish,
            "length" => Some(Finish::Cut),
            "content_filter" => Some(Finish::Refused),
            _ => Some(Finish::Done),
        };
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        for piece in delta["tool_calls"].as_array().into_iter().flatten() {
            // Without an index, an id begins the next call.
            let unindexed = (self.calls.len() as u64).saturating_sub(text(&piece["id"]).is_empty().into());
            let call = self.calls.entry(piece["index"].as_u64().unwrap_or(unindexed)).or_default();
            for (known, given) in [(&mut call.id, &piece["id"]), (&mut call.name, &piece["function"]["name"])] {
                if known.is_empty() {
                    *known = text(given).into();
                }
            }
            call.arguments += text(&piece["function"]["arguments"]);
        }
        self.reasoning += text(&delta["reasoning_content"]);
        self.is_refusal |= !text(&delta["refusal"]).is_empty();
        let more = [text(&delta["content"]), text(&delta["refusal"])].concat();
        self.text += &more;
        more
    }

    fn usage(&self) -> Option<Usage> {
        self.usage.filter(|_| self.finish.is_some())
    }

    fn reply(&self) -> Option<Reply> {
        let finish = self.finish.map(|finish| if self.is_refusal { Finish::Refused } else { finish })?;
        let named = |call: &ToolCall| match call.id.is_empty() {
            true => ToolCall { id: mayfly_types::new_id("call"), ..call.clone() },
            false => call.clone(),
        };
        let calls: Vec<_> = self.calls.values().map(named).collect();
        let spell = |ToolCall { id, name, arguments }: &ToolCall| {
            // A server would refuse its own model's broken JSON.
            let arguments = if serde_json::from_str::<Value>(arguments).is_ok() { arguments } else { "{}" };
            json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
        };
        let content = Some(&self.text).filter(|text| !text.is_empty());
        let mut message =
            json!({"role": "assistant", "content": content, "tool_calls": calls.iter().map(spell).collect::<Value>()});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.clone().into();
        }
        Some(Reply { text: self.text.clone(), calls, finish, message })
    }
}
