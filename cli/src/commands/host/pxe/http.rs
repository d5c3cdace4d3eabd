//! Serves the netboot files, and each machine's configuration. Files are read at each request.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Body;
use axum::extract::Query;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use mayfly_types::appliance::{PACKED_TEMPLATES, netboot_files, pack_file_name};
use mayfly_types::host_config::mac_address;
use serde::Deserialize;

use super::file_names::{SCRIPT, UKI};
use crate::commands::host::provision;
use crate::ui::print;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Machine {
    mac: String,
    serial: String,
}

/// What a machine says of itself is only compared with the names that are there, never used as a path.
fn config_for(directory: &Path, Machine { mac, serial }: &Machine) -> Result<Option<PathBuf>> {
    let all = list(directory)?;
    let named = |is_it: &dyn Fn(&str) -> bool| {
        all.iter().find(|path| path.file_stem().and_then(|stem| stem.to_str()).is_some_and(is_it))
    };
    let by_mac = || named(&|name| mac_address(name).is_some_and(|name| Some(name) == mac_address(mac)));
    Ok(named(&|name| name == serial).or_else(by_mac).or_else(|| named(&|name| name == "default")).cloned())
}

fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(directory).with_context(|| format!("cannot list {}", directory.display()))?;
    let paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    Ok(paths.into_iter().filter(|path| path.extension().is_some_and(|extension| extension == "toml")).collect())
}

/// A machine would refuse a bad one too, but only on a console that nobody may be watching.
pub fn check_configs(directory: &Path) -> Result<()> {
    for path in list(directory)? {
        match provision::read_config(&path).map(|(_, config)| config.privileged_keys()) {
            Err(error) => eprintln!("warning: {}", print::plain(&format!("{error:#}"))),
            Ok(keys) if keys.is_empty() || provision::signature_path(&path).exists() => {}
            Ok(keys) => eprintln!("warning: {} sets `{}` and is not signed", path.display(), keys.join("`, `")),
        }
    }
    Ok(())
}

async fn send(path: Option<PathBuf>, content_type: &'static str) -> Response {
    let Some(path) = path.filter(|path| path.exists()) else { return StatusCode::NOT_FOUND.into_response() };
    let opened = async {
        let file = tokio::fs::File::open(&path).await?;
        file.metadata().await.map(|metadata| (metadata.len(), file))
    };
    match opened.await {
        Ok((length, file)) => {
            // Firmware needs the length, to make room for the file.
            let headers = [(header::CONTENT_TYPE, content_type.into()), (header::CONTENT_LENGTH, length.to_string())];
            (headers, Body::from_stream(tokio_util::io::ReaderStream::with_capacity(file, 1 << 18))).into_response()
        }
        Err(error) => failure(anyhow::Error::from(error).context(format!("cannot read {}", path.display()))),
    }
}

fn failure(error: anyhow::Error) -> Response {
    eprintln!("error: {error:#}");
    StatusCode::INTERNAL_SERVER_ERROR.into_response()
}

pub fn router(files: PathBuf, configs: Option<PathBuf>) -> Router {
    let file = |name: &str, content_type| {
        let path = files.join(name);
        let name = name.to_owned();
        get(async move |method: axum::http::Method| {
            eprintln!("http: {method} {name}");
            send(Some(path), content_type).await
        })
    };
    let config = |is_signature: bool| {
        let configs = configs.clone();
        get(async move |Query(machine): Query<Machine>| {
            match configs.map_or(Ok(None), |configs| config_for(&configs, &machine)) {
                Err(error) => failure(error),
                Ok(path) if is_signature => {
                    send(path.as_deref().map(provision::signature_path), "application/octet-stream").await
                }
                Ok(path) => {
                    let name = path.as_ref().map_or("no configuration".into(), |path| path.display().to_string());
                    eprintln!("http: {name} for MAC {:.40?}, serial {:.80?}", machine.mac, machine.serial);
                    send(path, "application/toml").await
                }
            }
        })
    };
    let mut fetched = Vec::from([netboot_files::ROOT, netboot_files::VERITY, netboot_files::UKI].map(str::to_owned));
    fetched.extend(PACKED_TEMPLATES.map(pack_file_name));
    let mut router = Router::new();
    for name in &fetched {
        router = router.route(&format!("/{name}"), file(name, "application/octet-stream"));
    }
    router
        .route(&format!("/{UKI}"), file(UKI, "application/efi"))
        .route(&format!("/{SCRIPT}"), file(SCRIPT, "text/plain"))
        .route("/config/mayfly.toml", config(false))
        .route("/config/mayfly.toml.sig", config(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_gets_its_own_file_and_no_other() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("configs");
        std::fs::create_dir(&directory).unwrap();
        let choice = |mac: &str, serial: &str| {
            let found = config_for(&directory, &Machine { mac: mac.into(), serial: serial.into() }).unwrap();
            found.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned())
        };
        for name in ["../outside.toml", "SN 1.toml", "02:00:00:00:00:0A.toml"] {
            std::fs::write(directory.join(name), "").unwrap();
        }
        assert_eq!(choice("02-00-00-00-00-0a", "SN 1").unwrap(), "SN 1.toml");
        assert_eq!(choice("02-00-00-00-00-0a", "").unwrap(), "02:00:00:00:00:0A.toml");
        assert_eq!(choice("", "../outside"), None);
        std::fs::write(directory.join("default.toml"), "").unwrap();
        assert_eq!(choice("02-00-00-00-00-0b", "SN 2").unwrap(), "default.toml");
    }
}
