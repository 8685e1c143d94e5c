//! Imports run one way, in the order that each crate's header gives.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// All but the files that are only tests.
fn sources(path: &Path) -> Vec<PathBuf> {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return Vec::new();
    }
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(Some(path.with_extension("rs")).filter(|file| file.exists())),
    }
}

/// The first name of each path that starts with `root`, also inside braces.
fn imported(source: &str, root: &str) -> Vec<String> {
    let mut names = Vec::new();
    for rest in source.split(root).skip(1) {
        let (mut depth, mut starts_path) = (0, true);
        for token in rest.split_inclusive(['{', '}', ',', ':', ';', '(', ')', ' ', '\n']) {
            let name = token.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
            if starts_path && !name.is_empty() {
                names.push(name.to_owned());
                starts_path = false;
            }
            depth += i32::from(token.ends_with('{')) - i32::from(token.ends_with('}'));
            starts_path |= depth == 1 && token.ends_with(',');
            if depth == 0 {
                break;
            }
        }
    }
    names
}

#[track_caller]
fn assert_one_way(header: &str, root: &str) {
    let header = Path::new(env!("CARGO_MANIFEST_DIR")).join(header);
    let text = fs::read_to_string(&header).unwrap();
    let order = text.split_once("imports only from those before it:").unwrap().1.split_once('.').unwrap().0;
    let layers: Vec<&str> = order.split('`').skip(1).step_by(2).collect();
    for (n, layer) in layers.iter().enumerate() {
        let files = sources(&header.with_file_name(layer));
        assert!(!files.is_empty(), "there is no `{layer}`");
        for file in files {
            let source = fs::read_to_string(&file).unwrap();
            for name in imported(source.split("#[cfg(test)]\nmod tests {").next().unwrap(), root) {
                assert!(layers[..=n].contains(&name.as_str()), "{} imports `{name}`", file.display());
            }
        }
    }
}

#[test]
fn no_layer_imports_a_later_one() {
    assert_eq!(imported("use crate::{a::{b, c},\n d};\ncrate::e::f(g, h)", "crate::"), ["a", "d", "e"]);
    assert_one_way("actors/src/lib.rs", "crate::");
    assert_one_way("roles/src/lib.rs", "crate::");
    assert_one_way("policies/src/torch/mod.rs", "crate::torch::");
    assert_one_way("policies/src/tinker/mod.rs", "super::");
}
