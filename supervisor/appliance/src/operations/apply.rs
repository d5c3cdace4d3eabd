//! Puts a configuration into force. Only what has changed is restarted.

use anyhow::Result;
use mayfly_types::appliance::DataPlace;
use mayfly_types::config::{Config, LauncherChoice};
use mayfly_types::host_config::HostConfig;

use crate::config::network;
use crate::config::settings::Settings;
use crate::disk::data;
use crate::operations::tls;
use crate::system::{files, state, tool};

const SITE_CA: &str = "site-ca.pem";
const CONTROL_KEY: &str = "control.key";
/// The `RuntimeDirectory` of the control plane's unit.
const CONTROL_DATA: &str = "/run/mayfly-control";

pub fn all(settings: &Settings) -> Result<()> {
    let config = &settings.config;
    settings.make_current()?;
    let has_new_ca = files::set(files::in_run(SITE_CA), config.network.ca.as_deref(), 0o644)?;
    if files::set(files::in_run("mayflyd.toml"), Some(&supervisor(settings)?), 0o600)? || has_new_ca {
        tool::systemctl(["try-restart", "--no-block", "mayflyd.service"])?;
    }
    network::apply(config)?;
    control_plane(config, has_new_ca)?;
    ssh(config)?;
    journal(config, has_new_ca)
}

fn supervisor(settings: &Settings) -> Result<String> {
    Ok(toml::to_string(&Config {
        appliance: true,
        volatile: state::read()?.data == DataPlace::Memory,
        launcher: LauncherChoice::Systemd,
        data_dir: data::SUPERVISOR.into(),
        guest_dir: Some("/usr/lib/mayfly/guest".into()),
        ..with_certificates(&settings.config, settings.supervisor()?)
    })?)
}

fn with_certificates(config: &HostConfig, settings: Config) -> Config {
    Config {
        tls_cert: Some(tls::SERVER.into()),
        tls_key: Some(tls::SERVER.into()),
        ca_file: config.network.ca.as_ref().map(|_| files::in_run(SITE_CA)),
        ..settings
    }
}

fn control_plane(config: &HostConfig, has_new_ca: bool) -> Result<()> {
    let with_paths = |settings| Config {
        data_dir: CONTROL_DATA.into(),
        master_key_file: Some(files::in_run(CONTROL_KEY)),
        ..with_certificates(config, settings)
    };
    let text = config.control_settings()?.map(|settings| toml::to_string(&with_paths(settings))).transpose()?;
    let has_new_key = files::set(files::in_run(CONTROL_KEY), config.control_master_key(), 0o600)?;
    if files::set(files::in_run("control.toml"), text.as_deref(), 0o600)? || has_new_key || has_new_ca {
        switch("mayfly-control.service", text.is_some())?;
    }
    Ok(())
}

fn switch(unit: &str, is_on: bool) -> Result<()> {
    tool::systemctl([if is_on { "restart" } else { "stop" }, "--no-block", unit])
}

fn ssh(config: &HostConfig) -> Result<()> {
    let keys = Some(config.ssh_authorized_keys.join("\n")).filter(|keys| !keys.is_empty());
    let host_key = data::kept("ssh-host-key");
    if keys.is_some() && !host_key.exists() {
        let fresh = tempfile::tempdir()?;
        tool::run("ssh-keygen", ["-q", "-t", "ed25519", "-N", "", "-f", &fresh.path().join("key").to_string_lossy()])?;
        files::write(&host_key, &std::fs::read_to_string(fresh.path().join("key"))?)?;
    }
    if files::set(files::in_run("authorized_keys"), keys.as_deref(), 0o600)? {
        switch("mayfly-ssh.service", keys.is_some())?;
    }
    Ok(())
}

fn journal(config: &HostConfig, has_new_ca: bool) -> Result<()> {
    let trusted =
        config.network.ca.as_ref().map_or("/etc/ssl/certs/ca-certificates.crt".into(), |_| files::in_run(SITE_CA));
    let upload = |url| {
        format!(
            "[Upload]\nURL={url}\nServerKeyFile=-\nServerCertificateFile=-\nTrustedCertificateFile={}\n",
            trusted.display()
        )
    };
    let text = config.journal.forward_to.as_ref().map(upload);
    if files::set("/run/systemd/journal-upload.conf.d/mayfly.conf", text.as_deref(), 0o644)? || has_new_ca {
        switch("mayfly-journal-upload.service", text.is_some())?;
    }
    Ok(())
}
