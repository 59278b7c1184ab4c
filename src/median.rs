//! The median of a set of measured figures.

/// Of an even number of values this takes the upper middle one, since noise only ever lowers a bandwidth.
pub fn median<T: Copy + Into<f64>>(values: &mut [T]) -> Option<T> {
    let order = |a: &T, b: &T| f64::total_cmp(&(*a).into(), &(*b).into());
    (!values.is_empty()).then(|| *values.select_nth_unstable_by(values.len() / 2, order).1)
}
