//! Collects the licence texts of the crates linked into rdmakit, which must ship with the program.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::cargo;
use crate::tool::Tool;

pub fn gather(metadata: &Value, target: &str) -> Result<String> {
    // Ask `cargo tree`, since the graph in `metadata` has the features of the whole workspace and its tests.
    let linked = cargo::command()
        .args(["tree", "--locked", "--package=rdmakit", "--edges=normal,no-proc-macro", "--prefix=none"])
        .args(["--target", target])
        .slow()?;
    let linked: BTreeSet<_> = linked.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let mut by_licence = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let crate_name = format!("{} v{}", field("name"), field("version"));
        // Our own crates are listed with their paths, so they do not match.
        if linked.contains(crate_name.as_str()) {
            let mut texts = licences(Path::new(field("manifest_path")).parent().context("no manifest")?)?;
            // Some crates ship no file. Unlike MIT's, the Apache licence's text is the same for every work.
            if texts.is_empty() && field("license").split(" OR ").any(|name| name == "Apache-2.0") {
                texts.push(include_str!("../../../LICENSE-APACHE").trim_end().into());
            }
            ensure!(!texts.is_empty(), "{crate_name} has no licence file");
            for text in texts {
                by_licence.entry(text).or_default().push(format!("{crate_name} ({})", field("license")));
            }
        }
    }
    let rule = "=".repeat(80);
    let entries =
        by_licence.iter().map(|(text, crates)| format!("\n{rule}\n{}\n\n{text}\n", crates.join("\n")));
    let head = "rdmakit contains Rust's standard library (MIT OR Apache-2.0) and the crates below.\n";
    Ok(head.to_owned() + &entries.collect::<String>())
}

fn licences(dir: &Path) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        if ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"].iter().any(|start| name.starts_with(start))
            && entry.path().is_file()
        {
            texts.push(String::from_utf8_lossy(&fs::read(entry.path())?).trim_end().to_owned());
        }
    }
    Ok(texts)
}
