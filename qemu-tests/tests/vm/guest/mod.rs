//! The guest as a Linux machine: its kernel, its memory, its files, and the real software that runs on it.

mod docker;
mod files;
mod kernel;
mod memory;
mod software;
