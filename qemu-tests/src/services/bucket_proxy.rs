//! A proxy in front of a rig's bucket, which answers as other S3 servers do, and fails as networks do.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::host::rig::Rig;
use crate::services::bucket::Bucket;

/// Whose S3 the proxy imitates.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Google Cloud Storage without the deletion of several objects at once. Deleting a missing object gets 404.
    Gcs,
    /// Ceph's gateway, for a key that may list only its own prefix. Any call about a missing object gets 403.
    Ceph,
}

/// A kind of request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Call {
    List,
    Get,
    Put,
    Delete,
    Other,
}

/// What goes wrong with one request.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mishap {
    /// The request gets this status and S3 error code, and does not reach the bucket.
    Refused { status: u16, code: &'static str },
    /// Nothing is said for this long, and then the connection is closed.
    Stall(Duration),
    /// The request is carried out, and the connection is closed with no answer.
    LostAnswer,
    /// The connection is closed halfway through the answer's body.
    CutBody,
    /// The answer stops halfway through its body, until the client leaves.
    HungBody,
    /// The answer's body is spread over this long.
    SlowBody(Duration),
}

struct Planned {
    call: Call,
    mishap: Mishap,
}

struct Script {
    dialect: Dialect,
    planned: VecDeque<Planned>,
}

/// The proxy runs until the process ends. Each connection carries one request.
#[derive(Clone)]
pub struct BucketProxy(Arc<Mutex<Script>>);

struct Request {
    method: String,
    target: String,
    /// The whole request, as it is passed on.
    bytes: Vec<u8>,
}

impl Request {
    fn read(connection: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(connection);
        let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
        let method = words.next().unwrap().to_owned();
        let target = words.next().unwrap().to_owned();

        let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let mut bytes = format!("{}\r\nConnection: close\r\n\r\n", head.join("\r\n")).into_bytes();
        reader.take(length.unwrap_or(0)).read_to_end(&mut bytes)?;
        Ok(Self { method, target, bytes })
    }

    fn call(&self) -> Call {
        match self.method.as_str() {
            "GET" if self.target.contains("list-type=2") => Call::List,
            "GET" => Call::Get,
            "PUT" => Call::Put,
            "DELETE" => Call::Delete,
            _ => Call::Other,
        }
    }

    /// Tells whether the request reads or deletes an object that does not exist.
    fn is_about_missing_object(&self) -> bool {
        let is_about_object = self.method == "HEAD" || matches!(self.call(), Call::Get | Call::Delete);
        is_about_object && !Bucket::has(&format!("/buckets{}", self.target))
    }

    /// Gives the answer that a server of this dialect would.
    fn answer(&self, dialect: Dialect) -> io::Result<Vec<u8>> {
        match dialect {
            Dialect::Gcs if self.method == "POST" && self.target.contains("?delete") => {
                Ok(error(400, "NotImplemented"))
            }
            Dialect::Gcs if self.is_about_missing_object() => Ok(error(404, "NoSuchKey")),
            Dialect::Ceph if self.is_about_missing_object() => Ok(error(403, "AccessDenied")),
            _ => self.pass_on(),
        }
    }

    fn pass_on(&self) -> io::Result<Vec<u8>> {
        let mut bucket = TcpStream::connect(Bucket::ADDRESS)?;
        bucket.write_all(&self.bytes)?;
        let mut answer = Vec::new();
        bucket.read_to_end(&mut answer)?;
        Ok(answer)
    }
}

fn error(status: u16, code: &str) -> Vec<u8> {
    let body = format!("<?xml version='1.0' encoding='UTF-8'?><Error><Code>{code}</Code></Error>");
    format!("HTTP/1.1 {status} Error\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// Gives an answer's head and the first half of its body.
fn first_half(answer: &[u8]) -> &[u8] {
    let body_start = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap() + 4;
    &answer[..body_start.midpoint(answer.len())]
}

impl BucketProxy {
    /// Starts a proxy, and points the rig's flags at it in place of the bucket.
    pub fn attach(rig: &mut Rig, dialect: Dialect) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        for flag in &mut rig.flags {
            *flag = flag.replace(Bucket::ADDRESS, &address);
        }

        let proxy = Self(Arc::new(Mutex::new(Script { dialect, planned: VecDeque::new() })));
        let server = proxy.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(connection));
            }
        });
        proxy
    }

    pub fn set_dialect(&self, dialect: Dialect) {
        self.0.lock().unwrap().dialect = dialect;
    }

    /// Makes the next requests of this kind meet these mishaps, one each.
    pub fn plan(&self, call: Call, mishaps: &[Mishap]) {
        self.0.lock().unwrap().planned.extend(mishaps.iter().map(|&mishap| Planned { call, mishap }));
    }

    /// Forgets the mishaps that no request has met, and gives their number.
    pub fn clear(&self) -> usize {
        self.0.lock().unwrap().planned.drain(..).count()
    }

    fn next_mishap(&self, call: Call) -> Option<Mishap> {
        let planned = &mut self.0.lock().unwrap().planned;
        let index = planned.iter().position(|planned| planned.call == call)?;
        Some(planned.remove(index)?.mishap)
    }

    fn serve(&self, mut client: TcpStream) -> io::Result<()> {
        let request = Request::read(&client)?;
        let dialect = self.0.lock().unwrap().dialect;
        match self.next_mishap(request.call()) {
            None => client.write_all(&request.answer(dialect)?)?,
            Some(Mishap::Refused { status, code }) => client.write_all(&error(status, code))?,
            Some(Mishap::Stall(time)) => thread::sleep(time),
            Some(Mishap::LostAnswer) => drop(request.answer(dialect)?),
            Some(Mishap::CutBody) => client.write_all(first_half(&request.answer(dialect)?))?,
            Some(Mishap::HungBody) => {
                client.write_all(first_half(&request.answer(dialect)?))?;
                io::copy(&mut client, &mut io::sink())?;
            }
            Some(Mishap::SlowBody(time)) => {
                const PIECES: u32 = 50;
                let answer = request.answer(dialect)?;
                for piece in answer.chunks(answer.len().div_ceil(PIECES as usize)) {
                    client.write_all(piece)?;
                    thread::sleep(time / PIECES);
                }
            }
        }
        Ok(())
    }
}
