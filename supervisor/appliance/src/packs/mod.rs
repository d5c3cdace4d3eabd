//! Packs: the signed roots of the built-in templates other than `base`.
//!
//! A version brings its packs after its root in the same partition, or beside `netboot.efi`. Those that an operator adds
//! are files on the data partition.

pub mod format;
pub mod mounts;
pub mod places;
