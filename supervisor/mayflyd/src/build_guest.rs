//! `mayflyd build-guest`: builds the guest with no checkout, by the scripts and sources that this program carries.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::settings;

/// Each file's path in the repository, whether it is a program, and its content.
const SOURCES: &[(&str, bool, &[u8])] = include!(concat!(env!("OUT_DIR"), "/sources.rs"));
/// The members of the workspace that are among them.
const MEMBERS: [&str; 2] = ["guest-init/*", "initramfs"];

#[derive(Args)]
pub struct BuildGuest {
    /// The supervisor's TOML file, for its `guest_dir`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to put it [default: where this program looks for it]
    #[arg(long, value_name = "DIR")]
    guest_dir: Option<PathBuf>,
}

impl BuildGuest {
    pub fn run(self) -> Result<()> {
        let configured = settings::read(self.config.as_deref(), toml::Table::new())?.guest_dir;
        let guest = std::path::absolute(mayfly_sandbox::guest_directory(self.guest_dir.or(configured))?)?;
        let unusable = || format!("cannot build the guest in {}", guest.display());
        fs::create_dir_all(&guest).with_context(unusable)?;
        let alone = File::open(&guest).with_context(unusable)?;
        alone.try_lock().context("another `mayflyd build-guest` may be running").with_context(unusable)?;

        // On the guest's own filesystem, so that each file can be renamed into place.
        let work = guest.join(".build");
        let clear = || match work.exists() {
            true => fs::remove_dir_all(&work).with_context(|| format!("cannot remove {}", work.display())),
            false => Ok(()),
        };
        clear()?;
        let built = unpack(&work).and_then(|()| build(&work, &guest)).with_context(unusable);
        let cleared = clear();
        if let (Err(_), Err(error)) = (&built, &cleared) {
            eprintln!("mayflyd: {error:#}");
        }
        built.and(cleared)?;
        println!("The guest is in {}. Start the supervisor, or restart it.", guest.display());
        Ok(())
    }
}

fn unpack(work: &Path) -> Result<()> {
    for (name, is_program, content) in SOURCES {
        let path = work.join(name);
        fs::create_dir_all(path.parent().unwrap_or(work))?;
        fs::write(&path, content)?;
        fs::set_permissions(&path, Permissions::from_mode(if *is_program { 0o755 } else { 0o644 }))?;
    }
    let path = work.join("Cargo.toml");
    let mut manifest: toml::Table = fs::read_to_string(&path)?.parse()?;
    let members = manifest.get_mut("workspace").and_then(|workspace| workspace.get_mut("members"));
    *members.context("Cargo.toml has no members")? = MEMBERS.to_vec().into();
    Ok(fs::write(path, toml::to_string(&manifest)?)?)
}

fn build(work: &Path, guest: &Path) -> Result<()> {
    let out = work.join("out");
    let status = Command::new("bash").arg("scripts/guest-alone").arg(&out).current_dir(work).status();
    ensure!(status.context("cannot run bash")?.success(), "a step failed, for the cause above");

    // Copies, since the script links into a cache. All are made before any replaces a file that is in use.
    let mut copies = Vec::new();
    for entry in fs::read_dir(out.join("guest"))? {
        let (source, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        let copy = out.join(&name);
        fs::copy(&source, &copy)
            .and_then(|_| fs::set_permissions(&copy, Permissions::from_mode(0o644)))
            .and_then(|()| File::open(&copy)?.sync_all())
            .with_context(|| format!("cannot copy {name:?}"))?;
        copies.push((copy, guest.join(name)));
    }
    for (copy, place) in copies {
        fs::rename(copy, place)?;
    }
    Ok(File::open(guest)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_carried_sources_are_a_workspace_with_the_locked_versions() {
        let work = tempfile::tempdir().unwrap();
        unpack(work.path()).unwrap();
        let locked = || -> Vec<String> {
            let lock: toml::Table = fs::read_to_string(work.path().join("Cargo.lock")).unwrap().parse().unwrap();
            let describe = |package: &toml::Value| format!("{} {}", package["name"], package["version"]);
            lock["package"].as_array().unwrap().iter().map(describe).collect()
        };
        let all = locked();
        let mut prune = Command::new(env!("CARGO"));
        let pruned = prune.args(["update", "--workspace", "--offline"]).current_dir(&work).output().unwrap();
        assert!(pruned.status.success(), "{}", String::from_utf8_lossy(&pruned.stderr));
        let kept = locked();
        assert!(kept.iter().any(|package| package.starts_with("\"mayfly-init\"")), "{kept:?}");
        assert!(kept.iter().all(|package| all.contains(package)), "{kept:?}");
    }
}
