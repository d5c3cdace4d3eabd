//! A small HTTP server on a rig's loopback, whose answers a test writes, and which keeps what it is sent.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

/// A request that the server was sent.
#[derive(Debug, Clone)]
pub struct Received {
    /// The method and the target.
    pub line: String,
    /// The headers, by their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
}

/// The connection for the answer.
pub struct Wire(TcpStream);

impl Wire {
    /// Begins an answer whose body follows in chunks. `head` is a status, and perhaps more header lines.
    pub fn begin(&mut self, head: &str) -> io::Result<()> {
        write!(self.0, "HTTP/1.1 {head}\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
    }

    /// Sends a chunk of the body. An empty chunk ends the body.
    pub fn chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    /// Sends a whole answer, a few bytes at a time.
    pub fn answer(&mut self, head: &str, body: &[u8]) -> io::Result<()> {
        self.begin(head)?;
        for piece in body.chunks(7) {
            self.chunk(piece)?;
        }
        self.chunk(&[])
    }

    /// Returns once the client has left.
    pub fn hang(&mut self) -> io::Result<()> {
        let _count = self.0.read(&mut [0])?;
        Ok(())
    }
}

/// A server on a port that the kernel chose. It runs until the process ends.
pub struct Server {
    pub url: String,
    received: Arc<Mutex<Vec<Received>>>,
}

fn read_request(connection: &TcpStream) -> io::Result<Received> {
    let mut reader = BufReader::new(connection);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let (line, _version) = first.rsplit_once(' ').ok_or(io::ErrorKind::UnexpectedEof)?;
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: HashMap<_, _> = lines.filter_map(header).collect();

    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    let mut body = String::new();
    reader.take(length).read_to_string(&mut body)?;
    Ok(Received { line: line.into(), headers, body })
}

impl Server {
    pub fn start(answer: impl Fn(&Received, &mut Wire) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let answer = Arc::new(answer);
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), received: Arc::default() };
        let received = server.received.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let answer = answer.clone();
                let received = received.clone();
                thread::spawn(move || {
                    let request = read_request(&connection)?;
                    received.lock().unwrap().push(request.clone());
                    connection.set_nodelay(true)?;
                    answer(&request, &mut Wire(connection))
                });
            }
        });
        server
    }

    pub fn received(&self) -> Vec<Received> {
        self.received.lock().unwrap().clone()
    }
}
