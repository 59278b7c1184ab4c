//! Parsing and formatting of sizes, times and figures, as people type and read them.

use std::time::{Duration, SystemTime};

/// Takes `65536`, `64K`, `64k`, `64KiB`, `64 kB`, `1.5M` and `0x10000`. Every suffix is a power of 1024, as
/// in perftest.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let wrong = || format!("`{text}` is not a size; write it like 65536, 64K or 1MiB");
    if let Some(hex) = lower.strip_prefix("0x") {
        return u64::from_str_radix(hex, 16).map_err(|_| wrong());
    }
    let (number, suffix) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let shift = match suffix.trim_start() {
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 10,
        "m" | "mb" | "mi" | "mib" => 20,
        "g" | "gb" | "gi" | "gib" => 30,
        "t" | "tb" | "ti" | "tib" => 40,
        _ => return Err(wrong()),
    };
    let bytes = number.parse::<f64>().map_err(|_| wrong())? * 2f64.powi(shift);
    // The point in "1.024" may be a thousands separator, so it is refused and not guessed at.
    if bytes.fract() != 0.0 || shift == 0 && number.contains('.') || bytes > 2f64.powi(53) {
        return Err(wrong());
    }
    Ok(bytes as u64)
}

/// Takes the largest message to send inline, inside its work request. No device allows more than a page.
pub fn parse_inline(text: &str) -> Result<u32, String> {
    match parse_bytes(text)? {
        size @ ..=4096 => Ok(size as u32),
        _ => Err("inline data is at most 4 KiB".into()),
    }
}

/// Takes seconds, or a number with `ms`, `s`, `m` or `h`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let trimmed = text.trim();
    let units = [("ms", 1e-3), ("min", 60.0), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("", 1.0)];
    let seconds = units.into_iter().find_map(|(suffix, scale)| {
        Some(trimmed.strip_suffix(suffix)?.trim_end().parse::<f64>().ok()? * scale)
    });
    match seconds {
        Some(seconds) if (1e-3..=366.0 * 86_400.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err(format!("`{text}` is not a time from 1 ms to a year; write it like 10, 500ms or 2m")),
    }
}

/// A size in the largest unit that is exact, such as `4 KiB` or `1000 B`.
pub fn bytes(count: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| count > 0 && count.trailing_zeros() >= *shift);
    unit.map_or_else(|| format!("{count} B"), |(shift, unit)| format!("{} {unit}", count >> shift))
}

/// A count with its noun, such as `1 rail` or `8 rails`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The payload rate of this many messages of `size` bytes a second.
pub fn gbps(per_second: f64, size: u32) -> f64 {
    per_second * f64::from(size) * 8e-9
}

/// A moment as logs give it, such as `2026-03-01 14:02:11 UTC`.
pub fn time_of_day(time: SystemTime) -> String {
    format!("{:.19} UTC", humantime::format_rfc3339_seconds(time).to_string().replace('T', " "))
}

/// A figure with at least three significant digits, so that a slow link does not read as 0.0.
pub fn figure(value: f64) -> String {
    // The factor allows for rounding, which turns 0.09996 into 0.100 and not 0.1000.
    let decimals = if value > 0.0 { (2.0 - (value / 0.9995).log10().floor()).clamp(0.0, 9.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_as_people_type_them() {
        for text in ["65536", "64K", "64k", "64KiB", " 64 kB", "0x10000", "0.0625M", "65536 bytes"] {
            assert_eq!(parse_bytes(text), Ok(65_536), "{text}");
        }
        for text in ["", "K", "-1", "1.5", "65.536", "1.000", "64,000", "64Q", "1e3", "0.3k", "99999999999G"]
        {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_as_people_type_them() {
        for text in ["90", "90s", "1.5m", "1.5 min", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["0", "-1", "nan", "inf", "soon", "1e30"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!([392.04, 92.56, 3.1, 0.04567, 0.0].map(figure), ["392", "92.6", "3.10", "0.0457", "0"]);
        assert_eq!([0.09996, 0.1, 0.0999, 99.96].map(figure), ["0.100", "0.100", "0.0999", "100"]);
        assert_eq!([0, 1000, 4096, 8 << 20].map(bytes), ["0 B", "1000 B", "4 KiB", "8 MiB"]);
    }

    const PIECES: &[&str] = &["1", "0", ".", "5", " ", "K", "MiB", "t", "0x", "e", "-", "ms", "h"];

    proptest::proptest! {
        #[test]
        fn a_size_that_is_taken_reads_back_and_a_time_is_in_range(text in crate::fuzz::text_of(PIECES)) {
            if let Ok(size @ ..0x20_0000_0000_0000) = parse_bytes(&text) {
                assert_eq!(parse_bytes(&bytes(size)), Ok(size));
            }
            assert!(parse_duration(&text).ok().is_none_or(|time| !time.is_zero()));
        }
    }
}
