//! A regular expression that is compiled when it is first used, and the fields that it finds in a line.

use crate::explain::event::HostName;
use crate::name::Name;
use regex::bytes::{Captures, Regex, RegexBuilder};
use std::ops::Range;
use std::str::FromStr;
use std::sync::OnceLock;

/// The kernel's limit on the name of an RDMA device.
const LONGEST_NAME: usize = 64;

pub struct Pattern {
    source: &'static str,
    compiled: OnceLock<Regex>,
}

impl Pattern {
    pub const fn new(source: &'static str) -> Self {
        Self { source, compiled: OnceLock::new() }
    }

    pub fn regex(&self) -> &Regex {
        let compile = || RegexBuilder::new(self.source).unicode(false).build();
        self.compiled.get_or_init(|| compile().expect("the tests compile every pattern"))
    }

    pub fn find<'t>(&self, text: &'t str) -> Option<Fields<'t>> {
        self.regex().captures(text.as_bytes()).map(Fields)
    }

    pub fn find_all<'t>(&self, text: &'t str) -> impl Iterator<Item = Fields<'t>> {
        self.regex().captures_iter(text.as_bytes()).map(Fields)
    }
}

/// The named groups of a match. A field that is absent or malformed gives `None`.
pub struct Fields<'t>(Captures<'t>);

impl<'t> Fields<'t> {
    pub fn range(&self) -> Range<usize> {
        self.0.get_match().range()
    }

    pub fn text(&self, field: &str) -> Option<&'t str> {
        str::from_utf8(self.0.name(field)?.as_bytes()).ok()
    }

    pub fn has(&self, field: &str) -> bool {
        self.0.name(field).is_some()
    }

    pub fn parse<T: FromStr>(&self, field: &str) -> Option<T> {
        self.text(field)?.parse().ok()
    }

    /// A name that would have to be changed to be safe is not the real one, so it is dropped.
    pub fn name(&self, field: &str) -> Option<Name> {
        let text = self.text(field).filter(|text| text.len() <= LONGEST_NAME)?;
        Some(Name::new(text)).filter(|name| name.as_str() == text)
    }

    pub fn host(&self, field: &str) -> Option<HostName> {
        HostName::parse(self.text(field)?)
    }
}
