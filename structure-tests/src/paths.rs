//! Finds the paths in a module's tokens. It reads tokens and not a syntax tree, so that it sees into macro calls.

use proc_macro2::{Delimiter, TokenTree};

/// Every path of two or more segments. `a::{b, c::d}` gives `a::b` and `a::c::d`.
pub fn paths_in(tokens: &[TokenTree]) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    let mut rest = tokens;
    while let Some(first) = rest.first() {
        match first {
            TokenTree::Ident(_) if starts_with_separator(&rest[1..]) => rest = read_path(rest, &[], &mut paths),
            TokenTree::Group(group) => {
                paths.extend(paths_in(&Vec::from_iter(group.stream())));
                rest = &rest[1..];
            }
            _ => rest = &rest[1..],
        }
    }
    paths
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

fn starts_with_separator(tokens: &[TokenTree]) -> bool {
    matches!(tokens, [first, second, ..] if is_punct(first, ':') && is_punct(second, ':'))
}

/// Adds to `paths` what `tokens` start with, after `prefix`. Gives the tokens that follow.
fn read_path<'a>(tokens: &'a [TokenTree], prefix: &[String], paths: &mut Vec<Vec<String>>) -> &'a [TokenTree] {
    match tokens {
        [TokenTree::Ident(segment), rest @ ..] => {
            let mut path = prefix.to_vec();
            path.push(segment.to_string());
            if starts_with_separator(rest) {
                return read_path(&rest[2..], &path, paths);
            }
            paths.push(path);
            rest
        }
        [TokenTree::Group(list), rest @ ..] if list.delimiter() == Delimiter::Brace => {
            let list = Vec::from_iter(list.stream());
            for item in list.split(|token| is_punct(token, ',')).filter(|item| !item.is_empty()) {
                read_path(item, prefix, paths);
            }
            rest
        }
        // A glob, or generic arguments.
        _ => {
            paths.push(prefix.to_vec());
            tokens
        }
    }
}
