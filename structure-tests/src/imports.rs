//! Which module of a crate uses which, and the cycles among them.

use std::collections::{BTreeMap, BTreeSet};

use crate::paths::paths_in;
use crate::source::Module;

/// One module's use of another. Both are paths from the crate's root.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    pub from: Vec<String>,
    pub to: Vec<String>,
}

/// A re-export counts as a use.
pub fn imports(modules: &[Module]) -> BTreeSet<Import> {
    let known: BTreeSet<&[String]> = modules.iter().map(|module| &module.path[..]).collect();
    let mut found = BTreeSet::new();
    for module in modules {
        for path in paths_in(&module.tokens) {
            let mut target = absolute(&module.path, &path);
            while !known.contains(&target[..]) && target.pop().is_some() {}
            if target != module.path {
                found.insert(Import { from: module.path.clone(), to: target });
            }
        }
    }
    found
}

/// The path from the crate's root, for a `path` that is written in `module`.
fn absolute(module: &[String], path: &[String]) -> Vec<String> {
    let mut absolute = module.to_vec();
    for segment in path {
        match segment.as_str() {
            "crate" => absolute.clear(),
            "super" => absolute.truncate(absolute.len().saturating_sub(1)),
            "self" => {}
            _ => absolute.push(segment.clone()),
        }
    }
    absolute
}

/// The members of one folder at the two ends of an import. A member is a file, a whole subfolder, or the folder's own
/// mod.rs or lib.rs.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edge<'a> {
    from: &'a [String],
    to: &'a [String],
}

impl Import {
    /// Its ends, as seen from the innermost folder that holds both.
    fn edge(&self) -> Edge<'_> {
        let shared = self.from.iter().zip(&self.to).take_while(|(from, to)| from == to).count();
        Edge { from: &self.from[..self.from.len().min(shared + 1)], to: &self.to[..self.to.len().min(shared + 1)] }
    }

    fn folder(&self) -> Vec<String> {
        self.from.iter().zip(&self.to).take_while(|(from, to)| from == to).map(|(from, _)| from.clone()).collect()
    }
}

/// The imports that are part of a cycle among the members of any one folder.
pub fn cycles(imports: &BTreeSet<Import>) -> Vec<&Import> {
    let mut edges_by_folder: BTreeMap<Vec<String>, BTreeSet<Edge<'_>>> = BTreeMap::new();
    for import in imports {
        edges_by_folder.entry(import.folder()).or_default().insert(import.edge());
    }
    let leads_back = |import: &&Import| {
        let edge = import.edge();
        reachable(&edges_by_folder[&import.folder()], edge.to).contains(edge.from)
    };
    imports.iter().filter(leads_back).collect()
}

fn reachable<'a>(edges: &BTreeSet<Edge<'a>>, start: &'a [String]) -> BTreeSet<&'a [String]> {
    let mut reached = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(member) = pending.pop() {
        if reached.insert(member) {
            pending.extend(edges.iter().filter(|edge| edge.from == member).map(|edge| edge.to));
        }
    }
    reached
}

impl std::fmt::Display for Import {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = |path: &[String]| if path.is_empty() { "the root".into() } else { path.join("::") };
        write!(formatter, "{} uses {}", name(&self.from), name(&self.to))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycles_in(files: &[(&str, &str)]) -> Vec<String> {
        let modules: Vec<_> = files.iter().map(|(path, text)| Module::parse(path, text).unwrap()).collect();
        cycles(&imports(&modules)).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn files_that_depend_one_way_have_no_cycle() {
        let files = [("", "pub use a::A;"), ("a", "use crate::{b, c::C};"), ("b", "use super::c::*;"), ("c", "")];
        assert!(cycles_in(&files).is_empty());
    }

    #[test]
    fn a_cycle_is_found_through_a_list_and_a_macro_call() {
        let files = [("a", "use crate::{b::{B}, d};"), ("b", "fn f() { json!(crate::a::A) }"), ("d", "")];
        assert_eq!(cycles_in(&files), ["a uses b", "b uses a"]);
    }

    #[test]
    fn folders_can_form_a_cycle_though_their_files_do_not() {
        let files = [("a::x", "use crate::b::x::X;"), ("a::y", ""), ("b::x", ""), ("b::y", "use crate::a::y::Y;")];
        assert_eq!(cycles_in(&files), ["a::x uses b::x", "b::y uses a::y"]);
    }

    #[test]
    fn a_child_may_not_use_a_parent_that_uses_it() {
        let files = [("", "pub struct Root(a::A);"), ("a", "use crate::Root;")];
        assert_eq!(cycles_in(&files), ["the root uses a", "a uses the root"]);
    }

    #[test]
    fn tests_and_comments_may_name_anything() {
        let files = [("a", "use crate::b::B;"), ("b", "/// [`crate::a`]\n#[cfg(test)] mod tests { use crate::a::A; }")];
        assert!(cycles_in(&files).is_empty());
    }
}
