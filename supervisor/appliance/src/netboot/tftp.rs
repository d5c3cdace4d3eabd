//! Reads a file by TFTP: RFC 1350, with the block size of RFC 2348.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use tftpd::{ErrorCode, OptionType, Packet, TransferOption};

pub const PORT: u16 = 69;
/// A block of this size fits in one packet, even through a tunnel.
const WANTED_BLOCK_BYTES: usize = 1408;
/// This is the size for a server that knows no options.
const DEFAULT_BLOCK_BYTES: usize = 512;
const HEADER_BYTES: usize = 4;
const RESEND_AFTER: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(10);

/// A transfer that is under way.
pub struct Download {
    socket: UdpSocket,
    server: SocketAddr,
    /// A server answers from a port of its own for each transfer. This is whether `server` has that port yet.
    has_answered: bool,
    last_sent: Vec<u8>,
    block_bytes: usize,
    last_block: u16,
    unread: VecDeque<u8>,
    is_complete: bool,
}

impl Download {
    /// Starts a transfer, or gives none if the server has no such file.
    pub fn open(server: SocketAddr, name: &str) -> io::Result<Option<Self>> {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.set_read_timeout(Some(RESEND_AFTER))?;
        let mut download = Self {
            socket,
            server,
            has_answered: false,
            last_sent: Vec::new(),
            block_bytes: DEFAULT_BLOCK_BYTES,
            last_block: 0,
            unread: VecDeque::new(),
            is_complete: false,
        };

        let options = vec![TransferOption { option: OptionType::BlockSize, value: WANTED_BLOCK_BYTES as u64 }];
        download.send(&Packet::Rrq { filename: name.into(), mode: "octet".into(), options })?;
        match download.await_block() {
            Ok(()) => Ok(Some(download)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn send(&mut self, packet: &Packet) -> io::Result<()> {
        self.last_sent = packet.serialize().map_err(io::Error::other)?;
        self.send_again()
    }

    fn send_again(&self) -> io::Result<()> {
        self.socket.send_to(&self.last_sent, self.server)?;
        Ok(())
    }

    /// Gives the server's next packet. If none comes in time, this sends the last one again and gives none.
    fn receive(&mut self) -> io::Result<Option<Packet>> {
        let mut bytes = [0; HEADER_BYTES + WANTED_BLOCK_BYTES];
        let (length, sender) = match self.socket.recv_from(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return self.send_again().map(|()| None),
            received => received?,
        };
        // A request that was sent twice starts two transfers.
        if self.has_answered && sender != self.server {
            return Ok(None);
        }
        self.server = sender;
        self.has_answered = true;
        Ok(Packet::deserialize(&bytes[..length]).ok())
    }

    /// After block 65,535, some servers count on from 0 and some from 1.
    fn is_next(&self, block: u16) -> bool {
        block == self.last_block.wrapping_add(1) || (self.last_block == u16::MAX && block == 1)
    }

    fn await_block(&mut self) -> io::Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while Instant::now() < deadline {
            match self.receive()? {
                Some(Packet::Data { block_num, data }) if self.is_next(block_num) => {
                    self.last_block = block_num;
                    self.is_complete = data.len() < self.block_bytes;
                    self.unread = data.into();
                    return self.send(&Packet::Ack(block_num));
                }
                Some(Packet::Oack(options)) if self.last_block == 0 => {
                    let size = options.iter().find(|option| option.option == OptionType::BlockSize);
                    self.block_bytes = size.map_or(DEFAULT_BLOCK_BYTES, |size| size.value as usize);
                    self.send(&Packet::Ack(0))?;
                }
                Some(Packet::Error { code, msg }) => {
                    let kind = if code == ErrorCode::FileNotFound { ErrorKind::NotFound } else { ErrorKind::Other };
                    return Err(io::Error::new(kind, format!("the TFTP server says {msg:.100?}")));
                }
                // The server has sent a block again, so the acknowledgement was lost.
                Some(Packet::Data { .. }) => self.send_again()?,
                _ => {}
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, "the TFTP server does not answer"))
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.is_complete {
            self.await_block()?;
        }
        self.unread.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// How a server behaves.
    #[derive(Debug, Clone, Copy)]
    struct Manner {
        /// The size that it agrees to, if it knows options.
        block_bytes: Option<usize>,
        /// The block that follows 65,535.
        rolls_over_to: u16,
        sends_twice: bool,
    }

    /// Serves one request on the loopback, from a second port.
    fn serve(answer: impl FnOnce(UdpSocket) + Send + 'static) -> SocketAddr {
        let listener = UdpSocket::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || {
            let (_, client) = listener.recv_from(&mut [0; 512]).unwrap();
            let transfer = UdpSocket::bind("127.0.0.1:0").unwrap();
            transfer.connect(client).unwrap();
            answer(transfer);
        });
        address
    }

    fn send_file(transfer: &UdpSocket, content: &[u8], manner: Manner) {
        let exchange = |packet: &[u8], block: u16| {
            for _ in 0..=u8::from(manner.sends_twice) {
                // After the last block the client may have gone.
                drop(transfer.send(packet));
            }
            let mut answer = [0; 4];
            while transfer.recv(&mut answer).is_ok() && answer[2..] != block.to_be_bytes() {}
        };
        if let Some(size) = manner.block_bytes {
            exchange(format!("\0\x06blksize\0{size}\0").as_bytes(), 0);
        }
        let size = manner.block_bytes.unwrap_or(DEFAULT_BLOCK_BYTES);
        let mut block = 0u16;
        for start in (0..=content.len()).step_by(size) {
            block = block.checked_add(1).unwrap_or(manner.rolls_over_to);
            let data = &content[start..content.len().min(start + size)];
            exchange(&[&[0, 3], &block.to_be_bytes(), data].concat(), block);
        }
    }

    fn round_trip(length: usize, manner: Manner) -> bool {
        let content: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
        let sent = content.clone();
        let server = serve(move |transfer| send_file(&transfer, &sent, manner));
        let mut received = Vec::new();
        Download::open(server, "file").unwrap().unwrap().read_to_end(&mut received).unwrap();
        received == content
    }

    proptest! {
        #[test]
        fn a_file_arrives_whole(
            length in prop_oneof![0..5000usize, Just(0), Just(1024), Just(WANTED_BLOCK_BYTES)],
            block_bytes in proptest::option::of(prop_oneof![Just(512), Just(WANTED_BLOCK_BYTES), 100..1400usize]),
            sends_twice: bool,
        ) {
            let manner = Manner { block_bytes, rolls_over_to: 0, sends_twice };
            prop_assert!(round_trip(length, manner));
        }
    }

    #[test]
    fn a_file_may_have_more_than_65_535_blocks() {
        for rolls_over_to in [0, 1] {
            assert!(round_trip(8 * 65_600, Manner { block_bytes: Some(8), rolls_over_to, sends_twice: false }));
        }
    }

    #[test]
    fn only_a_missing_file_is_no_error() {
        let refusing = |packet: &'static [u8]| serve(move |transfer| assert!(transfer.send(packet).is_ok()));
        assert!(Download::open(refusing(b"\0\x05\0\x01not found\0"), "file").unwrap().is_none());
        let error = Download::open(refusing(b"\0\x05\0\x02not yours\0"), "file").err().unwrap();
        assert_eq!(error.to_string(), "the TFTP server says \"not yours\"");
    }
}
