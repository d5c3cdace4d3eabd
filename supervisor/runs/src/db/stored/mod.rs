//! The JSON that this crate keeps in the ledger, sealed or not.
//!
//! These types are apart from the API's, so that the API can change without changing what earlier versions must read.
//! The tests hold each against the bytes that the first release wrote.

pub mod callback;
mod enums;
pub mod model;
pub mod run;
pub mod schedule;
pub mod workflow;

/// Asserts that `released` is unchanged after it is read as `Stored`, converted to `Live` and back, and written.
#[cfg(test)]
fn assert_round_trip<Stored, Live>(released: &str) -> Live
where
    Stored: serde::Serialize + serde::de::DeserializeOwned + From<Live> + Into<Live>,
    Live: Clone,
{
    let live: Live = serde_json::from_str::<Stored>(released).unwrap().into();
    assert_eq!(serde_json::to_string(&Stored::from(live.clone())).unwrap(), released);
    live
}
