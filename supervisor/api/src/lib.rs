//! The /v1 HTTP API. It translates and holds no state of its own.
//!
//! Each layer uses only those above it:
//!
//! | Layer | What it holds |
//! |---|---|
//! | `backend` | the services behind the routes |
//! | `http` | what all routes share: authentication, reading requests, writing replies |
//! | `host_agent` | the client of the appliance's privileged agent |
//! | `v1` | the handlers, in a folder for each area, and the list of routes |
//! | `mcp` | the MCP server, whose tools are operations of /v1, and its OAuth endpoints |
//! | `sign_in` | a browser's way to the identity provider and back, and the exchange of codes and tokens for keys |
//! | `listener` | accepts connections, and sends each request to its front door |
//! | `gateway` | what guests are served |

mod backend;
mod gateway;
mod host_agent;
mod http;
mod listener;
mod mcp;
mod sign_in;
mod v1;

pub use backend::{Backend, Services};
pub use gateway::GuestGateway;
pub use http::auth::{Vouched, bearer};
pub use http::{extract, reply, sse};
pub use listener::divert::refuse_visitor;
pub use listener::router::router;
pub use listener::server::{DatabaseDoor, Front, Listeners, PeerCertificate, serve};
pub use v1::admin::reports::usage_reply;
pub use v1::routes::openapi;
pub use v1::sandboxes::disposal::{Options as DestroyOptions, destroy_reply};
