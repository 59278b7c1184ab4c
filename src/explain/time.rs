//! The time stamp of a log line, in a form that can be compared across the formats that logs use.

/// Several formats leave the year out, so times are compared within one. It has a leap day.
const YEAR: f64 = 366.0 * 86400.0;
const DAYS_BEFORE_MONTH: [u16; 12] = [0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Time {
    /// Seconds since the start of the year, in whatever zone the log uses.
    OfYear(f64),
    /// Seconds since the host booted, as `dmesg` prints them.
    SinceBoot(f64),
}

impl Time {
    /// `clock` is `HH:MM:SS`, with or without a fraction.
    pub fn on(month: usize, day: u16, clock: &str) -> Option<Self> {
        let days = DAYS_BEFORE_MONTH.get(month.checked_sub(1)?)? + day;
        let add = |sum: f64, part: &str| Some(sum * 60.0 + part.replace(',', ".").parse::<f64>().ok()?);
        Some(Self::OfYear(f64::from(days) * 86400.0 + clock.split(':').try_fold(0.0, add)?))
    }

    /// How many seconds this is later than `other`, if the two are on one clock.
    pub fn since(self, other: Self) -> Option<f64> {
        match (self, other) {
            (Self::OfYear(this), Self::OfYear(other)) => {
                Some((this - other + YEAR / 2.0).rem_euclid(YEAR) - YEAR / 2.0)
            }
            (Self::SinceBoot(this), Self::SinceBoot(other)) => Some(this - other),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_years_day_follows_new_years_eve() {
        let (eve, day) = (Time::on(12, 31, "23:59:50").unwrap(), Time::on(1, 1, "00:00:10,5").unwrap());
        assert_eq!((day.since(eve), eve.since(day)), (Some(20.5), Some(-20.5)));
        assert_eq!((day.since(Time::SinceBoot(1.0)), Time::on(13, 1, "00:00:00")), (None, None));
    }
}
