//! File calls. Each runs on a thread of its own, so a slow filesystem holds up nothing else.

pub mod basic;
mod entries;
mod operations;
mod upload;
mod watches;
