//! What the model has been told and has said, and how many tokens that can be.

use mayfly_types::Model;

use crate::llm::dialect::{self, Message, Prompt, ToolResult, ToolSpec};
use crate::rules::text::truncate;

/// An allowance for what a server adds to a prompt: its chat template, and its instructions for tools.
const HIDDEN_TOKENS: u64 = 1024;
/// An allowance for what a server's chat template puts around the messages of one step.
const HIDDEN_TOKENS_PER_STEP: u64 = 128;
const REMOVED: &str = "[Removed to fit the context.]";
/// A result that the model has not seen is never cut to less than this.
const LEAST_BYTES: usize = 256;

pub struct Conversation {
    system: String,
    messages: Vec<Message>,
    tools: Vec<ToolSpec>,
    last_counted: Option<CountedRequest>,
}

/// A request whose input tokens the server has reported.
#[derive(Clone, Copy)]
struct CountedRequest {
    bytes: u64,
    tokens: u64,
}

pub struct Size {
    pub bytes: u64,
    /// An upper bound, which holds because no token is shorter than a byte.
    pub most_tokens: u64,
    pub likely_tokens: u64,
}

impl Conversation {
    pub fn new(system: String, task: String, tools: Vec<ToolSpec>) -> Self {
        Self { system, messages: vec![Message::User(task)], tools, last_counted: None }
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
        if let Some(CountedRequest { bytes: before, tokens }) = self.last_counted {
            let added = bytes.saturating_sub(before);
            likely_tokens = tokens.saturating_add(added / 3);
            most_tokens = tokens.saturating_add(added + HIDDEN_TOKENS_PER_STEP);
        }
        Size { bytes, most_tokens, likely_tokens }
    }

    /// Notes how many input tokens the server counted in a request of this size.
    pub fn note_count(&mut self, size: &Size, tokens: u64) {
        self.last_counted = (tokens > 0).then_some(CountedRequest { bytes: size.bytes, tokens });
    }

    /// Removes the older half of the results that the model has seen, or else halves the latest results.
    ///
    /// Returns false if there was nothing left to trim.
    pub fn trim(&mut self) -> bool {
        let mut steps: Vec<&mut Vec<ToolResult>> = Vec::new();
        for message in &mut self.messages {
            if let Message::Results(results) = message {
                steps.push(results);
            }
        }
        let Some(latest) = steps.pop() else { return false };

        let mut trimmed = 0;
        let seen: Vec<_> = steps.into_iter().flatten().filter(|result| result.text.len() > REMOVED.len()).collect();
        if seen.is_empty() {
            for result in latest.iter_mut().filter(|result| result.text.len() > 2 * LEAST_BYTES) {
                result.text = truncate(result.text.clone(), result.text.len() / 2);
                trimmed += 1;
            }
        } else {
            trimmed = seen.len().div_ceil(2);
            for result in seen.into_iter().take(trimmed) {
                result.text = REMOVED.into();
            }
        }
        if trimmed > 0 {
            self.last_counted = None;
        }
        trimmed > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_results(sizes: &[usize]) -> Conversation {
        let mut conversation = Conversation::new(String::new(), "task".into(), Vec::new());
        for size in sizes {
            let result = ToolResult { id: "call".into(), text: "x".repeat(*size), is_error: false };
            conversation.push(Message::Results(vec![result]));
        }
        conversation
    }

    fn result_sizes(conversation: &Conversation) -> Vec<usize> {
        let size = |message: &Message| match message {
            Message::Results(results) => Some(results[0].text.len()),
            _ => None,
        };
        conversation.messages.iter().filter_map(size).collect()
    }

    #[test]
    fn old_results_go_before_the_latest_is_cut() {
        let removed = REMOVED.len();
        let mut conversation = with_results(&[100, 100, 800]);
        assert!(conversation.trim());
        assert_eq!(result_sizes(&conversation), [removed, 100, 800]);
        assert!(conversation.trim());
        assert_eq!(result_sizes(&conversation), [removed, removed, 800]);
        assert!(conversation.trim());
        assert!((400..450).contains(&result_sizes(&conversation)[2]));
        assert!(!conversation.trim());
        assert!(!with_results(&[]).trim());
    }
}
