//! The modules of each crate import each other one way only.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use husk_tests::*;

/// The first name of each path that follows `prefix`, as in `prefix::a::b` and `prefix::{a, b::c}`.
fn names_after<'a>(source: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    source.split(prefix).skip(1).flat_map(move |rest| {
        let paths = match rest.strip_prefix('{') {
            Some(list) => list.split(';').next().unwrap().split(',').collect(),
            None => vec![rest],
        };
        paths
            .into_iter()
            .filter_map(move |path| path.trim_start().split(|c| !is_name(c)).next())
    })
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    // From a crate's `src` folder and a module at its top, to the modules that this one names.
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for file in shell(&format!(
        "cd '{REPOSITORY}'; find * -name target -prune -o -path '*/src/*.rs' -print"
    ))
    .lines()
    {
        let (folder, inside) = file.split_once("/src/").unwrap();
        let module = inside.split(['/', '.']).next().unwrap();
        let source = fs::read_to_string(format!("{REPOSITORY}/{file}")).unwrap();
        let code =
            Vec::from_iter(source.lines().filter(|line| !line.trim().starts_with("//"))).join("\n");
        let others = names_after(&code, "crate::").filter(|name| ![module, "main"].contains(name));
        let key = |module: &str| format!("{folder}: {module}");
        imports
            .entry(key(module))
            .or_default()
            .extend(others.map(key));
    }
    assert!(imports["vmm: control"].contains("vmm: machine"));

    // Whatever imports nothing that is left cannot be in a circle.
    while let Some(lowest) = imports
        .iter()
        .find(|(_, used)| used.iter().all(|it| !imports.contains_key(it)))
    {
        imports.remove(&lowest.0.clone());
    }
    assert!(imports.is_empty(), "{imports:#?}");
}
