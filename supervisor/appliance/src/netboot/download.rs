//! Reads a file from a boot server, by HTTP, HTTPS or TFTP.

use std::io::Read;
use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::{StatusCode, Url};

use crate::netboot::tftp;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// This is for each read, and not for the whole file.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Gives a URL without its password or its query, for the console.
pub fn shown(url: &Url) -> String {
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
}

/// Opens a file, or gives none if the server says that it has no such file.
pub fn open(url: &Url) -> Result<Option<Box<dyn Read>>> {
    let opened = match url.scheme() {
        "http" | "https" => open_http(url),
        "tftp" => open_tftp(url),
        other => bail!("the appliance cannot fetch by {other:?}"),
    };
    opened.with_context(|| format!("cannot fetch {}", shown(url)))
}

fn open_http(url: &Url) -> Result<Option<Box<dyn Read>>> {
    mayfly_types::tls::install_crypto();
    let client = reqwest::blocking::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(READ_TIMEOUT)
        // The file's own signature vouches for it. The machine knows neither the site's authority nor the time yet.
        .tls_danger_accept_invalid_certs(true)
        .build()?;
    let response = client.get(url.clone()).send().map_err(reqwest::Error::without_url)?;
    if response.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    Ok(Some(Box::new(response.error_for_status().map_err(reqwest::Error::without_url)?)))
}

fn open_tftp(url: &Url) -> Result<Option<Box<dyn Read>>> {
    let host = url.host_str().context("it names no server")?;
    let mut addresses = (host, url.port().unwrap_or(tftp::PORT)).to_socket_addrs()?;
    let server = addresses.find(|address| address.is_ipv4()).context("its server has no IPv4 address")?;
    let path = url.path().strip_prefix('/').unwrap_or_default();
    let name = percent_encoding::percent_decode_str(path).decode_utf8()?;
    let download = tftp::Download::open(server, &name)?;
    Ok(download.map(|download| Box::new(download) as Box<dyn Read>))
}
