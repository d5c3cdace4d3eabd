//! Gets one reply from a model. Each call is paid for before it is sent, and is repeated if that may help.

use std::time::Duration;

use mayfly_types::{Error, Model, RunFailure};
use reqwest::Url;
use serde_json::json;

use crate::db::models::Endpoint;
use crate::db::runs::RunRecord;
use crate::llm::conversation::Conversation;
use crate::llm::dialect::{self, Finish, Reader, Reply, Usage};
use crate::llm::response::{self, CallFailure};
use crate::rules::budget::{Expense, PrepaidCall, price};
use crate::rules::failure::Failure;
use crate::rules::text::root_cause;
use crate::shared::journal::{Change, Journal};

const RETRIES: u32 = 4;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(120);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// A local model may be silent this long while it reads its prompt.
const READ_TIMEOUT: Duration = Duration::from_secs(600);
/// With less room than this for a reply, the conversation is trimmed first.
const USEFUL_TOKENS: u64 = 1024;

type CallOutcome = Result<Reply, CallFailure>;

pub struct ModelClient<'a> {
    journal: &'a Journal,
    model: &'a Model,
    request: reqwest::RequestBuilder,
    /// How much of the budget each call leaves for the sandbox.
    compute_reserve: u64,
}

impl<'a> ModelClient<'a> {
    pub fn new(
        journal: &'a Journal,
        model: &'a Model,
        endpoint: &Endpoint,
        compute_reserve: u64,
    ) -> Result<Self, Error> {
        let dialect = dialect::of(model.api);
        let mut url = Url::parse(&endpoint.base_url).map_err(Error::internal)?;
        url.set_path(&format!("{}{}", url.path().trim_end_matches('/'), dialect.path()));

        let builder = journal.context.outbound.for_operator(&endpoint.base_url).map_err(Error::internal)?;
        let builder = builder.connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
        let mut request = builder.build().map_err(Error::internal)?.post(url);
        for (name, value) in dialect.headers(endpoint.api_key.as_deref()) {
            request = request.header(name, value);
        }
        request = request.header("content-type", "application/json");
        Ok(Self { journal, model, request, compute_reserve })
    }

    /// Gets the model's reply for one step, with retries.
    pub async fn ask(&self, conversation: &mut Conversation, step: u64) -> Result<Reply, Failure> {
        let mut retries = 0;
        loop {
            match self.attempt(conversation, step).await? {
                Ok(reply) => return Ok(reply),
                Err(CallFailure::Overflow(why)) => {
                    if !conversation.trim() {
                        return Err(Failure::new(RunFailure::ContextExceeded, why));
                    }
                    self.journal.report("context_trimmed", json!({})).await?;
                }
                Err(CallFailure::Busy { why, retry_after }) if retries < RETRIES => {
                    self.wait_to_retry(step, retries, &why, retry_after).await?;
                    retries += 1;
                }
                Err(CallFailure::Broken(why)) if retries < RETRIES => {
                    self.wait_to_retry(step, retries, &why, None).await?;
                    retries += 1;
                }
                Err(CallFailure::Busy { why, .. } | CallFailure::Broken(why) | CallFailure::Rejected(why)) => {
                    return Err(Failure::new(RunFailure::ModelFailed, why));
                }
            }
        }
    }

    async fn wait_to_retry(
        &self,
        step: u64,
        retries: u32,
        why: &str,
        retry_after: Option<Duration>,
    ) -> Result<(), Error> {
        let delay = retry_after.unwrap_or(FIRST_RETRY_DELAY * (1 << retries)).min(MAX_RETRY_DELAY);
        let why = format!("{:.600}", self.journal.scrubber.text(why));
        let event = json!({"step": step, "why": why, "wait_ms": delay.as_millis() as u64});
        self.journal.report("model_retry", event).await?;
        tokio::time::sleep(delay).await;
        Ok(())
    }

    /// Makes one call: charges its worst case, sends it, and corrects the charge.
    async fn attempt(&self, conversation: &mut Conversation, step: u64) -> Result<CallOutcome, Failure> {
        let wanted_tokens = self.make_room(conversation).await?;
        let size = conversation.size(self.model);
        let prepaid = self.prepay(step, size.most_tokens, wanted_tokens).await?;

        let mut reader = dialect::of(self.model.api).reader();
        let body = conversation.body(self.model, prepaid.max_output_tokens);
        let outcome = self.send(body, &mut *reader).await?;

        let usage = reader.usage();
        if let Some(usage) = usage {
            conversation.note_count(&size, usage.input_tokens);
        }
        self.correct_charge(step, prepaid.charged, &outcome, usage).await?;
        if let Ok(reply) = &outcome {
            self.require_finished(reply, prepaid.max_output_tokens, wanted_tokens)?;
        }
        Ok(outcome)
    }

    /// Trims the conversation until a reply fits in the model's context, and gives how many tokens that may have.
    async fn make_room(&self, conversation: &mut Conversation) -> Result<u64, Failure> {
        let Model { context_tokens, max_output_tokens, .. } = *self.model;
        loop {
            let tokens = conversation.size(self.model).likely_tokens;
            let room = context_tokens.saturating_sub(tokens).min(max_output_tokens);
            let is_enough = room >= USEFUL_TOKENS.min(max_output_tokens);
            if !is_enough && conversation.trim() {
                self.journal.report("context_trimmed", json!({})).await?;
                continue;
            }
            if room == 0 {
                let why =
                    format!("the conversation has about {tokens} tokens, and the model's context {context_tokens}");
                return Err(Failure::new(RunFailure::ContextExceeded, why));
            }
            return Ok(room);
        }
    }

    async fn prepay(&self, step: u64, input_tokens: u64, wanted_tokens: u64) -> Result<PrepaidCall, Failure> {
        let model = self.model.clone();
        let compute_reserve = self.compute_reserve;
        let charge = move |record: &mut RunRecord| {
            let Some(call) = record.budget.charge_call(&model, input_tokens, wanted_tokens, compute_reserve) else {
                let least = price(&model, input_tokens, 0);
                let left = record.budget.left();
                let why = format!("the model's next call could cost over {least} micros, and {left} are left");
                return Change::silent(Err(Failure::new(RunFailure::BudgetExceeded, why)));
            };
            record.run.steps = step;
            let event = json!({"step": step, "max_output_tokens": call.max_output_tokens});
            Change::reported(Ok(call), "model_call", event)
        };
        self.journal.commit("run_call", charge).await?
    }

    async fn send(&self, body: String, reader: &mut dyn Reader) -> Result<CallOutcome, Error> {
        let request = self.request.try_clone().ok_or_else(|| Error::internal("the request cannot be repeated"))?;
        let failure = match request.body(body).send().await {
            Ok(response) if response.status().is_success() => {
                return response::read_reply(self.journal, response, reader).await;
            }
            Ok(response) => response::read_refusal(response).await,
            Err(error) if error.is_connect() => {
                let why = format!("cannot reach the model's server: {}", root_cause(error));
                CallFailure::Busy { why, retry_after: None }
            }
            Err(error) => CallFailure::Broken(format!("the model's server did not answer: {}", root_cause(error))),
        };
        Ok(Err(failure))
    }

    /// Replaces a call's worst case with its cost. If the server may have worked but gave no usage, the charge stays.
    async fn correct_charge(
        &self,
        step: u64,
        charged: u64,
        outcome: &CallOutcome,
        usage: Option<Usage>,
    ) -> Result<(), Error> {
        let may_have_worked = matches!(outcome, Ok(_) | Err(CallFailure::Broken(_)));
        let cost = match usage {
            Some(usage) => price(self.model, usage.input_tokens, usage.output_tokens),
            None if may_have_worked => charged,
            None => 0,
        };
        let has_replied = outcome.is_ok();
        let correct = move |record: &mut RunRecord| {
            if let Some(usage) = usage {
                record.run.input_tokens = record.run.input_tokens.saturating_add(usage.input_tokens);
                record.run.output_tokens = record.run.output_tokens.saturating_add(usage.output_tokens);
            }
            record.budget.correct(Expense::Model, charged, cost);
            if !has_replied {
                return Change::silent(());
            }
            let event = json!({
                "step": step,
                "input_tokens": usage.map(|usage| usage.input_tokens),
                "output_tokens": usage.map(|usage| usage.output_tokens),
                "cost_micros": cost,
            });
            Change::reported((), "model_reply", event)
        };
        self.journal.commit("run_reply", correct).await
    }

    /// Fails the run if the model refused, or if its reply was cut. The error names the limit that cut it.
    fn require_finished(&self, reply: &Reply, paid_tokens: u64, wanted_tokens: u64) -> Result<(), Failure> {
        let cut_by = |code, limit: &str| {
            let why = format!("the model's reply was cut at {paid_tokens} tokens, which is all that {limit} allows");
            Err(Failure::new(code, why))
        };
        match reply.finish {
            Finish::Done => Ok(()),
            Finish::Refused => Err(Failure::new(RunFailure::ModelFailed, format!("the model refused: {}", reply.text))),
            Finish::Cut if paid_tokens < wanted_tokens => cut_by(RunFailure::BudgetExceeded, "the budget"),
            Finish::Cut if wanted_tokens < self.model.max_output_tokens => {
                cut_by(RunFailure::ContextExceeded, "its context")
            }
            Finish::Cut => cut_by(RunFailure::ModelFailed, "its `max_output_tokens`"),
        }
    }
}
