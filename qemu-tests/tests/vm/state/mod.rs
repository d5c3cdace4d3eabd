//! What is kept: snapshots, hibernated sandboxes, volumes, the bucket and archives.

mod archives;
mod hibernation;
mod kept;
mod snapshots;
mod tier;
mod volumes;
