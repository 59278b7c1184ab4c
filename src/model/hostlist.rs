//! Parses host lists as people write them, and folds names into the `node[01-16]` form that `scontrol` reads.

use super::Target;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub const MOST_HOSTS: usize = 16_384;
/// Bounds the work on ranges that overlap.
const MOST_MENTIONS: usize = 16 * MOST_HOSTS;
const MOST_BRACKETS: usize = 8;
const MOST_DIGITS: usize = 19;
const LONGEST_NAME: usize = 253;
const SLOT_KEYS: [&str; 3] = ["slots", "max_slots", "max-slots"];
/// In `node01:8`, a number up to this is MPICH's count of slots. A larger one, or 22, is more likely a port.
const MOST_SLOTS: u16 = 512;
/// What `sinfo` or a spreadsheet puts above a column of hosts.
const HEADINGS: &str =
    "nodelist nodename nodenames hostname hostnames hostlist node_addr node_name host_name";
/// Words that head a column too, but that a host could also be called.
const DOUBTFUL_HEADINGS: &str =
    "host hosts node nodes name names server servers machine machines ip address partition state";
/// The states that `sinfo` and `kubectl` print beside a host.
const NODE_STATES: &str = "idle alloc allocated mix mixed drain drained draining drng down comp completing \
                           resv reserved maint plnd planned unk unknown fail inval boot ready notready";

fn is_one_of(word: &str, words: &str) -> bool {
    words.split(' ').any(|other| other.eq_ignore_ascii_case(word))
}

/// Shortens a word for an error message, whose reason must not be lost behind megabytes of it.
fn brief(word: &str) -> String {
    word.char_indices().nth(80).map_or(word.into(), |(end, _)| format!("{}...", &word[..end]))
}

/// Returns each host once, in the order of its first mention. An error names the line.
pub fn parse(text: &str) -> Result<Vec<Target>, String> {
    let (mut hosts, mut seen, mut mentions) = (Vec::new(), HashSet::new(), 0);
    let mut expanded = HashSet::new();
    // Joining two files leaves a byte-order mark in the middle.
    let text = text.replace("\r\n", "\n").replace('\u{feff}', "");
    let lines = text.split(['\n', '\r']).map(|line| words(line.split('#').next().unwrap_or_default()));
    let mut lines: Vec<_> = (1..).zip(lines).filter(|(_, words)| !words.is_empty()).collect();
    // Joining the output of two commands repeats the heading.
    lines.retain(|(_, words)| !matches!(&words[..], [word] if is_one_of(word, HEADINGS)));
    let is_file = text.contains(['\n', '\r']);
    let column = other_column(&lines, is_file).map(|(number, word)| (number, word.to_owned()));
    if let Some((number, word)) = column.or_else(|| label_beside_hosts(&text).filter(|_| is_file)) {
        return Err(format!(
            "line {number}: `{}` looks like a heading or another column, and not a host; list only the \
             hosts, one a line, as `sinfo -h -N -o %N` or `awk '{{print $1}}'` gives them",
            brief(&word)
        ));
    }
    for (number, words) in lines {
        let at = |why: String| format!("line {number}: {why}");
        let mut named = false;
        for word in words {
            if let Some((key, count)) = word.split_once('=') {
                if named && SLOT_KEYS.contains(&&*key.to_ascii_lowercase()) && count.parse::<u32>().is_ok() {
                    continue;
                }
                return Err(at(format!("`{}` is not a host, nor `slots=N` after one", brief(&word))));
            }
            named = true;
            if expanded.contains(&word) {
                continue;
            }
            for name in expand(&word).map_err(at)? {
                let target = target(&name).map_err(at)?;
                if seen.insert(target.host.to_ascii_lowercase()) {
                    hosts.push(target);
                }
                mentions += 1;
            }
            if hosts.len() > MOST_HOSTS {
                return Err(at(format!("a list names at most {MOST_HOSTS} hosts")));
            } else if mentions > MOST_MENTIONS {
                return Err(at(format!("the ranges overlap, and come to more than {MOST_MENTIONS} names")));
            }
            expanded.insert(word);
        }
    }
    if hosts.is_empty() { Err("the list names no host".into()) } else { Ok(hosts) }
}

/// The first word, with its line, that shows the text to be a table in which only one column holds hosts.
///
/// A line may list several hosts, so a later word is doubted only if its letters are those of no line's first
/// word. It is refused if it is a node state, follows an address as in /etc/hosts, or forms a column.
fn other_column(lines: &[(usize, Vec<String>)], is_file: bool) -> Option<(usize, &str)> {
    let stem = |word: &str| {
        let before_range = word.split('[').next().unwrap_or_default();
        before_range.replace(|c: char| c.is_ascii_digit(), "").to_ascii_lowercase()
    };
    let (number, first_line) = lines.first()?;
    let is_heading = |word: &&String| is_one_of(word, HEADINGS) || is_one_of(word, DOUBTFUL_HEADINGS);
    if let Some(word) = first_line.iter().find(is_heading).filter(|_| lines.len() > 1) {
        return Some((*number, word));
    }
    let first_stems: HashSet<_> = lines.iter().map(|(_, words)| stem(&words[0])).collect();
    let (mut lines_seen, mut stems_seen) = (HashSet::new(), HashMap::new());
    for (number, words) in lines.iter().filter(|(_, words)| lines_seen.insert(words)) {
        let mut doubted = words[1..].iter().filter(|word| !word.contains(['[', '=']));
        if let Some(state) = doubted.clone().find(|word| is_one_of(word, NODE_STATES)) {
            return Some((*number, state));
        }
        let Some(word) = doubted.find(|word| !first_stems.contains(&stem(word))) else { continue };
        if is_file && words[0].parse::<IpAddr>().is_ok() != word.parse::<IpAddr>().is_ok() {
            return Some((*number, word));
        }
        for stem in [stem(&words[0]), stem(word)] {
            if let Some(earlier) = stems_seen.insert(stem, (*number, word.as_str())) {
                return Some(earlier);
            }
        }
    }
    None
}

/// The first word without a digit, such as a partition or a state, that a space parts from numbered hosts.
/// Slurm joins the names of one list with commas alone.
fn label_beside_hosts(text: &str) -> Option<(usize, String)> {
    (1..).zip(text.split(['\n', '\r'])).find_map(|(number, line)| {
        let line = line.split('#').next()?;
        let fields = words(&line.split(',').map(str::trim).collect::<String>());
        let (numbered, plain): (Vec<_>, Vec<_>) = (fields.into_iter().filter(|field| !field.contains('=')))
            .partition(|field| field.contains(|c: char| c.is_ascii_digit()));
        numbered.first().and(plain.into_iter().next()).map(|word| (number, word))
    })
}

/// Splits a line at commas and spaces, except in brackets and around `=`.
pub fn words(line: &str) -> Vec<String> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut inside = false;
    let parts = line.split(|c: char| {
        inside = c == '[' || inside && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    });
    parts.filter(|word| !word.is_empty()).map(String::from).collect()
}

fn target(name: &str) -> Result<Target, String> {
    let mut target: Target = name.parse()?;
    if target.port.take().is_some_and(|number| number == 22 || number > MOST_SLOTS) {
        return Err(format!(
            "in `{name}` the number may be a port or a count of slots; leave it out, and set ports in \
             ~/.ssh/config"
        ));
    }
    // The resolver would read `4` as 0.0.0.4, and `010` as octal.
    let numeric = target.host.chars().all(|c| c.is_ascii_digit() || c == '.');
    if numeric && target.host.parse::<Ipv4Addr>().is_err() {
        return Err(format!("`{name}` is neither a name nor an IP address"));
    }
    Ok(target)
}

/// The names that a word such as `node[01-16]` stands for.
pub fn expand(word: &str) -> Result<Vec<String>, String> {
    let (mut names, mut rest) = (vec![String::new()], word);
    let too_long = || format!("a name has at most {LONGEST_NAME} characters");
    if word.matches('[').count() > MOST_BRACKETS {
        return Err(format!("`{}` has more than {MOST_BRACKETS} brackets", brief(word)));
    }
    while let Some((before, after)) = rest.split_once('[') {
        let (inside, after) =
            after.split_once(']').ok_or_else(|| format!("a bracket in `{}` is not closed", brief(word)))?;
        if inside.parse::<Ipv6Addr>().is_ok() {
            break;
        }
        let numbers =
            numbers(inside, MOST_HOSTS / names.len()).map_err(|why| format!("`{}`: {why}", brief(word)))?;
        if names[0].len() + before.len() > LONGEST_NAME {
            return Err(too_long());
        }
        names =
            names.iter().flat_map(|name| numbers.iter().map(move |n| format!("{name}{before}{n}"))).collect();
        rest = after;
    }
    if names[0].len() + rest.len() > LONGEST_NAME {
        return Err(too_long());
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// Expands ranges such as `01-03,07` to at most `most` numbers. The first number of a range sets the width.
fn numbers(ranges: &str, most: usize) -> Result<Vec<String>, String> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').map_or((range, range), |(a, b)| (a.trim(), b.trim()));
        let number = |text: &str| {
            text.parse::<u64>().ok().filter(|_| text.len() <= MOST_DIGITS && !text.starts_with('+'))
        };
        let (low, high) = number(first)
            .zip(number(last))
            .filter(|(low, high)| low <= high)
            .ok_or_else(|| format!("`{}` is not a number or a rising range such as 01-16", brief(range)))?;
        if high - low >= (most - numbers.len()) as u64 {
            return Err(format!("a list names at most {MOST_HOSTS} hosts"));
        }
        let width = first.len();
        if last != format!("{high:0width$}") {
            return Err(format!("the ends of `{range}` are padded differently"));
        }
        numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

/// Folds names, as into `login,node[01-03,07]`. Slurm 22 takes nothing after a bracket, so only an ending is
/// folded.
pub fn fold<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    // By prefix, and whether a number follows it: each number with its width.
    let mut families: BTreeMap<(&str, bool), Vec<(usize, u64)>> = BTreeMap::new();
    for name in names {
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        match name[prefix.len()..].parse() {
            Ok(number) if name.len() - prefix.len() <= MOST_DIGITS => {
                families.entry((prefix, true)).or_default().push((name.len() - prefix.len(), number))
            }
            _ => drop(families.entry((name, false)).or_default()),
        }
    }
    let family = |((prefix, _), mut numbers): ((&str, bool), Vec<(usize, u64)>)| {
        numbers.sort_unstable();
        numbers.dedup();
        // 9 and 10 are one run, but 9 and 010 are not.
        let follows = |a: &(usize, u64), b: &(usize, u64)| {
            a.1.checked_add(1) == Some(b.1) && b.0 == a.0.max(b.1.to_string().len())
        };
        let text = |&(width, number): &(usize, u64)| format!("{number:0width$}");
        let run = |run: &[_]| match run {
            [first, .., last] => format!("{}-{}", text(first), text(last)),
            _ => text(&run[0]),
        };
        let runs = numbers.chunk_by(follows).map(run).collect::<Vec<_>>().join(",");
        if numbers.len() > 1 { format!("{prefix}[{runs}]") } else { format!("{prefix}{runs}") }
    };
    families.into_iter().map(family).collect::<Vec<_>>().join(",")
}

/// A key that puts `node2` before `node10`.
pub fn natural(name: &str) -> Vec<(usize, Vec<u8>)> {
    let parts = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    parts.map(|part| (if part[0].is_ascii_digit() { part.len() } else { 0 }, part.to_vec())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> String {
        parse(text).unwrap().iter().map(Target::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn lists_as_people_write_them() {
        for (text, expected) in [
            ("node[08-10]", "node08 node09 node10"),
            ("n[9-10, 12],m1 m2", "n9 n10 n12 m1 m2"),
            ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
            ("\u{feff}# rack 7\r\n\r\na slots=8 # new\r\nb slots = 4 max_slots=8\rA\n", "a b"),
            ("NODELIST\nn[1-2]\nNODELIST\nm1\n", "n1 n2 m1"),
            ("n1:8\nn2 SLOTS=4\n", "n1 n2"),
            ("n[1-2], login\n", "n1 n2 login"),
            ("a b\nc,d\na b\n", "a b c d"),
            ("n1 n2 login1\nn3 n4\n", "n1 n2 login1 n3 n4"),
            ("login1 n[1-2]\nlogin2 n[3-4]\n", "login1 n1 n2 login2 n3 n4"),
            ("root@n[1-2] n1", "root@n1 root@n2"),
            ("10.0.0.[1-2] fd00::1 [fd00::2]", "10.0.0.1 10.0.0.2 fd00::1 fd00::2"),
        ] {
            assert_eq!(names(text), expected);
        }
        assert_eq!(parse(&"n[1-16384]\n".repeat(1000)).unwrap().len(), MOST_HOSTS);
    }

    #[test]
    fn anything_else_is_refused_with_its_line() {
        let wrong = [
            "n[1-",
            "n1]",
            "n[]",
            "n[3-1]",
            "n[a-c]",
            "n[1-003]",
            "n[[1]]",
            "a;b",
            "-oProxyCommand=x",
            "slots=4",
            "a slots=x",
            "a 4",
            "a:2222",
            "a:22",
            "10.0.0.[01-02]",
            "$(id)",
            "n[0-99999999999]",
            "a[1-200]b[1-200]",
            "n[0-18446744073709551615]",
            "é",
            "n[1-16384][1][1][1][1][1][1][1][1]",
            &(1..18).map(|first| format!("n[{first}-16000] ")).collect::<String>(),
            &format!("n[{}]", "x".repeat(1 << 20)),
        ];
        for text in wrong {
            let error = parse(&format!("ok\r\n{text}\n")).unwrap_err();
            assert!(error.starts_with("line 2: ") && error.len() < 300, "{error}");
        }
        assert!(parse("# nothing\n").is_err());
        assert_eq!(parse("n[1-16384]").unwrap().len(), MOST_HOSTS);
        assert!(parse("n[1-16384] m").is_err());
    }

    #[test]
    fn a_table_is_refused_with_the_word_that_is_no_host() {
        for (text, expected) in [
            ("node01 idle\n", "line 1: `idle`"),
            ("# sinfo\nNODELIST STATE\nnode01 mix\n", "line 2: `NODELIST`"),
            ("hostname,rack\nnode01,r1\n", "line 1: `hostname`"),
            ("Host\nnode01\nnode02\n", "line 1: `Host`"),
            ("node01,rack1\ngpu01,rack2\n", "line 1: `rack1`"),
            ("node01\talice\nnode02\tbob\n", "line 1: `alice`"),
            ("node00\n10.0.0.1 node01.lan node01\n", "line 2: `node01.lan`"),
            ("gpu1 gpu\ngpu2 gpu\n", "line 1: `gpu`"),
            ("idle n[1-2]\n", "line 1: `idle`"),
            ("n[1-2] batch\n", "line 1: `batch`"),
            ("node01 10.0.0.1\n", "line 1: `10.0.0.1`"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.starts_with(expected), "{text:?}: {error}");
        }
    }

    #[test]
    fn folding_undoes_expanding() {
        for text in [
            "login,node[01-03,07]",
            "n[8-11]",
            "n[9,010]",
            "n[098-101]",
            "r1n[1-2],r2n1.lan,r2n2.lan",
            "n,n1",
            "n10000000000000000001,n10000000000000000002",
        ] {
            let hosts = parse(text).unwrap();
            assert_eq!(fold(hosts.iter().rev().map(|target| target.host.as_str())), text);
        }
        assert!(natural("node2") < natural("node10"));
    }
}
