//! Questions to the DHCP servers on one port.
//!
//! Firmware passes nothing of its own answers on to the system that it boots, so the system asks again.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dhcproto::v4::{Architecture, DhcpOption, Flags, Message, MessageType, Opcode, OptionCode, UnknownOption};
use dhcproto::{Decodable, Encodable};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, setsockopt, socket, sockopt};

use crate::system::ports::Port;

pub const SERVERS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::BROADCAST, 67);
const CLIENT_PORT: u16 = 68;
/// Some relays drop a shorter packet.
const MIN_PACKET_BYTES: usize = 300;
const X86_64_UEFI: u16 = 7;
const X86_64_UEFI_HTTP: u16 = 16;
/// iPXE lists its features in this option, and some servers know it by that.
const IPXE_OPTION: u8 = 175;
const IPXE_HAS_HTTP_AND_EFI: [u8; 6] = [19, 1, 1, 36, 1, 1];

/// What a client says that it is. A server chooses the boot file by that.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    HttpFirmware,
    Ipxe,
    PxeFirmware,
    /// The appliance, whose boot file is the URL of its configuration.
    Mayfly,
}

impl Role {
    /// The class that an answer has if it was made for this role.
    pub fn vendor(self) -> &'static str {
        match self {
            Self::HttpFirmware => "HTTPClient",
            Self::Ipxe | Self::PxeFirmware => "PXEClient",
            Self::Mayfly => "Mayfly",
        }
    }

    fn options(self) -> Vec<DhcpOption> {
        let architecture = if self == Self::HttpFirmware { X86_64_UEFI_HTTP } else { X86_64_UEFI };
        let wanted = vec![OptionCode::ClassIdentifier, OptionCode::TFTPServerName, OptionCode::BootfileName];
        // Without an architecture, dnsmasq's proxy is silent.
        let mut options = vec![
            DhcpOption::ParameterRequestList(wanted),
            DhcpOption::ClientSystemArchitecture(Architecture::from(architecture)),
        ];
        if self == Self::Mayfly {
            options.push(DhcpOption::ClassIdentifier(self.vendor().into()));
            return options;
        }

        let class = format!("{}:Arch:{architecture:05}:UNDI:003001", self.vendor());
        options.push(DhcpOption::ClassIdentifier(class.into()));
        options.push(DhcpOption::ClientNetworkInterface(1, 3, 1));
        if self == Self::Ipxe {
            options.push(DhcpOption::UserClass(b"iPXE".into()));
            options.push(DhcpOption::Unknown(UnknownOption::new(IPXE_OPTION.into(), IPXE_HAS_HTTP_AND_EFI.into())));
        }
        options
    }
}

/// Makes a message with a new id, whose answers are to be broadcast.
pub fn question(mac: &[u8], kind: MessageType, options: Vec<DhcpOption>) -> Message {
    let none = Ipv4Addr::UNSPECIFIED;
    let id = u32::from_be_bytes(mayfly_types::random_bytes());
    let mut message = Message::new_with_id(id, none, none, none, none, mac);
    message.set_flags(Flags::default().set_broadcast());
    message.opts_mut().insert(DhcpOption::MessageType(kind));
    for option in options {
        message.opts_mut().insert(option);
    }
    message
}

/// Makes a DHCPDISCOVER that asks only for the boot file of a role. No request follows it, so it takes no lease.
pub fn boot_question(mac: &[u8], role: Role) -> Message {
    question(mac, MessageType::Discover, role.options())
}

fn encode(message: &Message) -> Result<Vec<u8>> {
    let mut packet = message.to_vec()?;
    packet.resize(packet.len().max(MIN_PACKET_BYTES), 0);
    Ok(packet)
}

fn decode_answer(packet: &[u8]) -> Option<Message> {
    Message::from_bytes(packet).ok().filter(|message| message.opcode() == Opcode::BootReply)
}

/// Gives the text of a field, which may end with a zero.
fn text(field: &[u8]) -> Option<&str> {
    let before_zero = field.split(|byte| *byte == 0).next()?;
    str::from_utf8(before_zero).ok().filter(|text| !text.is_empty())
}

/// What an answer says about booting.
pub trait BootAnswer {
    /// Tells whether the answer has the vendor class of this role.
    fn is_for(&self, role: Role) -> bool;
    fn boot_file(&self) -> Option<&str>;
    /// Gives the name or the address of the server that has the boot file.
    fn boot_server(&self) -> Option<String>;
}

impl BootAnswer for Message {
    fn is_for(&self, role: Role) -> bool {
        let class = self.opts().get(OptionCode::ClassIdentifier);
        matches!(class, Some(DhcpOption::ClassIdentifier(class)) if class.starts_with(role.vendor().as_bytes()))
    }

    fn boot_file(&self) -> Option<&str> {
        match self.opts().get(OptionCode::BootfileName) {
            Some(DhcpOption::BootfileName(file)) => text(file),
            _ => text(self.fname()?),
        }
    }

    fn boot_server(&self) -> Option<String> {
        if !self.siaddr().is_unspecified() {
            return Some(self.siaddr().to_string());
        }
        if let Some(DhcpOption::TFTPServerName(name)) = self.opts().get(OptionCode::TFTPServerName) {
            return text(name).map(str::to_owned);
        }
        match self.opts().get(OptionCode::ServerIdentifier)? {
            DhcpOption::ServerIdentifier(address) => Some(address.to_string()),
            _ => None,
        }
    }
}

/// The DHCP client's socket on one port.
pub struct Dhcp {
    socket: UdpSocket,
    pub mac: Vec<u8>,
}

impl Dhcp {
    pub fn open(port: &Port) -> Result<Self> {
        let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
        // networkd may have the same port.
        setsockopt(&socket, sockopt::ReuseAddr, &true)?;
        setsockopt(&socket, sockopt::Broadcast, &true)?;
        setsockopt(&socket, sockopt::BindToDevice, &port.name.clone().into())?;
        bind(socket.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, CLIENT_PORT)))?;
        let socket = UdpSocket::from(socket);
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
        Ok(Self { socket, mac: hex::decode(port.mac.replace(':', ""))? })
    }

    pub fn send(&self, message: &Message, to: SocketAddrV4) -> Result<()> {
        self.socket.send_to(&encode(message)?, to).with_context(|| format!("cannot send to {to}"))?;
        Ok(())
    }

    /// Gives the next answer to any question, or none once the deadline has passed.
    pub fn receive(&self, deadline: Instant) -> Result<Option<Message>> {
        let mut packet = [0; 4096];
        while Instant::now() < deadline {
            let answer = match self.socket.recv(&mut packet) {
                Ok(length) => decode_answer(&packet[..length]),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => None,
                Err(error) => return Err(error).context("cannot receive DHCP's answer"),
            };
            if answer.is_some() {
                return Ok(answer);
            }
        }
        Ok(None)
    }

    /// Broadcasts a question, and gives what `pick` makes of the first answer that it has a use for.
    pub fn ask<T>(
        &self,
        question: &Message,
        timeout: Duration,
        pick: impl Fn(Message) -> Option<T>,
    ) -> Result<Option<T>> {
        self.send(question, SERVERS)?;
        let deadline = Instant::now() + timeout;
        while let Some(answer) = self.receive(deadline)? {
            if answer.xid() == question.xid()
                && let Some(picked) = pick(answer)
            {
                return Ok(Some(picked));
            }
        }
        Ok(None)
    }
}

/// Gives the URL of the configuration, if the answer was made for the appliance. Any other boot file is for firmware.
pub fn config_url(answer: &Message) -> Option<String> {
    let url = answer.boot_file().filter(|file| file.starts_with("http"))?;
    answer.is_for(Role::Mayfly).then(|| url.into())
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;

    fn offer_packet(file: &str, options: &[u8]) -> Vec<u8> {
        let mut packet = encode(&boot_question(&[2; 6], Role::Mayfly)).unwrap();
        packet[0] = 2;
        packet[108..108 + file.len()].copy_from_slice(file.as_bytes());
        [&packet[..240], options].concat()
    }

    /// An answer with this in its `file` field, and these options.
    pub fn offer(file: &str, options: &[u8]) -> Message {
        decode_answer(&offer_packet(file, options)).unwrap()
    }

    fn has_option(role: Role, option: &[u8]) -> bool {
        let packet = encode(&boot_question(&[2; 6], role)).unwrap();
        packet[240..].windows(option.len()).any(|found| found == option)
    }

    #[test]
    fn a_question_is_a_broadcast_discover() {
        let packet = encode(&boot_question(&[2; 6], Role::Mayfly)).unwrap();
        assert_eq!(packet.len(), MIN_PACKET_BYTES);
        assert_eq!(packet[..4], *b"\x01\x01\x06\x00");
        assert_eq!(packet[10..12], *b"\x80\x00");
        assert_eq!(packet[28..34], [2; 6]);
        assert!(has_option(Role::Mayfly, b"\x35\x01\x01"));
        assert!(decode_answer(&packet).is_none(), "another client's question is no answer");
    }

    #[test]
    fn each_role_has_its_class_and_its_architecture() {
        assert!(has_option(Role::Mayfly, b"\x3c\x06Mayfly"));
        assert!(has_option(Role::Mayfly, b"\x5d\x02\x00\x07"));
        assert!(has_option(Role::PxeFirmware, b"\x3c\x20PXEClient:Arch:00007:UNDI:003001"));
        assert!(has_option(Role::HttpFirmware, b"\x3c\x21HTTPClient:Arch:00016:UNDI:003001"));
        assert!(has_option(Role::HttpFirmware, b"\x5d\x02\x00\x10"));
        assert!(has_option(Role::Ipxe, b"\x4d\x04iPXE"));
        assert!(!has_option(Role::PxeFirmware, b"iPXE"));
    }

    #[test]
    fn only_an_answer_for_the_appliance_gives_its_configuration() {
        assert_eq!(config_url(&offer("http://a/", b"\x00\x3c\x06Mayfly\xff")).unwrap(), "http://a/");
        assert_eq!(config_url(&offer("http://a/", b"\x43\x0ahttp://b/\0\x3c\x06Mayfly")).unwrap(), "http://b/");
        assert_eq!(config_url(&offer("http://a/", b"\x3c\x09PXEClient")), None);
    }

    proptest! {
        #[test]
        fn rubbish_is_no_answer(options in proptest::collection::vec(any::<u8>(), 0..64), length in 0..304usize) {
            let packet = offer_packet("http://a/", &options);
            let answer = decode_answer(&packet[..length.min(packet.len())]);
            prop_assert_eq!(answer.and_then(|answer| config_url(&answer)), None);
        }
    }
}
