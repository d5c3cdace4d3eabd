//! The model's side of both vendors' APIs, following a script. A test checks that their own SDKs accept its replies.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::{Api, Events, Received, Server, Wire};

#[derive(Clone)]
pub enum Turn {
    Say(String),
    /// Each is a tool's name and its arguments.
    Call(Vec<(&'static str, Value)>),
    /// A status with perhaps more header lines, and a message.
    Fail(&'static str, String),
    /// Some text, and then the connection closes.
    Break,
    /// Some text, and then nothing.
    Hang,
}

impl Turn {
    pub fn say(text: impl ToString) -> Self {
        Self::Say(text.to_string())
    }

    pub fn call(tool: &'static str, arguments: Value) -> Self {
        Self::Call(vec![(tool, arguments)])
    }
}

/// It is registered as the models `openai` and `anthropic`.
pub struct Provider {
    pub server: Server,
    scripts: Arc<Mutex<HashMap<String, VecDeque<Turn>>>>,
}

fn pieces(text: &str) -> Vec<String> {
    text.chars().collect::<Vec<_>>().chunks(5).map(String::from_iter).collect()
}

fn openai(text: &str, calls: &[(String, &str, String)]) -> Vec<Value> {
    let chunk = |choices: Value, usage: Value| json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices, "usage": usage});
    let delta = |delta: Value, finish: Option<&str>| {
        chunk(json!([{"index": 0, "delta": delta, "finish_reason": finish}]), Value::Null)
    };
    let mut all = vec![delta(json!({"role": "assistant"}), None)];
    all.extend(pieces(text).iter().map(|piece| delta(json!({"content": piece}), None)));
    for (index, (id, name, arguments)) in calls.iter().enumerate() {
        let first = json!({"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": ""}});
        let rest = pieces(arguments).into_iter().map(|piece| json!({"index": index, "function": {"arguments": piece}}));
        all.extend([first].into_iter().chain(rest).map(|call| delta(json!({"tool_calls": [call]}), None)));
    }
    all.push(delta(json!({}), Some(if calls.is_empty() { "stop" } else { "tool_calls" })));
    all.push(chunk(json!([]), json!({"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120})));
    all
}

fn anthropic(text: &str, calls: &[(String, &str, String)]) -> Vec<Value> {
    let message = json!({
        "id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "stop_reason": null,
        "stop_sequence": null, "usage": {"input_tokens": 100, "output_tokens": 1},
    });
    let mut all = vec![json!({"type": "message_start", "message": message}), json!({"type": "ping"})];
    let said = (json!({"type": "text", "text": ""}), "text_delta", "text", text);
    let used = calls.iter().map(|(id, name, arguments)| {
        (
            json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
            "input_json_delta",
            "partial_json",
            &**arguments,
        )
    });
    for (index, (block, kind, field, text)) in [said].into_iter().chain(used).enumerate() {
        all.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        let delta =
            |piece| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}});
        all.extend(pieces(text).into_iter().map(delta));
        all.push(json!({"type": "content_block_stop", "index": index}));
    }
    let ending = json!({"stop_reason": if calls.is_empty() { "end_turn" } else { "tool_use" }, "stop_sequence": null});
    all.extend([
        json!({"type": "message_delta", "delta": ending, "usage": {"output_tokens": 20}}),
        json!({"type": "message_stop"}),
    ]);
    all
}

/// The first word of its prompt.
fn script_of(body: &Value) -> String {
    let first = body["messages"].as_array().unwrap().iter().find(|message| message["role"] == "user").unwrap();
    first["content"].as_str().unwrap().split_whitespace().next().unwrap().into()
}

fn play(request: &Received, turn: Turn, wire: &mut Wire) -> io::Result<()> {
    let is_openai = request.line == "POST /v1/chat/completions";
    let key = request.headers["authorization"].replace("Bearer ", "");
    assert!(key == Provider::KEY && (is_openai || request.line == "POST /v1/messages"), "{request:?}");
    let (text, calls) = match &turn {
        Turn::Fail(head, message) => {
            let error = json!({"type": "error", "error": {"type": "api_error", "message": message}});
            return wire.answer(&format!("{head}\r\nContent-Type: application/json"), error.to_string().as_bytes());
        }
        Turn::Say(text) => (&**text, &[][..]),
        Turn::Call(calls) => ("", &calls[..]),
        Turn::Break | Turn::Hang => ("This reply will never end", &[][..]),
    };
    let calls: Vec<_> =
        calls.iter().map(|(name, arguments)| (mayfly_types::new_id("call"), *name, arguments.to_string())).collect();
    let events = if is_openai { openai(text, &calls) } else { anthropic(text, &calls) };
    let is_whole = matches!(turn, Turn::Say(_) | Turn::Call(_));
    wire.begin("200 OK\r\nContent-Type: text/event-stream")?;
    for event in &events[..if is_whole { events.len() } else { 4 }] {
        let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        wire.chunk(format!("{name}data: {event}\n\n").as_bytes())?;
    }
    match turn {
        Turn::Break => Ok(()),
        Turn::Hang => wire.hang(),
        _ => wire.chunk(if is_openai { b"data: [DONE]\n\n" } else { b"\n" }).and_then(|()| wire.chunk(b"")),
    }
}

impl Provider {
    pub const KEY: &str = "the-providers-key";
    /// Of each reply: 100 tokens in at 1 micro each, and 20 out at 5.
    pub const COST: u64 = 200;

    /// `api` is the operator's, whose organization gets these credits.
    pub fn attach(api: &Api, credits: u64) -> Self {
        let scripts = Arc::<Mutex<HashMap<String, VecDeque<Turn>>>>::default();
        let shared = scripts.clone();
        let server = Server::start(move |request, wire| {
            let name = script_of(&serde_json::from_str(&request.body).unwrap());
            let turn = shared
                .lock()
                .unwrap()
                .get_mut(&name)
                .and_then(|turns| if turns.len() > 1 { turns.pop_front() } else { turns.front().cloned() });
            play(request, turn.unwrap_or(Turn::say("done")), wire)
        });
        for (name, rest) in [("openai", "/v1"), ("anthropic", "/")] {
            let model = json!({
                "name": name, "api": name, "base_url": format!("{}{rest}", server.url), "api_key": Self::KEY,
                "input_micros_per_mtok": 1_000_000, "output_micros_per_mtok": 5_000_000, "zero_retention": name == "anthropic",
            });
            api.post("/v1/models", model).expect(201);
        }
        api.post("/v1/credits", json!({"amount_micros": credits})).expect(201);
        Self { server, scripts }
    }

    /// For a prompt that begins with `name`. Its last turn is repeated for ever. Any other prompt is answered `done`.
    pub fn script(&self, name: &str, turns: impl IntoIterator<Item = Turn>) {
        self.scripts.lock().unwrap().insert(name.into(), turns.into_iter().collect());
    }

    /// The bodies that it has been sent for a script.
    pub fn asked(&self, name: &str) -> Vec<Value> {
        let bodies = self.server.received().into_iter().map(|request| serde_json::from_str(&request.body).unwrap());
        bodies.filter(|body| script_of(body) == name).collect()
    }
}

impl Api {
    /// Gives its path. The model and the budget have defaults.
    #[track_caller]
    pub fn start_run(&self, mut request: Value) -> String {
        for (field, default) in [("model", json!("openai")), ("max_cost_micros", json!(100_000))] {
            request.as_object_mut().unwrap().entry(field).or_insert(default);
        }
        format!("/v1/runs/{}", self.post("/v1/runs", request).expect(201)["id"].as_str().unwrap())
    }

    #[track_caller]
    pub fn result_of(&self, run: &str) -> Value {
        let ended = self.get(&format!("{run}?wait=600")).expect(200);
        assert!(ended["ended_at"].is_string(), "{ended}");
        ended
    }

    /// The data of its events of one type, up to its end.
    pub fn events_of(&self, run: &str, kind: &str) -> Vec<Value> {
        let events = Events::new(self.request("GET", &format!("{run}/events")));
        events.filter(|(name, _)| name == kind).map(|(_, event)| event["data"].clone()).collect()
    }

    /// The balance and what is reserved, once the postings have been seen to add up to them and to zero.
    #[track_caller]
    pub fn credits(&self) -> [i64; 2] {
        let (credits, postings) = (self.get("/v1/credits").expect(200), self.list("/v1/credits/postings"));
        let sum = |account: &str| {
            let own = postings.iter().filter(|posting| posting["account"].as_str().unwrap().starts_with(account));
            own.map(|posting| posting["amount_micros"].as_i64().unwrap()).sum::<i64>()
        };
        assert_eq!(
            json!([0, credits["balance_micros"], credits["reserved_micros"]]),
            json!(["", "balance", "reserved"].map(sum))
        );
        ["balance", "reserved"].map(sum)
    }
}
