//! A small HTTP server on a rig's loopback, whose answers a test writes, and which keeps what it is sent.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

#[derive(Debug, Clone)]
pub struct Received {
    /// The method and the target.
    pub line: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
}

/// The connection for the answer.
pub struct Wire(TcpStream);

impl Wire {
    /// `head` is a status, and perhaps more header lines.
    pub fn begin(&mut self, head: &str) -> io::Result<()> {
        write!(self.0, "HTTP/1.1 {head}\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
    }

    /// An empty one is the end.
    pub fn chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    /// Sends it a few bytes at a time.
    pub fn answer(&mut self, head: &str, body: &[u8]) -> io::Result<()> {
        self.begin(head)?;
        body.chunks(7).chain([&[][..]]).try_for_each(|piece| self.chunk(piece))
    }

    /// Returns once the client has left.
    pub fn hang(&mut self) -> io::Result<()> {
        self.0.read(&mut [0]).map(drop)
    }
}

pub struct Server {
    pub url: String,
    received: Arc<Mutex<Vec<Received>>>,
}

fn read(connection: &TcpStream) -> io::Result<Received> {
    let mut reader = BufReader::new(connection);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let line =
        lines.next().and_then(|line| Some(line.rsplit_once(' ')?.0.to_owned())).ok_or(io::ErrorKind::UnexpectedEof)?;
    let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let (headers, mut body): (HashMap<_, _>, _) = (lines.filter_map(header).collect(), String::new());
    reader.take(headers.get("content-length").map_or(0, |length| length.parse().unwrap())).read_to_string(&mut body)?;
    Ok(Received { line, headers, body })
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
                    let request = read(&connection)?;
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
