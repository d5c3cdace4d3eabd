//! The kinds of resource that this crate has.

/// The files of a snapshot, a hibernated sandbox or a template.
pub const SAVED_STATE: &str = "saved_state";
/// The files that a machine was started from.
pub const STORE_REFERENCE: &str = "store_reference";
/// A pack in the bucket.
pub const REMOTE_OBJECT: &str = "remote_object";
pub const VOLUME: &str = "volume";
pub const ATTACHMENT: &str = "volume_attachment";
/// The files of an item in a fleet's bucket, or a loan of them.
pub const SHARED_STATE: &str = "shared_state";
