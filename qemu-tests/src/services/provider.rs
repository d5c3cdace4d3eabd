//! The model's side of both vendors' APIs, following a script. A test checks that their own SDKs accept its replies.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::client::api::Api;
use crate::services::server::{Received, Server, Wire};
use crate::services::vendors::{ToolCall, anthropic_events, openai_events};

/// How many events of a reply are sent before it breaks or hangs.
const EVENTS_BEFORE_FAULT: usize = 4;

/// What the model does when it is next asked.
#[derive(Clone)]
pub enum Turn {
    /// Answers with this text.
    Say(String),
    /// Calls tools, each given by its name and its arguments.
    Call(Vec<(&'static str, Value)>),
    /// Fails with a status, perhaps followed by header lines, and a message.
    Fail(&'static str, String),
    /// Sends some text, and then closes the connection.
    Break,
    /// Sends some text, and then nothing more.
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

/// The turns that are still to be played, by the name of their script.
type Scripts = Mutex<HashMap<String, VecDeque<Turn>>>;

/// A scripted model's server, which is registered as the models `openai` and `anthropic`.
pub struct Provider {
    pub server: Server,
    scripts: Arc<Scripts>,
}

/// The name of the script that a request follows, which is the first word of its prompt.
fn script_of(body: &Value) -> String {
    let first = body["messages"].as_array().unwrap().iter().find(|message| message["role"] == "user").unwrap();
    first["content"].as_str().unwrap().split_whitespace().next().unwrap().into()
}

fn next_turn(scripts: &Scripts, name: &str) -> Option<Turn> {
    let mut scripts = scripts.lock().unwrap();
    let turns = scripts.get_mut(name)?;
    if turns.len() > 1 { turns.pop_front() } else { turns.front().cloned() }
}

fn tool_call((name, arguments): &(&'static str, Value)) -> ToolCall {
    ToolCall { id: mayfly_types::new_id("call"), name, arguments: arguments.to_string() }
}

fn send_events(wire: &mut Wire, events: &[Value]) -> io::Result<()> {
    wire.begin("200 OK\r\nContent-Type: text/event-stream")?;
    for event in events {
        let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        wire.chunk(format!("{name}data: {event}\n\n").as_bytes())?;
    }
    Ok(())
}

fn play(request: &Received, turn: Turn, wire: &mut Wire) -> io::Result<()> {
    let is_openai = request.line == "POST /v1/chat/completions";
    let key = request.headers["authorization"].replace("Bearer ", "");
    assert!(key == Provider::KEY && (is_openai || request.line == "POST /v1/messages"), "{request:?}");

    let events_of = if is_openai { openai_events } else { anthropic_events };
    let send_beginning = |wire: &mut Wire| {
        let events = events_of("This reply will never end", &[]);
        send_events(wire, &events[..EVENTS_BEFORE_FAULT])
    };
    let events = match turn {
        Turn::Say(text) => events_of(&text, &[]),
        Turn::Call(calls) => events_of("", &calls.iter().map(tool_call).collect::<Vec<_>>()),
        Turn::Fail(head, message) => {
            let error = json!({"type": "error", "error": {"type": "api_error", "message": message}});
            return wire.answer(&format!("{head}\r\nContent-Type: application/json"), error.to_string().as_bytes());
        }
        Turn::Break => return send_beginning(wire),
        Turn::Hang => {
            send_beginning(wire)?;
            return wire.hang();
        }
    };

    send_events(wire, &events)?;
    wire.chunk(if is_openai { b"data: [DONE]\n\n" } else { b"\n" })?;
    wire.chunk(b"")
}

impl Provider {
    pub const KEY: &str = "the-providers-key";
    /// The cost of each reply, in micros: 100 tokens in at 1 each, and 20 out at 5.
    pub const COST: u64 = 200;

    /// Starts the server and registers its models. `api` is the operator's, whose organization gets these credits.
    pub fn attach(api: &Api, credits: u64) -> Self {
        let scripts = Arc::<Scripts>::default();
        let shared = scripts.clone();
        let server = Server::start(move |request, wire| {
            let name = script_of(&serde_json::from_str(&request.body).unwrap());
            let turn = next_turn(&shared, &name).unwrap_or(Turn::say("done"));
            play(request, turn, wire)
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

    /// Sets the turns for prompts that begin with `name`. The last is repeated for ever. A prompt with no script is
    /// answered `done`.
    pub fn script(&self, name: &str, turns: impl IntoIterator<Item = Turn>) {
        self.scripts.lock().unwrap().insert(name.into(), turns.into_iter().collect());
    }

    /// The bodies of the requests that followed a script.
    pub fn asked(&self, name: &str) -> Vec<Value> {
        let bodies = self.server.received().into_iter().map(|request| serde_json::from_str(&request.body).unwrap());
        bodies.filter(|body| script_of(body) == name).collect()
    }
}
