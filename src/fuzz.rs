//! For property tests: spoils good JSON documents and texts in ways that a parser may still accept, so
//! that the values reach whatever uses them.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Text that tries every kind of injection: markup, a formula, a command, a new line and a control sequence.
const HOSTILE: &str = "=1<script>\"'},;$(x)\\\nFORGED\u{1b}]0;\u{202e}é";

/// One change to one value in a document. `how` picks among the changes that suit that value's type.
#[derive(Clone, Debug)]
pub struct Edit {
    place: Index,
    /// Another place, to copy from.
    source: Index,
    how: u8,
    number: Value,
    text: RepeatedText,
}

/// A text and how often to repeat it, so that a failing case prints briefly.
#[derive(Clone, Debug)]
struct RepeatedText(String, usize);

/// Integers, mostly small or at the edge of an integer type.
pub fn integer() -> impl Strategy<Value = u64> {
    let edge = (select(&[8, 10, 12, 16, 24, 30, 31, 32, 44, 63, 64][..]), -1..=1i64)
        .prop_map(|(bits, step)| 1u64.checked_shl(bits).unwrap_or(0).wrapping_add_signed(step));
    prop_oneof![2 => 0..10u64, 1 => 0..300u64, 3 => edge, 1 => any::<u64>()]
}

fn number() -> impl Strategy<Value = Value> {
    let odd = [-1.0, -0.0, 0.5, 5e-324, 1e-30, 1e30, f32::MAX.into(), f64::MAX, f64::MIN];
    prop_oneof![
        8 => integer().prop_map(Value::from),
        1 => select(vec![-1, i32::MIN.into(), i64::MIN]).prop_map(Value::from),
        3 => select(odd.to_vec()).prop_map(Value::from),
    ]
}

/// Lists of edits. `words` are values that the format's strings can have, beyond those in the document.
pub fn edits(words: &'static [&'static str]) -> impl Strategy<Value = Vec<Edit>> {
    let huge_number = "n18446744073709551615";
    let odd = ["", " ", "-", "é", "0", "0-65535", huge_number, "::", "255.255.255.255", "fe80::"];
    let once = |text: &str| RepeatedText(text.into(), 1);
    let text = prop_oneof![
        6 => select([words, &["x"]].concat()).prop_map(once),
        4 => select(odd.to_vec()).prop_map(once),
        4 => Just(once(HOSTILE)),
        // `format!` panics on a width as large as this text's.
        1 => select(&["0", "é", "\u{1b}"][..]).prop_map(|text| RepeatedText(text.into(), 1 << 16)),
    ];
    let edit = (any::<Index>(), any::<Index>(), 0..16u8, number(), text)
        .prop_map(|(place, source, how, number, text)| Edit { place, source, how, number, text });
    prop::collection::vec(edit, 1..24)
}

/// Collects the JSON pointer of every value, except at or below a field whose name is in `frozen`.
fn places(value: &Value, at: String, frozen: &[&str], found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields.iter().filter(|(name, _)| !frozen.contains(&name.as_str())) {
                places(field, format!("{at}/{}", name.replace('~', "~0").replace('/', "~1")), frozen, found);
            }
        }
        Value::Array(items) => {
            (0..).zip(items).for_each(|(index, item)| places(item, format!("{at}/{index}"), frozen, found));
        }
        _ => {}
    }
    found.push(at);
}

impl Edit {
    fn apply(&self, document: &mut Value, frozen: &[&str]) -> Option<()> {
        let mut all = Vec::new();
        places(document, String::new(), frozen, &mut all);
        let place = self.place.get(&all);
        let name = |place: &str| place.rsplit('/').next().map(str::to_owned);
        let namesakes: Vec<_> = all.iter().filter(|other| name(other) == name(place)).collect();
        let copy = document.pointer(self.source.get::<&String>(&namesakes))?.clone();
        let (value, text) = (document.pointer_mut(place)?, self.text.0.repeat(self.text.1));
        match (value, self.how) {
            (value, 0) => *value = Value::Null,
            (value, 1 | 2) => *value = copy,
            (Value::Bool(yes), _) => *yes = !*yes,
            (value @ Value::Null, 3..6) => *value = json!(self.how.is_multiple_of(2)),
            (value @ Value::Null, 6..10) | (value @ Value::String(_), _) => *value = text.into(),
            (value @ (Value::Null | Value::Number(_)), _) => *value = self.number.clone(),
            (Value::Array(items), _) if items.is_empty() => items.push(text.into()),
            (Value::Array(items), 3..5) => items.clear(),
            (Value::Array(items), 5..9) => drop(items.remove(self.source.index(items.len()))),
            (Value::Array(items), _) => items.push(self.source.get(items).clone()),
            (Value::Object(fields), how) => {
                let names: Vec<_> = fields.keys().filter(|name| !frozen.contains(&name.as_str())).collect();
                let name = (!names.is_empty()).then(|| self.source.get(&names).to_string());
                let old = name.and_then(|name| fields.remove(&name));
                if how > 8 {
                    fields.insert(text, old.unwrap_or(self.number.clone()));
                }
            }
        }
        Some(())
    }
}

/// Applies each edit after which `read` still accepts the document, and returns what it read last.
pub fn spoil_for<T>(
    mut document: Value,
    edits: &[Edit],
    frozen: &[&str],
    read: impl Fn(&Value) -> Option<T>,
) -> T {
    let mut accepted = read(&document).expect("the unspoilt document is good");
    for edit in edits {
        let mut next = document.clone();
        if let Some(value) = edit.apply(&mut next, frozen).and_then(|()| read(&next)) {
            (document, accepted) = (next, value);
        }
    }
    accepted
}

pub fn spoil<T: DeserializeOwned>(document: Value, edits: &[Edit], frozen: &[&str]) -> T {
    spoil_for(document, edits, frozen, |document| T::deserialize(document).ok())
}

/// Texts that are strung together from a format's `pieces`, numbers and stray characters.
pub fn text_of(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        16 => select(pieces).prop_map(String::from),
        3 => integer().prop_map(|number| number.to_string()),
        1 => any::<char>().prop_map(String::from),
    ];
    prop::collection::vec(piece, 0..10).prop_map(|pieces| pieces.concat())
}

/// Fails if text from outside could have drawn on a terminal or forged a line of `shown`.
#[track_caller]
pub fn assert_inert(shown: &str) {
    let forged =
        ["\nFORGED", "\u{1b}]", "\u{1b}\u{1b}", "\u{202e}"].iter().find(|sign| shown.contains(**sign));
    assert_eq!(forged, None, "{shown}");
}

/// Fails if a command from outside text reached a fix, which a user may paste into a shell.
#[track_caller]
pub fn assert_safe_fixes(findings: &[crate::model::Finding]) {
    for finding in findings {
        assert!(!finding.fix.contains("$(x)"), "{finding:?}");
    }
}
