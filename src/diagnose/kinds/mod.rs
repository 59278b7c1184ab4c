//! Every sort of finding, with the exit status that it gives as an error.

/// Declares kinds. Each one's comment is its line in `docs/findings.md`.
macro_rules! kinds {
    ($($(#[doc = $about:literal])+ $name:ident = $id:literal, $outcome:ident;)*) => {
        $($(#[doc = $about])+ pub static $name: $crate::model::Kind =
            $crate::model::Kind { id: $id, outcome: $crate::model::Outcome::$outcome };)*

        pub(super) static ALL: &[(&$crate::model::Kind, &str)] = &[$((&$name, concat!($($about),+))),*];
    };
}

mod application;
mod fleet;
mod host;
mod path;
mod session;

pub use application::*;
pub use fleet::*;
pub use host::*;
pub use path::*;
pub use session::*;

use crate::model::Kind;

pub fn by_id(id: &str) -> Option<&'static Kind> {
    described(id).map(|(kind, _)| kind)
}

/// The kind with this id, and what it means.
pub fn described(id: &str) -> Option<(&'static Kind, &'static str)> {
    let mut all = [host::ALL, path::ALL, fleet::ALL, application::ALL, session::ALL].into_iter().flatten();
    all.find_map(|&(kind, about)| (kind.id == id).then(|| (kind, about.trim())))
}

/// Whether `doctor` can find this kind on a host by itself.
pub(super) fn is_about_one_host(kind: &Kind) -> bool {
    host::ALL.iter().any(|&(other, _)| other == kind)
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    /// Run with `RDMAKIT_UPDATE_DOCS=1` to rewrite the tables.
    #[test]
    fn the_docs_list_every_finding() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/findings.md");
        let page = std::fs::read_to_string(file).unwrap();
        let (mut expected, mut ids) = (page.clone(), std::collections::HashSet::new());
        for (heading, kinds) in [
            ("On one host", super::host::ALL),
            ("Between two hosts", super::path::ALL),
            ("Across a fleet", super::fleet::ALL),
            ("About a job", super::application::ALL),
            ("About the test", super::session::ALL),
        ] {
            let mut table = format!("## {heading}\n\n| Id | Status as an error | Meaning |\n|---|---|---|\n");
            for (kind, about) in kinds {
                assert!(ids.insert(kind.id), "{} is declared twice", kind.id);
                writeln!(table, "| `{}` | {} |{about} |", kind.id, kind.outcome as u8).unwrap();
            }
            let start =
                expected.find(&format!("## {heading}\n")).expect("the page has a heading for each table");
            let end = expected[start..].find("\n## ").map_or(expected.len(), |len| start + len);
            expected.replace_range(start..end, &table);
        }
        if std::env::var_os("RDMAKIT_UPDATE_DOCS").is_some() {
            std::fs::write(file, &expected).unwrap();
        } else {
            assert!(
                page == expected,
                "docs/findings.md is out of date; run this test with RDMAKIT_UPDATE_DOCS=1"
            );
        }
    }
}
