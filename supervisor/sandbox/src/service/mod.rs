//! TODO

pub mod receipts;
pub mod gateway;
pub mod drain;
pub mod front;
