//! Resources: their shape, their rows in the ledger, and their release.

pub use crate::db::resources::{
    abandon, all_open, disown, failing, forget, hand_over, history, open, outcomes, record, retire, retired,
};
pub use crate::model::{Attempt, Gone, Kind, Resource, Row};
pub use crate::release::{Kinds, Left};
