//! What the supervisor has in memory of one database: its server, its sessions and its log.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mayfly_types::{Code, DatabaseStatus, Error, Result, limits};
use mayfly_util::lock;
use tokio_util::sync::CancellationToken;

use crate::model::record::{Record, State};
use crate::server::log::Log;
use crate::server::process::Server;

/// A server that keeps dying is started again only this often in each window.
const MAX_REVIVALS: usize = 5;
const REVIVAL_WINDOW: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Entry {
    /// This is held while the server starts or stops, and while its roles change.
    pub changing: tokio::sync::Mutex<()>,
    pub log: Arc<Log>,
    now: Mutex<Now>,
}

#[derive(Default)]
struct Now {
    server: Option<Arc<Server>>,
    is_starting: bool,
    /// Why the last start failed.
    error: Option<Error>,
    sessions: HashMap<u64, OpenSession>,
    last_session_number: u64,
    /// When the server started, or a session last ended.
    last_used: Option<Instant>,
    idle_limit: Option<Duration>,
    /// When it was lately started again with no request.
    revivals: Vec<Instant>,
}

struct OpenSession {
    role: String,
    close: CancellationToken,
}

/// A client that has been let in. Its database is not idle while this exists.
pub struct Session {
    entry: Arc<Entry>,
    number: u64,
    /// This fires when the client has lost its access.
    pub closed: CancellationToken,
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut now = lock(&self.entry.now);
        now.sessions.remove(&self.number);
        now.last_used = Some(Instant::now());
    }
}

/// How a database is doing.
pub struct Condition {
    pub status: DatabaseStatus,
    pub error: Option<String>,
    pub connections: u64,
}

impl Now {
    fn is_idle(&self) -> bool {
        let has_waited = self.last_used.zip(self.idle_limit).is_some_and(|(since, limit)| since.elapsed() >= limit);
        self.sessions.is_empty() && has_waited
    }
}

// The server.
impl Entry {
    /// Gives the server, unless it has ended or is being stopped.
    pub fn server(&self) -> Option<Arc<Server>> {
        lock(&self.now).server.clone().filter(|server| !server.has_ended())
    }

    pub fn is_starting(&self) -> bool {
        lock(&self.now).is_starting
    }

    /// Counts a start that no request has asked for, unless there have been too many lately.
    pub fn admit_revival(&self) -> bool {
        let revivals = &mut lock(&self.now).revivals;
        revivals.retain(|at| at.elapsed() < REVIVAL_WINDOW);
        let is_admitted = revivals.len() < MAX_REVIVALS;
        if is_admitted {
            revivals.push(Instant::now());
        }
        is_admitted
    }

    pub(super) fn begin_start(&self) {
        lock(&self.now).is_starting = true;
    }

    pub(super) fn end_start(&self, outcome: &Result<Arc<Server>>) {
        let mut now = lock(&self.now);
        now.is_starting = false;
        now.server = outcome.as_ref().ok().cloned();
        now.error = outcome.as_ref().err().cloned();
        now.last_used = Some(Instant::now());
    }

    pub(super) fn take_server(&self) -> Option<Arc<Server>> {
        lock(&self.now).server.take()
    }

    /// A session that opens after this finds no server, and so starts the next one.
    pub(super) fn take_server_if_idle(&self) -> Option<Arc<Server>> {
        let mut now = lock(&self.now);
        if now.is_idle() { now.server.take() } else { None }
    }

    pub(super) fn is_idle(&self) -> bool {
        lock(&self.now).is_idle()
    }

    pub fn set_idle_limit(&self, limit: Option<Duration>) {
        lock(&self.now).idle_limit = limit;
    }

    pub fn condition(&self, record: &Record) -> Condition {
        let is_running = self.server().is_some();
        let now = lock(&self.now);
        let status = if record.state == State::Deleting {
            DatabaseStatus::Deleting
        } else if is_running {
            DatabaseStatus::Running
        } else if !record.is_awake && !now.is_starting {
            DatabaseStatus::Hibernated
        } else if record.is_awake && now.error.is_some() {
            DatabaseStatus::Failed
        } else if record.has_run {
            DatabaseStatus::Waking
        } else {
            DatabaseStatus::Provisioning
        };
        Condition { status, error: now.error.as_ref().map(ToString::to_string), connections: now.sessions.len() as u64 }
    }
}

// Sessions.
impl Entry {
    pub fn open_session(self: &Arc<Self>, role: &str) -> Result<Session> {
        let mut now = lock(&self.now);
        if now.sessions.len() >= limits::CONNECTIONS_PER_DATABASE {
            let why = format!("the database has {} connections already", limits::CONNECTIONS_PER_DATABASE);
            return Err(Code::TooManyCalls.with(why));
        }
        now.last_session_number += 1;
        let number = now.last_session_number;
        let closed = CancellationToken::new();
        now.sessions.insert(number, OpenSession { role: role.into(), close: closed.clone() });
        Ok(Session { entry: self.clone(), number, closed })
    }

    /// Cuts the sessions of one role, or of all.
    pub fn close_sessions(&self, role: Option<&str>) {
        let now = lock(&self.now);
        for session in now.sessions.values().filter(|session| role.is_none_or(|role| role == session.role)) {
            session.close.cancel();
        }
    }
}
