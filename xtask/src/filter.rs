//! Selects scenarios and benchmark rows by the name filters on a task's command line.

use anyhow::{Result, ensure};

pub fn matches(filters: &[String], name: &str) -> bool {
    filters.is_empty() || filters.iter().any(|filter| name.contains(filter))
}

/// Fails if a filter matches no name, so that a renamed scenario cannot drop out of a run unnoticed.
pub fn check<'a>(filters: &[String], names: impl Iterator<Item = &'a str>) -> Result<()> {
    let names: Vec<_> = names.collect();
    for filter in filters {
        let known = names.iter().any(|name| name.contains(filter));
        ensure!(known, "nothing matches {filter:?}; there are:\n  {}", names.join("\n  "));
    }
    Ok(())
}
