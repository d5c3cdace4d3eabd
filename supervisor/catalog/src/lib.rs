//! What is kept on purpose: snapshots, hibernated sandboxes, volumes and templates, here and in a bucket.
//!
//! Each is an [`Item`] with an owner and an expiry. What it occupies is a resource like any other, so it is recorded
//! first, audited, and released by the one path. This crate knows nothing of running guests.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `model` | the stored types, and the rules of expiry |
//! | `db` | all of this crate's SQL |
//! | `disk` | the one account of the disk's room |
//! | `archive`, `bucket` | the format of exports, backups and packs; the S3 client |
//! | `service` | [`Catalog`], with a file for each subject |

mod archive;
mod bucket;
mod db;
mod disk;
mod model;
mod service;

pub use bucket::objects::Objects;
pub use bucket::source::{ChunkSource, FleetBucket};
pub use disk::account::{Claim, DiskAccount, Promise, UploadShare};
pub use model::blueprint::{Blueprint, Settings, WarmUp, Workspace};
pub use model::contents::{Contents, Environment, SavedVolume};
pub use model::item::{Allowance, BUILD_CACHE_PREFIX, Class, Item, PRIVATE_CACHE_PREFIX, State, StorageQuota};
pub use model::kind;
pub use model::room::Pressure;
pub use model::term::Rule;
pub use model::versions;
pub use service::archives::export::Export;
pub use service::archives::import::Arrival;
pub use service::archives::restore::unpack_backup;
pub use service::attachments::{Opened, Writers};
pub use service::catalog::Catalog;
pub use service::collection::Writing;
pub use service::copies::StoppedCopy;
pub use service::databases::{BackupOrder, DatabaseVolume};
pub use service::lazy::{LazyMemory, MemoryOrigin, OpenedSaved};
pub use service::open::Parts;
pub use service::sharing::{PortableItem, Standing};
pub use service::templates::Lifetime;
pub use service::volume_file::format as format_volume;
