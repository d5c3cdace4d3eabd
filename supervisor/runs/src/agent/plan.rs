//! A run's request once it has been checked, with everything that it refers to looked up.

use bytes::Bytes;
use mayfly_broker::{Granted, Scrubber};
use mayfly_types::{CreateRun, Micros, Model};

use crate::db::models::Endpoint;

pub struct Plan {
    /// The request, without its files.
    pub request: CreateRun,
    pub max_cost: Micros,
    pub timeout_seconds: u64,
    pub max_steps: u64,
    pub model: Model,
    pub endpoint: Endpoint,
    pub files: Vec<PlannedFile>,
    pub connections: Vec<Granted>,
    pub scrubber: Scrubber,
}

pub struct PlannedFile {
    pub name: String,
    pub size: usize,
    pub source: FileSource,
}

pub enum FileSource {
    Inline(Bytes),
    /// The id of an uploaded file, which is read only once the run starts.
    Uploaded(String),
}
