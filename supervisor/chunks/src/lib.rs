//! The content-addressed store: files as lists of compressed chunks, named by SHA-256.
//!
//! ```text
//! SCOPE/chunks/DIGEST      one chunk, compressed with zstd; the digest is of its plain bytes
//! SCOPE/manifests/DIGEST   a file's size and chunks; the digest is of the manifest, and names the file
//! SCOPE/images/DIGEST      the file unpacked, sparse and read-only; a cache
//! partial/                 what is being written
//! ```
//!
//! A scope is an organization. It sees its own files and the system's, and writes only its own. Everything appears by
//! rename, after all that it refers to is durable. All access is through a [`Hold`]. Every call blocks.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it has |
//! |---|---|
//! | `error`, `disk`, [`sparse`] | plain files and directories |
//! | `area`, `digest`, `manifest` | the stored formats |
//! | `pins`, `cache`, `inventory`, `store` | the store's directory, and what it remembers in memory |
//! | `hold`, `images`, `intake` | reading and adding files |
//! | [`partial`], [`pager`] | an image that is read while it is still being unpacked |
//! | `collect`, `verify` | removing garbage, and finding damage |

mod area;
mod cache;
mod collect;
mod digest;
mod disk;
mod error;
mod hold;
mod images;
mod intake;
mod inventory;
mod manifest;
pub mod pager;
pub mod partial;
mod pins;
pub mod sparse;
mod store;
#[cfg(test)]
mod tests;
mod verify;

pub use collect::{Collection, Root, Swept};
pub use digest::Digest;
pub use error::{Error, Result};
pub use hold::Hold;
pub use images::Image;
pub use intake::Intake;
pub use manifest::{Extent, InvalidManifest, Manifest};
pub use sparse::CHUNK_BYTES;
pub use store::Store;
