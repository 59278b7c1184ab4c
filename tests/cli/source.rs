//! Rules for the source tree that neither rustfmt nor clippy checks.

use std::path::{Path, PathBuf};

/// Each folder of `src`, and the others that it may import. Tests may import anything.
const LAYERS: &[(&str, &str)] = &[
    ("model", ""),
    ("host", "model"),
    ("path", "model host"),
    ("diagnose", "model host path"),
    ("explain", "model host diagnose"),
    ("bench", "model host path"),
    ("report", "model host path diagnose"),
    ("peer", "model host path bench"),
    ("job", "model host path diagnose bench peer"),
    ("tune", "model host path diagnose bench job"),
    ("fleet", "model host path diagnose bench peer job"),
    ("monitor", "model host path diagnose bench peer job"),
    ("compat", "model host path diagnose bench report"),
    ("cli", "model host path tune diagnose explain bench report peer job fleet monitor compat"),
];

/// Every Rust file at or below `path`, with its text.
fn rust_files(path: &Path) -> Vec<(PathBuf, String)> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| rust_files(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|ending| ending == "rs") => {
            vec![(path.into(), std::fs::read_to_string(path).unwrap())]
        }
        Err(_) => Vec::new(),
    }
}

fn all_rust_files() -> Vec<(PathBuf, String)> {
    let files = ["src", "crates", "tests", "xtask"].map(|folder| rust_files(Path::new(folder))).concat();
    assert!(files.len() > 100, "the tests must run in the project's root");
    files
}

#[test]
fn imports_point_one_way() {
    let folders = std::fs::read_dir("src").unwrap().flatten().filter(|entry| entry.path().is_dir());
    for folder in folders.map(|entry| entry.file_name().into_string().unwrap()) {
        let (_, allowed) = LAYERS.iter().find(|(name, _)| *name == folder).expect("each folder is in LAYERS");
        let forbidden = LAYERS.iter().map(|(name, _)| *name);
        let forbidden: Vec<_> =
            forbidden.filter(|name| *name != folder && !allowed.split(' ').any(|ok| ok == *name)).collect();
        for (path, text) in rust_files(&Path::new("src").join(&folder)) {
            if ["tests.rs", "fuzz.rs", "fixtures.rs"].iter().any(|name| path.ends_with(name)) {
                continue;
            }
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
            // What follows `crate::` is one name, or a list of paths in braces.
            for rest in code.split("crate::").skip(1) {
                let paths = rest.strip_prefix('{').map_or(vec![rest], |list| {
                    list.split(';').next().unwrap().split(',').map(str::trim).collect()
                });
                for module in paths.iter().filter_map(|path| path.split(|c: char| !c.is_alphabetic()).next())
                {
                    assert!(!forbidden.contains(&module), "{} imports {module}", path.display());
                }
            }
        }
    }
}

/// rustfmt passes over a comment or a string that is too long, and over the whole expression around it.
#[test]
fn no_line_is_wider_than_110_columns() {
    let mut too_wide = Vec::new();
    for (path, text) in all_rust_files() {
        let wide = (1..).zip(text.lines()).filter(|(_, line)| line.chars().count() > 110);
        too_wide.extend(wide.map(|(number, _)| format!("{}:{number}", path.display())));
    }
    assert!(too_wide.is_empty(), "{too_wide:#?}");
}

#[test]
fn every_file_starts_by_saying_what_it_is_for() {
    let silent = all_rust_files().into_iter().filter(|(_, text)| !text.starts_with("//!"));
    assert_eq!(silent.map(|(path, _)| path).collect::<Vec<_>>(), [] as [PathBuf; 0]);
}
