//! What the model has been told and has said, and how many tokens that can be.

use mayfly_types::Model;

use crate::dialect::{self, Message, Prompt, ToolSpec};
use crate::tools::shorten;

/// For what a server adds of its own: its chat template, and its instructions for tools.
const HIDDEN_TOKENS: u64 = 1024;
/// For what it puts around the messages of one step, and each one's spelling in its template.
const HIDDEN_TOKENS_PER_STEP: u64 = 128;
const REMOVED: &str = "[Removed to fit the context.]";
/// A result that the model has not seen is not cut to less.
const LEAST_BYTES: usize = 256;

pub struct Conversation {
    system: String,
    messages: Vec<Message>,
    tools: Vec<ToolSpec>,
    /// The last request's size in bytes, and the tokens that the server counted in it.
    counted: Option<(u64, u64)>,
}

pub struct Size {
    pub bytes: u64,
    /// No token is shorter than a byte.
    pub most_tokens: u64,
    pub likely_tokens: u64,
}

impl Conversation {
    pub fn new(system: String, task: String, tools: Vec<ToolSpec>) -> Self {
        Self { system, messages: vec![Message::User(task)], tools, counted: None }
    }

    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    pub fn body(&self, model: &Model, output_tokens: u64) -> String {
        let prompt = Prompt { system: &self.system, messages: &self.messages, tools: &self.tools };
        dialect::of(model.api).body(model, &prompt, output_tokens).to_string()
    }

    pub fn size(&self, model: &Model) -> Size {
        let bytes = self.body(model, 0).len() as u64;
        let mut most_tokens = bytes + HIDDEN_TOKENS;
        let mut likely_tokens = bytes / 4;
        if let Some((before, tokens)) = self.counted {
            let added = bytes.saturating_sub(before);
            likely_tokens = tokens.saturating_add(added / 3);
            most_tokens = tokens.saturating_add(added + HIDDEN_TOKENS_PER_STEP);
        }
        Size { bytes, most_tokens, likely_tokens }
    }

    pub fn note_count(&mut self, size: &Size, tokens: u64) {
        self.counted = Some((size.bytes, tokens)).filter(|_| tokens > 0);
    }

    /// Removes the older half of the results that the model has seen, or else halves the latest. Tells whether it could.
    pub fn trim(&mut self) -> bool {
        let mut steps = self.messages.iter_mut().filter_map(|message| match message {
            Message::Results(results) => Some(results),
            _ => None,
        });
        let latest = steps.next_back().into_iter().flatten().filter(|result| result.text.len() > 2 * LEAST_BYTES);
        let seen: Vec<_> = steps.flatten().filter(|result| result.text.len() > REMOVED.len()).collect();
        let older = seen.len().div_ceil(2);
        let is_latest = seen.is_empty();
        let mut has_changed = false;
        for result in seen.into_iter().take(older).chain(latest.filter(|_| is_latest)) {
            result.text = if is_latest { shorten(result.text.clone(), result.text.len() / 2) } else { REMOVED.into() };
            self.counted = None;
            has_changed = true;
        }
        has_changed
    }
}
