//! Builds the workspace's executables with cargo, and returns their paths.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::tool::Tool;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn build_rdmakit() -> Result<PathBuf> {
    build(&["build", "--release", "--package", "rdmakit"], "bin", "rdmakit")
}

pub fn build_debug_rdmakit() -> Result<PathBuf> {
    build(&["build", "--package", "rdmakit"], "bin", "rdmakit")
}

/// Builds the packages' program. Zig links it, having the symbols of every glibc for every architecture.
pub fn build_rdmakit_for(target: &str, glibc: &str) -> Result<PathBuf> {
    let target = format!("{target}.{glibc}");
    let args = ["zigbuild", "--profile=dist", "--locked", "--target", &target, "--package", "rdmakit"];
    build(&args, "bin", "rdmakit")
}

pub fn build_test_adapter() -> Result<PathBuf> {
    build(&["build", "--package", "rdmakit-test-adapter"], "bin", "test-adapter")
}

pub fn build_fast_test_adapter() -> Result<PathBuf> {
    build(&["build", "--release", "--package", "rdmakit-test-adapter"], "bin", "test-adapter")
}

/// Builds an integration test. Tests and examples use `--workspace`, to reuse what `cargo test` built.
pub fn build_test(test: &str) -> Result<PathBuf> {
    build(&["test", "--no-run", "--workspace"], "test", test)
}

pub fn build_unit_tests() -> Result<PathBuf> {
    build(&["test", "--no-run", "--workspace"], "bin", "rdmakit")
}

pub fn build_release_unit_tests() -> Result<PathBuf> {
    build(&["test", "--no-run", "--release", "--package", "rdmakit"], "bin", "rdmakit")
}

pub fn build_example(example: &str) -> Result<PathBuf> {
    build(&["build", "--workspace"], "example", example)
}

pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace());
    cargo
}

fn build(args: &[&str], kind: &str, name: &str) -> Result<PathBuf> {
    let messages = command()
        .args(args)
        .args([&format!("--{kind}"), name, "--quiet", "--message-format=json-render-diagnostics"])
        .slow()?;
    messages
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("cargo built no {kind} named {name}"))
}
