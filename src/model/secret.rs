//! Recognising a key that was typed or pasted in the wrong place, so that it is never shown or passed on.
//!
//! An argument or a host name that holds a key is refused. In all other outside text, the key is hidden.

use std::ffi::OsString;

/// The environment variable that holds the key. No child process inherits it.
pub const KEY_VARIABLE: &str = "RDMAKIT_KEY";
/// A key is this, and 64 hexadecimal digits.
pub const KEY_PREFIX: &str = "rk1-";

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "`'\"=@:,[]()".contains(c)
}

/// True also of a key with a character missing, wrong or added. A host called `rk1-node07` is no key, and
/// nor is a path with a checksum in it.
fn is_key(word: &str) -> bool {
    let leading_digits = |text: &str| text.bytes().take_while(u8::is_ascii_hexdigit).count();
    let digits = word.bytes().filter(u8::is_ascii_hexdigit).count();
    digits >= 48 && word.len() - digits <= 2 * KEY_PREFIX.len() && !word.contains(['/', '.'])
        || word.to_ascii_lowercase().split(KEY_PREFIX).skip(1).any(|rest| leading_digits(rest) >= 16)
}

pub fn hide_keys(text: &str) -> String {
    let hide = |piece| {
        let word = str::trim_end_matches(piece, ends_word);
        [if is_key(word) { "<key hidden>" } else { word }, &piece[word.len()..]]
    };
    text.split_inclusive(ends_word).flat_map(hide).collect()
}

/// Fails if `text` holds a key. The message calls the text `what`.
pub fn refuse_key(what: &str, text: &str) -> Result<(), String> {
    if !text.split(ends_word).any(is_key) {
        return Ok(());
    }
    Err(format!(
        "{what} looks like a key, so it is not shown; put the key in {KEY_VARIABLE}, or in a file and give \
         --key-file that file's name"
    ))
}

/// `arguments` starts with the program's name.
pub fn refuse_key_in_arguments(arguments: &[OsString]) -> Result<(), String> {
    let mut numbered = arguments.iter().enumerate().skip(1);
    numbered.try_for_each(|(number, text)| refuse_key(&format!("argument {number}"), &text.to_string_lossy()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "rk1-0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

    #[test]
    fn a_key_is_hidden_whichever_character_is_missing() {
        for gap in 0..KEY.len() {
            let typed = format!("no host `me@{}{}:22`", &KEY[..gap], &KEY[gap + 1..]);
            assert_eq!(hide_keys(&typed), "no host `me@<key hidden>:22`");
        }
        assert_eq!(hide_keys(&format!("./{}", KEY.to_uppercase())), "<key hidden>");
    }

    #[test]
    fn names_and_checksums_are_not_keys() {
        let sum = &KEY[4..];
        for text in ["rk1-node07", "rk1-0c42a1b2c3d4", &format!("/run/{sum}/key"), &format!("{sum}.html")] {
            assert_eq!((hide_keys(text).as_str(), refuse_key("it", text)), (text, Ok(())));
        }
    }
}
