//! Loads the modules of a crate as tokens, without their comments and tests.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// One source file.
pub struct Module {
    /// The module's path from the crate's root, which itself has an empty one.
    pub path: Vec<String>,
    pub tokens: Vec<TokenTree>,
}

impl Module {
    /// `path` is written as in Rust, such as `db::records`.
    pub fn parse(path: &str, text: &str) -> Result<Self> {
        let stream: TokenStream = text.parse().map_err(|error| anyhow!("{error}"))?;
        let path = path.split_terminator("::").map(String::from).collect();
        Ok(Self { path, tokens: without_tests(stream.into_iter().collect()) })
    }

    pub fn name(&self) -> String {
        self.path.join("::")
    }

    /// The text of each identifier and literal in the code. Documentation is left out.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        collect_words(self.tokens.iter().cloned(), &mut words);
        words
    }
}

fn collect_words(tokens: impl IntoIterator<Item = TokenTree>, words: &mut Vec<String>) {
    for token in tokens {
        match token {
            TokenTree::Group(group) if group.stream().to_string().starts_with("doc =") => {}
            TokenTree::Group(group) => collect_words(group.stream(), words),
            TokenTree::Punct(_) => {}
            word => words.push(word.to_string()),
        }
    }
}

/// Drops each top-level item that is marked `#[cfg(test)]`.
fn without_tests(tokens: Vec<TokenTree>) -> Vec<TokenTree> {
    let mut kept = Vec::new();
    let mut in_test_item = false;
    for token in tokens {
        if in_test_item {
            in_test_item = !ends_item(&token);
        } else if token.to_string().replace(' ', "") == "[cfg(test)]" {
            in_test_item = true;
        } else {
            kept.push(token);
        }
    }
    kept
}

fn ends_item(token: &TokenTree) -> bool {
    match token {
        TokenTree::Group(group) => group.delimiter() == Delimiter::Brace,
        TokenTree::Punct(punct) => punct.as_char() == ';',
        _ => false,
    }
}

/// The modules under the folder of a crate's root file. Tests, and the separate crates in `bin`, are left out.
pub fn modules_in(folder: &Path) -> Result<Vec<Module>> {
    let mut modules = Vec::new();
    load(folder, "", &mut modules)?;
    modules.sort_by_key(Module::name);
    Ok(modules)
}

fn load(folder: &Path, prefix: &str, modules: &mut Vec<Module>) -> Result<()> {
    for entry in fs::read_dir(folder).with_context(|| format!("cannot list {folder:?}"))? {
        let file = entry?.path();
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        if stem == "tests" || stem == "bin" {
            continue;
        }
        if file.is_dir() {
            load(&file, &format!("{prefix}{stem}::"), modules)?;
        } else if file.extension().is_some_and(|extension| extension == "rs") {
            let stands_for_folder = stem == "mod" || (prefix.is_empty() && (stem == "lib" || stem == "main"));
            let path = if stands_for_folder { prefix.to_owned() } else { format!("{prefix}{stem}") };
            let text = fs::read_to_string(&file)?;
            modules.push(Module::parse(&path, &text).with_context(|| format!("cannot read {file:?}"))?);
        }
    }
    Ok(())
}
