//! `mayfly login`: checks a URL and a key, and saves them.

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use mayfly_types::{CONSOLE_KEY, CreateKey, Me, NewKey, Role};
use reqwest::Method;

use crate::client::connection::{Connection, DEFAULT_URL};
use crate::client::{Client, pin};
use crate::ui::terminal;

pub async fn login(mut connection: Connection) -> Result<()> {
    let url = connection.url.get_or_insert(DEFAULT_URL.into()).clone();
    if url.starts_with("https:") && connection.ca_file.is_none() && connection.fingerprint.is_none() {
        connection.fingerprint = offer_to_pin(&connection, &url).await?;
    }
    if connection.api_key.is_none() {
        connection.api_key = Some(ask_for_key(&url)?);
    }
    connection.ca_file = connection.ca_file.map(std::path::absolute).transpose()?;
    let client = Client::new(connection.clone())?;
    let Me { key, .. } = client.get(&["me"]).fetch().await?;
    // Consoles are logged and looked at, so the key that one showed is exchanged for another.
    let is_one_time = key.name == CONSOLE_KEY && key.role == Role::Admin;
    if is_one_time {
        let request = CreateKey { name: Some("admin".into()), role: Some(Role::Admin), ..CreateKey::default() };
        connection.api_key = Some(client.post(&["keys"]).json(&request).fetch::<NewKey>().await?.key);
    }
    eprintln!("Logged in to {url}; saved in {}", connection.save()?.display());
    if is_one_time {
        client.call(Method::DELETE, &["keys", key.id.as_str()]).send().await?;
        eprintln!("The console's key is revoked; the saved one is now your admin key");
    }
    Ok(())
}

fn ask_for_key(url: &str) -> Result<String> {
    let mut key = String::new();
    if std::io::stdin().is_terminal() {
        let _hidden = terminal::Mode::without_echo()?;
        eprint!("API key for {url}: ");
        std::io::stdin().read_line(&mut key)?;
        eprintln!();
    } else {
        std::io::stdin().read_line(&mut key)?;
    }
    Ok(key.trim().into())
}

/// Gives the fingerprint of a server that no known authority vouches for, if the user says that it is right.
async fn offer_to_pin(connection: &Connection, url: &str) -> Result<Option<String>> {
    if Client::new(connection.clone())?.outside_api(Method::GET, &["readyz"]).send_unchecked().await.is_ok() {
        return Ok(None);
    }
    let Ok(seen) = pin::presented(url).await else { return Ok(None) };
    let unknown = format!("No known authority vouches for {url}. Its fingerprint is\n  {seen}");
    ensure!(
        std::io::stdin().is_terminal(),
        "the certificate is unknown: if the console shows {seen}, give that as --fingerprint"
    );
    ensure!(terminal::confirm(&format!("{unknown}\nIs that what its console shows?"))?, "nothing was sent to it");
    Ok(Some(seen))
}
