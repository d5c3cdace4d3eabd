//! Organizations and their API keys.

mod keys;

pub use keys::{Caller, Keys};
