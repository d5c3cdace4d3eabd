//! The control channel to the supervisor, and the server that answers on it.

mod port;
pub mod server;
mod vsock;
