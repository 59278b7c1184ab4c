//! Parses flags as GNU getopt does: in any order, short ones bundled, long ones by any unique prefix.

use super::failure::{Failure, Result};
use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;

/// A flag's form as a help text shows it, such as `-s --size BYTES`, and what it does.
#[derive(Clone, Copy)]
pub(super) struct Flag(pub(super) &'static str, pub(super) &'static str);

impl Flag {
    fn short(self) -> Option<char> {
        self.0.chars().nth(1).filter(|&letter| letter != '-')
    }

    fn long(self) -> &'static str {
        self.0.split(' ').find_map(|word| word.strip_prefix("--")).unwrap_or_default()
    }

    fn takes_value(self) -> bool {
        self.0.split(' ').any(|word| !word.starts_with('-'))
    }

    fn name(self) -> String {
        self.short()
            .map_or_else(|| format!("--{}", self.long()), |letter| format!("-{letter} (--{})", self.long()))
    }
}

/// The forms of some flags of the original program that rdmakit lacks, and what to do instead.
pub(super) struct Refusal(pub(super) &'static [&'static str], pub(super) &'static str);

pub(super) fn help(command: &str, flags: &[Flag]) -> String {
    let lines: String = flags.iter().map(|Flag(form, meaning)| format!("  {form:<28} {meaning}\n")).collect();
    format!(
        "Usage:\n  {command}         wait for a client\n  {command} HOST    connect to a \
         server\n\nOptions:\n{lines}\nExample:\n  {command} -d mlx5_0 -n 2000          on node2\n  \
         {command} -d mlx5_0 -n 2000 node2    on the client\n"
    )
}

/// A parsed command line. Flags are looked up by their long names, and the last of each counts.
pub(super) struct Args {
    given: Vec<(Flag, String)>,
    pub(super) host: Option<String>,
}

impl Args {
    /// Parses `args`. `refused` are the original program's other flags, which get an error that names them.
    pub(super) fn parse(words: &[OsString], flags: &[Flag], refused: &[Refusal]) -> Result<Self> {
        let refused =
            refused.iter().flat_map(|Refusal(forms, advice)| forms.iter().map(|form| Flag(form, advice)));
        let all: Vec<_> = flags.iter().copied().chain(refused).collect();
        let words: Option<Vec<_>> = words.iter().map(|word| word.to_str()).collect();
        let mut words =
            words.ok_or_else(|| Failure::Usage("an argument is not valid UTF-8".into()))?.into_iter();
        let (mut given, mut operands) = (Vec::new(), Vec::new());
        while let Some(word) = words.next() {
            if word == "--" {
                operands.extend(&mut words);
                break;
            }
            let mut take = |flag: Flag, attached: Option<&str>| {
                if flags.iter().all(|taken| taken.0 != flag.0) {
                    return Err(Failure::Refused(format!("{} is not supported; {}", flag.name(), flag.1)));
                }
                let value = match (flag.takes_value(), attached) {
                    (true, _) => attached.or_else(|| words.next()).ok_or("needs a value"),
                    (false, None) => Ok(""),
                    (false, Some(_)) => Err("takes no value"),
                };
                let value = value.map_err(|why| Failure::Usage(format!("{} {why}", flag.name())))?;
                given.push((flag, value.to_owned()));
                Ok::<_, Failure>(())
            };
            if let Some(long) = word.strip_prefix("--") {
                let (name, value) =
                    long.split_once('=').map_or((long, None), |(name, value)| (name, Some(value)));
                take(by_prefix(&all, name)?, value)?;
            } else if let Some(bundle) = word.strip_prefix('-').filter(|bundle| !bundle.is_empty()) {
                for (at, letter) in bundle.char_indices() {
                    let flag = all.iter().find(|flag| flag.short() == Some(letter));
                    let flag = *flag.ok_or_else(|| Failure::Usage(format!("there is no flag -{letter}")))?;
                    let rest = &bundle[at + letter.len_utf8()..];
                    take(flag, Some(rest).filter(|rest| flag.takes_value() && !rest.is_empty()))?;
                    if flag.takes_value() {
                        break;
                    }
                }
            } else {
                operands.push(word);
            }
        }
        match operands[..] {
            [_, extra, ..] => {
                Err(Failure::Usage(format!("only one host can be named, and `{extra}` is a second")))
            }
            _ => Ok(Self { given, host: operands.pop().map(str::to_owned) }),
        }
    }

    fn find(&self, long: &str) -> Option<&(Flag, String)> {
        self.given.iter().rfind(|(flag, _)| flag.long() == long)
    }

    pub(super) fn has(&self, long: &str) -> bool {
        self.find(long).is_some()
    }

    /// The value that goes with the first of these flags that was given.
    pub(super) fn first_of<T: Copy>(&self, flags: &[(&str, T)]) -> Option<T> {
        flags.iter().find(|(long, _)| self.has(long)).map(|&(_, value)| value)
    }

    pub(super) fn text(&self, long: &str) -> Option<&str> {
        self.find(long).map(|(_, value)| value.as_str())
    }

    /// The names of those of `longs` that were given.
    pub(super) fn named(&self, longs: &[&str]) -> Vec<String> {
        longs.iter().filter_map(|long| self.find(long)).map(|(flag, _)| flag.name()).collect()
    }

    /// Refuses each of `longs` unless it is `allowed`. `when` ends the message "FLAG works only ...".
    pub(super) fn only(&self, longs: &[&str], allowed: bool, when: &str) -> Result<()> {
        match self.named(longs).first().filter(|_| !allowed) {
            Some(name) => Err(Failure::Usage(format!("{name} works only {when}"))),
            None => Ok(()),
        }
    }

    pub(super) fn value<T>(
        &self,
        long: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let parse = |(flag, value): &(Flag, String)| {
            parse(value)
                .ok_or_else(|| Failure::Usage(format!("{} takes {expected}, not `{value}`", flag.name())))
        };
        self.find(long).map(parse).transpose()
    }

    pub(super) fn number<T: TryFrom<u64> + PartialOrd + Display>(
        &self,
        long: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.value(long, &expected, |text| {
            T::try_from(integer(text)?).ok().filter(|value| range.contains(value))
        })
    }

    pub(super) fn choice<T: Copy>(&self, long: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.value(long, &names.join(" or "), |text| {
            choices.iter().find(|(name, _)| *name == text).map(|(_, value)| *value)
        })
    }
}

fn by_prefix(all: &[Flag], name: &str) -> Result<Flag> {
    let fitting: Vec<_> = all.iter().copied().filter(|flag| flag.long().starts_with(name)).collect();
    match (fitting.iter().find(|flag| flag.long() == name), &fitting[..]) {
        (Some(&flag), _) | (None, &[flag]) => Ok(flag),
        (None, [one, other, ..]) => {
            Err(Failure::Usage(format!("--{name} could be --{} or --{}", one.long(), other.long())))
        }
        (None, []) => Err(Failure::Usage(format!("there is no flag --{name}"))),
    }
}

/// Parses a decimal number, or a hexadecimal or octal one as C writes them.
pub(super) fn integer(text: &str) -> Option<u64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => u64::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    }
    .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> std::result::Result<Args, String> {
        let flags =
            [Flag("-a --all", "."), Flag("-s --size N", "."), Flag("--sl N", "."), Flag("--sleep", ".")];
        let words: Vec<_> = line.split(' ').map(OsString::from).collect();
        Args::parse(&words, &flags, &[Refusal(&["-O --dualport"], "run two")])
            .map_err(|failure| format!("{failure:?}"))
    }

    #[test]
    fn every_way_to_write_a_flag_gives_the_same() {
        for line in ["-a -s 16 h", "h -as16", "-as 0x10 h", "--al --si=020 -- h", "-s 1 h --size 16 --all"] {
            let words = parse(line).unwrap();
            assert_eq!(
                (words.has("all"), words.number("size", 0..=99u8).unwrap()),
                (true, Some(16)),
                "{line}"
            );
            assert_eq!(words.host.as_deref(), Some("h"));
        }
        assert!(parse("--sl 1").unwrap().has("sl"));
    }

    #[test]
    fn a_mistake_is_named() {
        for (line, printed) in [
            ("-aO", "-O (--dualport) is not supported; run two"),
            ("--s", "could be --size or --sl"),
            ("-é", "no flag -é"),
            ("-s", "needs a value"),
            ("--all=1", "takes no value"),
            ("a b", "`b` is a second"),
        ] {
            assert!(parse(line).is_err_and(|text| text.contains(printed)), "{line}");
        }
    }
}
