//! A plain HTTP client of the API. It uses none of the product's types, so that the tests pin what is on the wire.
//!
//! `api` sends requests. The other files add to it the calls of one area each. All may use `support`.

pub mod api;
mod builds;
pub mod events;
mod runs;
pub mod sandbox;
pub mod state;
