//! One sandbox in use: its life, commands, files, secrets and meters.

mod bulk;
mod credentials;
mod exec;
mod files;
mod lifecycle;
mod meter;
mod pool;
