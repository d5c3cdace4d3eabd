//! One answer from the model: paid for ahead, streamed, and asked for again if that may help.

use std::time::{Duration, Instant};

use eventsource_stream::Eventsource;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_types::{Error, Model, RunFailure};
use reqwest::{Response, Url};
use serde_json::{Value, json};

use crate::Stop;
use crate::budget::{Part, price};
use crate::conversation::Conversation;
use crate::dialect::{self, Finish, Reader, Reply};
use crate::journal::Journal;
use crate::models::Endpoint;
use crate::records::Record;

const RETRIES: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A local model may be silent this long while it reads its prompt.
const SILENCE: Duration = Duration::from_secs(600);
const MAX_REPLY_BYTES: usize = 64 << 20;
const MAX_ERROR_BYTES: usize = 64 << 10;
/// Text is told in pieces at most this often.
const TEXT_PACE: Duration = Duration::from_millis(300);
/// With less room than this for a reply, the conversation is trimmed first.
const USEFUL_TOKENS: u64 = 1024;
/// How the vendors, vLLM and llama.cpp say that a prompt is too long.
const OVERFLOWS: [&str; 5] =
    ["context_length", "context length", "context_size", "context limit", "prompt is too long"];

enum Setback {
    /// The server has done no work. It may say when to come back.
    Busy(String, Option<Duration>),
    Overflow(String),
    Rejected(String),
    /// Nobody knows how much work it has done.
    Broken(String),
}

pub struct Asker<'a> {
    journal: &'a Journal,
    model: &'a Model,
    request: reqwest::RequestBuilder,
    /// What a call leaves of the budget for the sandbox.
    spare: u64,
}

fn cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}

async fn refusal(response: Response) -> Setback {
    let number = |name: &str| response.headers().get(name)?.to_str().ok()?.parse::<f64>().ok();
    let wait = number("retry-after-ms").map(|ms| ms / 1000.0).or(number("retry-after"));
    let status = response.status().as_u16();
    let wait = wait.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let mut body = Vec::new();
    let mut pieces = response.bytes_stream();
    while let Some(Ok(piece)) = pieces.next().await.filter(|_| body.len() < MAX_ERROR_BYTES) {
        body.extend(piece);
    }
    setback(status, &String::from_utf8_lossy(&body), wait)
}

fn broken(why: impl std::fmt::Display) -> Setback {
    Setback::Broken(format!("the model's reply broke off: {why}"))
}

fn setback(status: u16, body: &str, wait: Option<Duration>) -> Setback {
    let json = serde_json::from_str::<Value>(body).unwrap_or_default();
    let why = format!("the model's server answered {status}: {}", json["error"]["message"].as_str().unwrap_or(body));
    match status {
        400 | 413 if status == 413 || OVERFLOWS.iter().any(|sign| body.contains(sign)) => Setback::Overflow(why),
        408 | 409 | 429 | 500.. if json["error"]["code"] != "insufficient_quota" => Setback::Busy(why, wait),
        _ => Setback::Rejected(why),
    }
}

impl<'a> Asker<'a> {
    pub fn new(journal: &'a Journal, model: &'a Model, endpoint: &Endpoint, spare: u64) -> Result<Self, Error> {
        let dialect = dialect::of(model.api);
        let mut url = Url::parse(&endpoint.base_url).map_err(Error::internal)?;
        url.set_path(&format!("{}{}", url.path().trim_end_matches('/'), dialect.path()));
        let client = journal.host.outbound.for_operator(&endpoint.base_url).map_err(Error::internal)?;
        let client = client.connect_timeout(CONNECT_TIMEOUT).read_timeout(SILENCE).build().map_err(Error::internal)?;
        let headers = dialect.headers(endpoint.api_key.as_deref()).into_iter();
        let request = headers.fold(client.post(url), |request, (name, value)| request.header(name, value));
        Ok(Self { journal, model, request: request.header("content-type", "application/json"), spare })
    }

    /// What a zero-retention run says is its output, which is given only once.
    async fn show(&self, text: Vec<u8>) -> Result<(), Error> {
        match text.is_empty() || self.journal.is_zero_retention {
            true => Ok(()),
            false => self.journal.tell("text", json!({"text": String::from_utf8_lossy(&text)})).await,
        }
    }

    async fn read(&self, response: Response, reader: &mut dyn Reader) -> Result<Result<(), Setback>, Error> {
        let is_whole =
            response.headers().get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        let mut total = 0;
        let pieces = response.bytes_stream().map_err(cause).and_then(move |piece| {
            total += piece.len();
            std::future::ready(if total > MAX_REPLY_BYTES { Err("it is too long".into()) } else { Ok(piece) })
        });
        let mut events = match is_whole {
            true => stream::once(pieces.map_ok(Vec::from).try_concat()).boxed(),
            false => pieces.eventsource().map_ok(|event| event.data.into()).map_err(|error| error.to_string()).boxed(),
        };
        let mut scrubbing = self.journal.scrubber.stream();
        let mut unshown = Vec::new();
        let mut shown_at = Instant::now();
        let mut has_begun = false;
        let outcome = loop {
            let event = match events.try_next().await {
                Ok(Some(data)) if data != b"[DONE]" => serde_json::from_slice::<Value>(&data).unwrap_or_default(),
                ending => break ending.map(drop).map_err(broken),
            };
            if let Some(error) = event.get("error").filter(|error| !error.is_null()) {
                // Before any of the reply, it is what a status would have said.
                let status = if error["type"] == "invalid_request_error" || error["code"] == 400 { 400 } else { 500 };
                break Err(if has_begun { broken(error) } else { setback(status, &event.to_string(), None) });
            }
            has_begun |= !matches!(event["type"].as_str(), Some("message_start" | "ping"));
            unshown.extend(scrubbing.push(reader.take(&event).as_bytes()));
            if event["type"] == "message_stop" {
                break Ok(());
            }
            if shown_at.elapsed() >= TEXT_PACE {
                self.show(std::mem::take(&mut unshown)).await?;
                shown_at = Instant::now();
            }
        };
        // A reply that broke off may end in the start of a secret.
        unshown.extend(reader.reply().map(|_| scrubbing.finish()).unwrap_or_default());
        self.show(unshown).await.map(|()| outcome)
    }

    async fn send(&self, body: String, reader: &mut dyn Reader) -> Result<Result<Reply, Setback>, Error> {
        let request = self.request.try_clone().ok_or_else(|| Error::internal("the request cannot be repeated"))?;
        Ok(match request.body(body).send().await {
            Err(error) if error.is_connect() => {
                Err(Setback::Busy(format!("cannot reach the model's server: {}", cause(error)), None))
            }
            Err(error) => Err(Setback::Broken(format!("the model's server did not answer: {}", cause(error)))),
            Ok(response) if !response.status().is_success() => Err(refusal(response).await),
            Ok(response) => {
                let setback = self.read(response, reader).await?.err().unwrap_or_else(|| broken("it has no end"));
                reader.reply().ok_or(setback)
            }
        })
    }

    /// How long the reply can be within the model's context.
    async fn make_room(&self, conversation: &mut Conversation) -> Result<u64, Stop> {
        let Model { context_tokens, max_output_tokens, .. } = *self.model;
        loop {
            let tokens = conversation.size(self.model).likely_tokens;
            let room = context_tokens.saturating_sub(tokens).min(max_output_tokens);
            if room >= USEFUL_TOKENS.min(max_output_tokens) || !conversation.trim() {
                let why =
                    format!("the conversation has about {tokens} tokens, and the model's context {context_tokens}");
                return if room > 0 { Ok(room) } else { Err(Stop(RunFailure::ContextExceeded, why)) };
            }
            self.journal.tell("context_trimmed", json!({})).await?;
        }
    }

    async fn attempt(&self, conversation: &mut Conversation, step: u64) -> Result<Result<Reply, Setback>, Stop> {
        let wanted = self.make_room(conversation).await?;
        let size = conversation.size(self.model);
        let model = self.model.clone();
        let most_input = size.most_tokens;
        let spare = self.spare;
        let charge = move |record: &mut Record| match record.budget.charge_call(&model, most_input, wanted, spare) {
            Some((tokens, charged)) => {
                record.run.steps = step;
                (Ok((tokens, charged)), Some(("model_call", json!({"step": step, "max_output_tokens": tokens}))))
            }
            None => {
                let least = price(&model, most_input, 0);
                let left = record.budget.left();
                (Err(format!("the model's next call could cost over {least} micros, and {left} are left")), None)
            }
        };
        let (tokens, charged) =
            self.journal.commit("run_call", charge).await?.map_err(Stop::of(RunFailure::BudgetExceeded))?;

        let mut reader = dialect::of(self.model.api).reader();
        let outcome = self.send(conversation.body(self.model, tokens), &mut *reader).await?;
        let usage = reader.usage().inspect(|(input, _)| conversation.note_count(&size, *input));
        let cost = match (&outcome, usage) {
            (_, Some((input, output))) => price(self.model, input, output),
            (Ok(_) | Err(Setback::Broken(_)), None) => charged,
            (Err(_), None) => 0,
        };
        let told = outcome.is_ok().then(|| {
            let (input, output) = usage.unzip();
            ("model_reply", json!({"step": step, "input_tokens": input, "output_tokens": output, "cost_micros": cost}))
        });
        let correct = move |Record { run, budget, .. }: &mut Record| {
            let (input, output) = usage.unwrap_or_default();
            run.input_tokens = run.input_tokens.saturating_add(input);
            run.output_tokens = run.output_tokens.saturating_add(output);
            (budget.correct(Part::Model, charged, cost), told)
        };
        self.journal.commit("run_reply", correct).await?;
        let (failure, limit) = match &outcome {
            Ok(Reply { finish: Finish::Refused, text, .. }) => {
                return Err(Stop(RunFailure::ModelFailed, format!("the model refused: {text}")));
            }
            Ok(Reply { finish: Finish::Cut, .. }) if tokens < wanted => (RunFailure::BudgetExceeded, "the budget"),
            Ok(Reply { finish: Finish::Cut, .. }) if wanted < self.model.max_output_tokens => {
                (RunFailure::ContextExceeded, "its context")
            }
            Ok(Reply { finish: Finish::Cut, .. }) => (RunFailure::ModelFailed, "its `max_output_tokens`"),
            _ => return Ok(outcome),
        };
        Err(Stop(failure, format!("the model's reply was cut at {tokens} tokens, which is all that {limit} allows")))
    }

    pub async fn ask(&self, conversation: &mut Conversation, step: u64) -> Result<Reply, Stop> {
        let mut retries = 0;
        loop {
            let (why, wait) = match self.attempt(conversation, step).await? {
                Ok(reply) => return Ok(reply),
                Err(Setback::Overflow(_)) if conversation.trim() => {
                    self.journal.tell("context_trimmed", json!({})).await?;
                    continue;
                }
                Err(Setback::Overflow(why)) => return Err(Stop(RunFailure::ContextExceeded, why)),
                Err(Setback::Busy(why, wait)) if retries < RETRIES => (why, wait),
                Err(Setback::Broken(why)) if retries < RETRIES => (why, None),
                Err(Setback::Busy(why, _) | Setback::Broken(why) | Setback::Rejected(why)) => {
                    return Err(Stop(RunFailure::ModelFailed, why));
                }
            };
            let wait = wait.unwrap_or(FIRST_PAUSE * (1 << retries)).min(LONGEST_PAUSE);
            let why = format!("{:.600}", self.journal.scrubber.text(&why));
            self.journal
                .tell("model_retry", json!({"step": step, "why": why, "wait_ms": wait.as_millis() as u64}))
                .await?;
            tokio::time::sleep(wait).await;
            retries += 1;
        }
    }
}
