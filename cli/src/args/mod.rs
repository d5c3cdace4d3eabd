//! The flags and parsers that several commands share.

pub mod groups;
pub mod time;
pub mod values;
