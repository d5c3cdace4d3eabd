//! Lists the files that the console serves: those in `web`, and xterm.js from its npm packages.

mod npm;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

/// Each is a package, a file in it, and that file's name under `vendor/`.
const VENDORED: [(&str, &str, &str); 5] = [
    ("@xterm/xterm", "lib/xterm.mjs", "xterm.js"),
    ("@xterm/xterm", "css/xterm.css", "xterm.css"),
    ("@xterm/xterm", "LICENSE", "xterm-license.txt"),
    ("@xterm/addon-fit", "lib/addon-fit.mjs", "addon-fit.js"),
    ("@xterm/addon-fit", "LICENSE", "addon-fit-license.txt"),
];

/// A file's path in the console, and its place on the disk.
type Source = (String, PathBuf);

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=web");
    let out = PathBuf::from(env::var_os("OUT_DIR").context("OUT_DIR is not set")?);
    let mut sources = walk(&env::current_dir()?.join("web"), "")?;
    sources.extend(vendor(&out)?);
    sources.sort();

    let mut list = String::new();
    for (path, place) in sources {
        let content = fs::read(&place).with_context(|| format!("cannot read {}", place.display()))?;
        let media_type = media_type(&path)?;
        let tag = format!("\"{:.32}\"", hex::encode(Sha256::digest(content)));
        let fields = format!("path: {path:?}, media_type: {media_type:?}, tag: {tag:?}");
        writeln!(list, "Asset {{ {fields}, content: include_bytes!({place:?}) }},")?;
    }
    fs::write(out.join("assets.rs"), format!("&[\n{list}]")).context("cannot write the list of files")
}

fn walk(directory: &Path, prefix: &str) -> Result<Vec<Source>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).with_context(|| format!("cannot list {}", directory.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // What editors and file managers leave about.
        if name.starts_with('.') || name.ends_with('~') {
            continue;
        }
        match entry.file_type()?.is_dir() {
            true => found.extend(walk(&entry.path(), &format!("{prefix}{name}/"))?),
            false => found.push((format!("{prefix}{name}"), entry.path())),
        }
    }
    Ok(found)
}

fn media_type(path: &str) -> Result<&'static str> {
    Ok(match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("txt") => "text/plain; charset=utf-8",
        _ => bail!("web/{path} is of no type that the console serves"),
    })
}

fn vendor(out: &Path) -> Result<Vec<Source>> {
    let save = |name: &str, content: &[u8]| -> Result<Source> {
        let place = out.join(name);
        fs::write(&place, content).with_context(|| format!("cannot write {}", place.display()))?;
        Ok((format!("vendor/{name}"), place))
    };
    let mut sources = Vec::new();
    for (package, file, name) in VENDORED {
        match npm::package(package, out) {
            Ok(archive) => sources.push(save(name, &npm::extract(&archive, file)?)?),
            Err(error) if error.is::<npm::Unavailable>() => {
                let remedy = format!("again with npm, or with {} set to a directory of its packages", npm::DIRECTORY);
                println!("cargo::warning=the web console will have no terminal: {error}");
                println!("cargo::warning=for one, run `cargo clean -p mayfly-console` and build {remedy}");
                // The terminal's pane shows what its import throws.
                let why =
                    format!("This supervisor was built without xterm.js, so it has no terminal. Build it {remedy}.");
                return Ok(vec![save("xterm.js", format!("throw new Error({why:?});\n").as_bytes())?]);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(sources)
}
