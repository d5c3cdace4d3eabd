//! The rules of docs/contributing.md that can be read off the source.

#![allow(clippy::unwrap_used, reason = "helpers of tests fail as tests do")]

use std::fs;
use std::path::{Path, PathBuf};

use mayfly_structure_tests::{Module, cycles, imports, modules_in};

const MOST_FILES_IN_A_FOLDER: usize = 20;
const SOURCE_EXTENSIONS: [&str; 6] = ["rs", "js", "cjs", "ts", "py", "css"];

/// The folders of the sandbox crate. Each may use only those before it.
const SANDBOX_LAYERS: [&str; 9] = ["model", "db", "host", "machine", "images", "instance", "guest", "pool", "service"];
const FRONT_DOORS: [&str; 3] = ["supervisor/api", "supervisor/e2b", "supervisor/preview"];

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().into()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// This folder and all below it, less what is hidden or built.
fn folders(top: &Path) -> Vec<PathBuf> {
    let mut found = vec![top.to_owned()];
    for entry in entries(top) {
        let name = entry.file_name().unwrap().to_string_lossy();
        let is_ours = !name.starts_with('.') && name != "target" && name != "node_modules";
        if entry.is_dir() && !entry.is_symlink() && is_ours {
            found.extend(folders(&entry));
        }
    }
    found
}

/// The folder of each crate, from the top of the repository.
fn crates() -> Vec<String> {
    let top = repository();
    let is_crate = |folder: &PathBuf| folder.join("Cargo.toml").exists() && folder.join("src").exists();
    let from_top = |folder: PathBuf| folder.strip_prefix(&top).unwrap().display().to_string();
    let found: Vec<_> = folders(&top).into_iter().filter(is_crate).map(from_top).collect();
    assert!(found.iter().any(|name| name == "supervisor/sandbox"), "{found:?}");
    found
}

fn modules_of(name: &str) -> Vec<Module> {
    modules_in(&repository().join(name).join("src")).unwrap()
}

fn layer(path: &[String]) -> &str {
    path.first().map_or("", String::as_str)
}

#[track_caller]
fn assert_none(rule: &str, offences: &[String]) {
    assert!(offences.is_empty(), "{rule}:\n{}", offences.join("\n"));
}

#[test]
fn no_folder_has_more_than_twenty_source_files() {
    let is_source = |file: &&PathBuf| SOURCE_EXTENSIONS.iter().any(|known| file.extension() == Some(known.as_ref()));
    let mut crowded = Vec::new();
    for folder in folders(&repository()) {
        let count = entries(&folder).iter().filter(is_source).count();
        if count > MOST_FILES_IN_A_FOLDER {
            crowded.push(format!("{} has {count}", folder.display()));
        }
    }
    assert_none("sort these into subfolders", &crowded);
}

#[test]
fn modules_import_each_other_in_one_direction() {
    let mut offences = Vec::new();
    for name in crates() {
        let imports = imports(&modules_of(&name));
        offences.extend(cycles(&imports).iter().map(|import| format!("{name}: {import}")));
    }
    assert_none("these imports form a cycle", &offences);
}

#[test]
fn each_layer_of_the_sandbox_crate_uses_only_earlier_ones() {
    let rank = |path: &[String]| {
        let position = SANDBOX_LAYERS.iter().position(|known| *known == layer(path));
        position.unwrap_or_else(|| panic!("{path:?} is in no layer"))
    };
    let mut offences = Vec::new();
    for import in imports(&modules_of("supervisor/sandbox")) {
        let is_from_root = import.from.is_empty();
        if !is_from_root && rank(&import.to) > rank(&import.from) {
            offences.push(import.to_string());
        }
    }
    assert_none("these imports go to a later layer", &offences);
}

#[test]
fn only_the_service_layer_names_sandboxes() {
    let mut modules = modules_of("supervisor/sandbox");
    modules.retain(|module| !["", "service"].contains(&layer(&module.path)));
    modules.retain(|module| module.words().iter().any(|word| word == "Sandboxes"));
    assert_none("hand these what they need instead", &Vec::from_iter(modules.iter().map(Module::name)));
}

#[test]
fn the_front_doors_know_only_the_interfaces() {
    let mut offences = Vec::from(FRONT_DOORS);
    offences.retain(|name| {
        let manifest = fs::read_to_string(repository().join(name).join("Cargo.toml")).unwrap();
        manifest.contains("mayfly-sandbox")
    });
    assert!(offences.is_empty(), "{offences:?} should use mayfly-interfaces, and not mayfly-sandbox");
}

#[test]
fn each_supervisor_crate_has_its_sql_in_db() {
    let is_sql = |word: &String| {
        let starts = ["SELECT ", "INSERT ", "UPDATE ", "DELETE FROM ", "REPLACE INTO ", "WITH "];
        let literal = word.trim_start_matches(['r', '#']).strip_prefix('"');
        literal.is_some_and(|text| starts.iter().any(|start| text.trim_start().starts_with(start)))
    };
    let mut offences = Vec::new();
    for name in crates().iter().filter(|name| name.starts_with("supervisor/")) {
        for module in modules_of(name) {
            if layer(&module.path) != "db" && module.words().iter().any(is_sql) {
                offences.push(format!("{name}: {}", module.name()));
            }
        }
    }
    assert_none("move this SQL to the crate's `db`", &offences);
}
