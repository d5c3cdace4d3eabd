//! A host's side of the fleet. Each file uses only those before it in this list:
//!
//! | File | What it does |
//! |---|---|
//! | [`link`] | calls the control planes, and counts the host's claims |
//! | [`enrolment`] | joins, and renews the certificate |
//! | [`shared_state`] | writes items to the fleet's bucket, reads them, and releases them |
//! | [`state`] | holds what the rest needs |
//! | [`batch`] | reads the outbox |
//! | [`orders`] | carries out orders |
//! | [`exchange`] | sends the outbox, and takes in the reply |
//! | [`door`] | serves the control planes' requests |

pub mod batch;
pub mod door;
pub mod enrolment;
pub mod exchange;
pub mod link;
pub mod orders;
pub mod shared_state;
pub mod state;
