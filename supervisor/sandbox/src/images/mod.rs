//! What guests start from: the built-in templates and their bakes, organizations' templates, and saved guests.
//!
//! [`library::Images`] is the way in. It turns a template's name or a saved guest into files, and files into a machine.
//! This layer uses `model`, `db`, `host` and `machine`.

pub mod bakes;
pub mod built_in;
pub mod guest_files;
pub mod library;
pub mod make;
pub mod saved;
pub mod templates;
