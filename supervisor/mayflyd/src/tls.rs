//! The listener's certificate. Its files are read again whenever they change.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use mayfly_types::config::Config;
use mayfly_types::tls::{certified_key, crypto};
use mayfly_util::lock;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

type Stamp = [Option<(u64, u64, i64, i64)>; 2];

#[derive(Debug)]
struct Files {
    chain: PathBuf,
    key: PathBuf,
}

impl Files {
    fn stamp(&self) -> Stamp {
        [&self.chain, &self.key]
            .map(|path| fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }

    fn load(&self) -> Result<Arc<CertifiedKey>> {
        let read =
            |name, path: &PathBuf| fs::read(path).with_context(|| format!("cannot use `{name}` {}", path.display()));
        let pair = certified_key(&read("tls_cert", &self.chain)?, &read("tls_key", &self.key)?);
        Ok(Arc::new(pair.context("cannot use `tls_cert` and `tls_key`")?))
    }
}

#[derive(Debug)]
struct Reloading(Files, Mutex<(Stamp, Arc<CertifiedKey>)>);

impl ResolvesServerCert for Reloading {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let stamp = self.0.stamp();
        let (seen, current) = &mut *lock(&self.1);
        if std::mem::replace(seen, stamp) != stamp {
            match self.0.load() {
                Ok(fresh) => *current = fresh,
                Err(error) => tracing::warn!("keeping the certificate that is in use: {error:#}"),
            }
        }
        Some(current.clone())
    }
}

pub fn server(config: &Config) -> Result<Option<Arc<rustls::ServerConfig>>> {
    let (Some(chain), Some(key)) = (config.tls_cert.clone(), config.tls_key.clone()) else { return Ok(None) };
    let files = Files { chain, key };
    let first = Mutex::new((files.stamp(), files.load()?));
    let server = rustls::ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions()?;
    Ok(Some(Arc::new(server.with_no_client_auth().with_cert_resolver(Arc::new(Reloading(files, first))))))
}
