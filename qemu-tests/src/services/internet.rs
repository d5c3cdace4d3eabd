//! A rig's whole "internet": one more namespace, with a name server and a web server on several addresses.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use hickory_proto::op::{Message, ResponseCode};
use hickory_proto::rr::{RData, Record, RecordType};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Pid, gettid};

use crate::host::rig::{NAME_SERVER, Rig};

/// A request that the web server has answered.
#[derive(Debug, Clone)]
pub struct Request {
    /// The client's address.
    pub from: String,
    /// The method and the target.
    pub line: String,
    pub headers: Vec<String>,
    pub body_bytes: u64,
}

#[derive(Default)]
struct Shared {
    namespace: Option<File>,
    requests: Vec<Request>,
    questions: Vec<String>,
    /// What to answer instead of 200, by target: a status, and perhaps more header lines.
    answers: HashMap<String, String>,
}

/// The new namespace, and the sockets that were bound in it.
struct Endpoints {
    namespace: File,
    web: TcpListener,
    dns: UdpSocket,
}

impl Endpoints {
    /// Moves the calling thread into a new network namespace, with a link to that of the thread `host`.
    fn open(host: Pid) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        let addresses = [Internet::DNS, Internet::WEB, Internet::OTHER, Internet::PRIVATE].join(" ");
        let script = format!(
            "ip link add wan type veth peer name wan netns {host} && ip link set wan up && \
             for address in {addresses}; do ip address add $address/24 dev wan; done"
        );
        assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());

        Self {
            namespace: File::open("/proc/thread-self/ns/net").unwrap(),
            web: TcpListener::bind("0.0.0.0:80").unwrap(),
            dns: UdpSocket::bind((Internet::DNS, 53)).unwrap(),
        }
    }
}

/// The name server and the web server of a rig. They remember what they are asked.
#[derive(Clone, Default)]
pub struct Internet(Arc<Mutex<Shared>>);

impl Internet {
    /// The address of the name server.
    pub const DNS: &str = NAME_SERVER;
    /// The address of `web.test`, and of every name below it.
    pub const WEB: &str = "203.0.113.80";
    /// The address of `other.test`.
    pub const OTHER: &str = "203.0.113.81";
    /// The address of `private.test`.
    pub const PRIVATE: &str = "192.168.77.80";
    /// The address of the rig's host, as the internet sees it.
    pub const HOST: &str = "203.0.113.1";

    pub fn attach(rig: &Rig) -> Self {
        let host = gettid();
        let Endpoints { namespace, web, dns } = thread::spawn(move || Endpoints::open(host)).join().unwrap();
        rig.sh(&format!(
            "ip address add {}/24 dev wan; ip address add 192.168.77.1/24 dev wan; ip link set wan up",
            Self::HOST
        ));

        let shared = Shared { namespace: Some(namespace), ..Shared::default() };
        let internet = Self(Arc::new(Mutex::new(shared)));
        let resolver = internet.clone();
        thread::spawn(move || resolver.resolve(dns));
        internet.serve(web);
        internet
    }

    /// A command that runs in the internet's network namespace.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let namespace = self.0.lock().unwrap().namespace.as_ref().unwrap().as_raw_fd();
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{namespace}", std::process::id())).arg("--").arg(program);
        command
    }

    /// Runs the web server on another listener too, such as one on the rig's host.
    pub fn serve(&self, listener: TcpListener) {
        let internet = self.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let internet = internet.clone();
                thread::spawn(move || internet.answer(connection));
            }
        });
    }

    pub fn requests(&self) -> Vec<Request> {
        self.0.lock().unwrap().requests.clone()
    }

    /// The names that the name server has been asked about.
    pub fn questions(&self) -> Vec<String> {
        self.0.lock().unwrap().questions.clone()
    }

    /// Makes the web server answer this target with a status, and perhaps more header lines, instead of 200.
    pub fn set_answer(&self, target: &str, status: &str) {
        self.0.lock().unwrap().answers.insert(target.into(), status.into());
    }

    /// Answers one request. `/bytes/N` gives that many bytes, and `/echo` keeps the connection and echoes it. All else gives `hello`.
    fn answer(&self, mut connection: TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(connection.try_clone()?);
        let mut headers: Vec<_> =
            (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some((line, _)) = headers.first().and_then(|line| line.rsplit_once(' ')) else { return Ok(()) };
        let target = line.split(' ').nth(1).unwrap_or_default().to_owned();
        let line = line.to_owned();
        headers.remove(0);

        let length =
            headers.iter().find_map(|header| header.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
        let body_bytes = io::copy(&mut (&mut reader).take(length.unwrap_or(0)), &mut io::sink())?;
        let from = connection.peer_addr()?.ip().to_string();
        let status = {
            let mut shared = self.0.lock().unwrap();
            shared.requests.push(Request { from, line, headers, body_bytes });
            shared.answers.get(&target).cloned().unwrap_or("200 OK".into())
        };

        if target == "/echo" {
            io::copy(&mut reader, &mut connection)?;
            return Ok(());
        }
        let body = target.strip_prefix("/bytes/").map_or(b"hello".to_vec(), |count| vec![0; count.parse().unwrap()]);
        write!(connection, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
        connection.write_all(&body)
    }

    fn resolve(&self, socket: UdpSocket) {
        let mut buffer = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut buffer) {
            let mut message = Message::from_vec(&buffer[..length]).unwrap().into_response();
            let query = message.queries[0].clone();
            let name = query.name.to_ascii().to_lowercase();
            let known = [("web.test.", Self::WEB), ("other.test.", Self::OTHER), ("private.test.", Self::PRIVATE)];
            match known.iter().find(|(suffix, _)| name.ends_with(suffix)) {
                Some((_, address)) if query.query_type == RecordType::A => {
                    let address = RData::A(address.parse::<Ipv4Addr>().unwrap().into());
                    message.add_answer(Record::from_rdata(query.name, 60, address));
                }
                Some(_) => {}
                None => message.metadata.response_code = ResponseCode::NXDomain,
            }
            message.metadata.recursion_available = true;

            self.0.lock().unwrap().questions.push(name);
            socket.send_to(&message.to_vec().unwrap(), client).unwrap();
        }
    }
}
