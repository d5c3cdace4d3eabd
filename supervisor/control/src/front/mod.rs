//! What clients call. Each file uses only those before it in this list:
//!
//! | File | What it does |
//! |---|---|
//! | [`route`] | tells from a request's method and path what must be done with it |
//! | [`head`] | checks the caller, and sends a request to a host |
//! | [`finding`] | finds what a name or an id means |
//! | [`storage`] | brings a new sandbox's volumes together on one host |
//! | [`creates`], [`sandboxes`], [`stored`], [`visitors`] | send a request to the right host |
//! | [`lists`], [`merged`], [`reports`] | answer from PostgreSQL, or from several hosts |
//! | [`hosts`], [`audit`] | serve the operator |
//! | [`databases`] | serves the clients of databases |
//! | [`dispatch`] | takes each request to one of those |

pub mod audit;
pub mod creates;
pub mod databases;
pub mod dispatch;
pub mod finding;
pub mod head;
pub mod hosts;
pub mod lists;
pub mod merged;
pub mod reports;
pub mod route;
pub mod sandboxes;
pub mod storage;
pub mod stored;
pub mod visitors;
