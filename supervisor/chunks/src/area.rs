//! The directories that each scope has.

#[derive(Clone, Copy)]
pub enum Area {
    Chunks,
    Manifests,
    Images,
}
