//! Templates from a definition: an image, a Dockerfile, or a repository's devcontainer.json.
//!
//! All that a definition brings is fetched, unpacked and run in sandboxes that only the build can enter. The host sees
//! it as bytes on a drive. A build's result is one commit, so a build that fails or is cut short leaves no template.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `dependencies` | what this crate is handed |
//! | `input` | what a build starts from: a Dockerfile, uploaded files, options, a git server |
//! | `db` | all of this crate's SQL, and the stored types |
//! | `work` | the steps of one build, each in an internal sandbox |
//! | `service` | [`Templates`]: the queue of builds, repositories, webhooks and environments |

mod db;
mod dependencies;
mod input;
mod service;
mod work;

pub use dependencies::Dependencies;
pub use input::context::{Spool, Uploads};
pub use service::templates::Templates;
