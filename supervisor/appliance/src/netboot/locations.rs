//! Finds the directories that `netboot.efi` may have come from. Firmware does not tell it.

use std::io::Read;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use anyhow::Result;
use dhcproto::v4::{DhcpOption, Flags, Message, MessageType};
use reqwest::Url;

use crate::netboot::dhcp::{self, BootAnswer, Dhcp, Role};
use crate::netboot::download;

const ROLES: [Role; 4] = [Role::HttpFirmware, Role::Ipxe, Role::PxeFirmware, Role::Mayfly];
/// A proxy server that names no file in its offer gives one when asked on this port.
const PROXY_PORT: u16 = 4011;
const ROUNDS: u32 = 2;
const MAX_ANSWERS: usize = 32;
const MAX_SCRIPT_BYTES: u64 = 64 * 1024;
const KERNEL: &str = "netboot.efi";

struct Question {
    role: Role,
    message: Message,
}

/// A file that a server names to a client in some role.
pub struct BootFile {
    role: Role,
    url: Url,
}

/// Asks for the boot file of every role, within `timeout`. `own` is the port's address.
///
/// The questions go one at a time, since a server may drop those of a client that it is still answering.
pub fn ask_for_boot_files(dhcp: &Dhcp, own: Ipv4Addr, timeout: Duration) -> Result<Vec<BootFile>> {
    let questions = ROLES.map(|role| Question { role, message: dhcp::boot_question(&dhcp.mac, role) });
    let listen = timeout / (ROUNDS * ROLES.len() as u32);
    let mut files: Vec<BootFile> = Vec::new();
    for question in (0..ROUNDS).flat_map(|_| &questions) {
        if files.iter().all(|file| file.role != question.role) {
            dhcp.send(&question.message, dhcp::SERVERS)?;
        }
        let deadline = Instant::now() + listen;
        while files.len() < MAX_ANSWERS
            && let Some(answer) = dhcp.receive(deadline)?
        {
            let asked = questions.iter().find(|one| one.message.xid() == answer.xid());
            files.extend(asked.and_then(|asked| follow_up(dhcp, own, asked, &answer)));
        }
    }
    Ok(files)
}

/// Gives the boot file in an answer. If the answer is a proxy's and has none, this asks the proxy for it.
fn follow_up(dhcp: &Dhcp, own: Ipv4Addr, question: &Question, answer: &Message) -> Option<BootFile> {
    if let Some(url) = boot_url(answer) {
        return Some(BootFile { role: question.role, url });
    }
    let proxy = proxy_to_ask(answer, question.role)?;
    if let Err(error) = dhcp.send(&proxy_request(&question.message, own), proxy) {
        eprintln!("{error:#}");
    }
    None
}

fn proxy_to_ask(answer: &Message, role: Role) -> Option<SocketAddrV4> {
    let is_proxy_offer = answer.is_for(role) && answer.opts().has_msg_type(MessageType::Offer);
    let address = answer.boot_server().filter(|_| is_proxy_offer)?.parse().ok()?;
    Some(SocketAddrV4::new(address, PROXY_PORT))
}

fn proxy_request(discover: &Message, own: Ipv4Addr) -> Message {
    let mut request = discover.clone();
    request.set_flags(Flags::default());
    request.set_ciaddr(own);
    request.opts_mut().insert(DhcpOption::MessageType(MessageType::Request));
    request
}

/// Gives an answer's boot file as a URL. A plain name is one for TFTP.
fn boot_url(answer: &Message) -> Option<Url> {
    let file = answer.boot_file()?;
    if file.contains("://") {
        return Url::parse(file).ok();
    }
    let mut url = Url::parse(&format!("tftp://{}", answer.boot_server()?)).ok()?;
    url.set_path(&format!("/{}", file.replace('\\', "/")));
    Some(url)
}

/// Lists the directories to look in, best first. `config_url` is the one that the kernel was given.
pub fn directories(files: &[BootFile], config_url: Option<Url>) -> Vec<Url> {
    let mut found = Vec::new();
    for BootFile { role, url } in files {
        if *role == Role::Ipxe && !url.path().ends_with(".efi") {
            found.extend(kernels_in_script(url, &read_script(url)).iter().filter_map(directory_of));
        }
        if *role != Role::Mayfly {
            found.extend(directory_of(url));
        }
    }
    let given_by_dhcp = files.iter().filter(|file| file.role == Role::Mayfly).map(|file| &file.url);
    for config in config_url.iter().chain(given_by_dhcp) {
        found.extend(directories_above(config));
    }

    // TFTP is far slower than HTTP.
    found.sort_by_key(|directory| directory.scheme() == "tftp");
    let mut distinct = Vec::new();
    for directory in found {
        if !distinct.contains(&directory) {
            distinct.push(directory);
        }
    }
    distinct
}

fn directory_of(file: &Url) -> Option<Url> {
    file.join(".").ok()
}

/// Gives the directory of a file, and each one that holds that.
fn directories_above(file: &Url) -> impl Iterator<Item = Url> {
    let parent = |directory: &Url| directory.join("..").ok().filter(|parent| parent != directory);
    std::iter::successors(directory_of(file), parent)
}

/// A script that cannot be read suggests nothing.
fn read_script(url: &Url) -> String {
    let read = || -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(script) = download::open(url)? {
            script.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    };
    let bytes = read().inspect_err(|error| eprintln!("{error:#}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Gives the places from which an iPXE script loads the kernel, except those that it works out from variables.
fn kernels_in_script(url: &Url, script: &str) -> Vec<Url> {
    let kernels = script.split_whitespace().filter(|word| word.ends_with(KERNEL) && !word.contains('$'));
    kernels.filter_map(|kernel| url.join(kernel).ok()).take(MAX_ANSWERS).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::netboot::dhcp::tests::offer;

    const SERVER_ID: &[u8] = b"\x36\x04\x0a\x00\x00\x02";

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    fn texts(urls: Vec<Url>) -> Vec<String> {
        urls.into_iter().map(String::from).collect()
    }

    #[test]
    fn a_plain_boot_file_is_on_the_next_server_or_else_the_named_one_or_else_the_one_that_answered() {
        let found = |answer: &Message| boot_url(answer).unwrap().to_string();
        let mut answer = offer("boot\\netboot.efi", SERVER_ID);
        assert_eq!(found(&answer), "tftp://10.0.0.2/boot/netboot.efi");
        answer.opts_mut().insert(DhcpOption::TFTPServerName(b"files.test\0".into()));
        assert_eq!(found(&answer), "tftp://files.test/boot/netboot.efi");
        answer.set_siaddr([10, 0, 0, 3]);
        assert_eq!(found(&answer), "tftp://10.0.0.3/boot/netboot.efi");

        assert_eq!(found(&offer("/srv/netboot.efi", SERVER_ID)), "tftp://10.0.0.2//srv/netboot.efi");
        assert_eq!(found(&offer("http://a/b/netboot.efi", SERVER_ID)), "http://a/b/netboot.efi");
    }

    #[test]
    fn only_a_proxys_offer_is_followed_up() {
        let proxy = |options: &[u8]| proxy_to_ask(&offer("", &[SERVER_ID, options].concat()), Role::PxeFirmware);
        assert_eq!(proxy(b"\x35\x01\x02\x3c\x09PXEClient").unwrap().to_string(), "10.0.0.2:4011");
        assert_eq!(proxy(b"\x35\x01\x05\x3c\x09PXEClient"), None);
        assert_eq!(proxy(b"\x35\x01\x02"), None);
    }

    #[test]
    fn http_comes_before_tftp_and_a_configuration_suggests_every_directory_above_it() {
        let files = [
            BootFile { role: Role::PxeFirmware, url: url("tftp://a/boot/netboot.efi") },
            BootFile { role: Role::Ipxe, url: url("tftp://a/boot/netboot.efi") },
            BootFile { role: Role::HttpFirmware, url: url("http://a/netboot.efi") },
            BootFile { role: Role::Mayfly, url: url("http://a/configs/{mac}.toml?x=1") },
        ];
        assert_eq!(
            texts(directories(&files, Some(url("http://b/one/two.toml")))),
            ["http://a/", "http://b/one/", "http://b/", "http://a/configs/", "tftp://a/boot/"]
        );
    }

    #[test]
    fn a_script_names_its_kernels() {
        let script =
            "#!ipxe\r\nchain http://b/mayfly/netboot.efi quiet\r\nkernel v2/netboot.efi\r\nchain ${x}/netboot.efi";
        assert_eq!(
            texts(kernels_in_script(&url("http://a/menu/boot.ipxe"), script)),
            ["http://b/mayfly/netboot.efi", "http://a/menu/v2/netboot.efi"]
        );
    }

    proptest! {
        #[test]
        fn any_boot_file_gives_a_few_directories(file in "(http://|tftp://|x:)?[a-c/.:%?#@\\\\]{0,40}") {
            let files = Vec::from_iter(boot_url(&offer(&file, SERVER_ID)).map(|url| BootFile { role: Role::Mayfly, url }));
            prop_assert!(directories(&files, None).len() <= file.len() + 1);
        }
    }
}
