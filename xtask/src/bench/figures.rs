//! Parses figures from the output of rdmakit, perftest and UCX. Unexpected output is an error, never a zero.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The `results` of an `rdmakit --json` report. Fails if any run was cut short.
pub fn results(stdout: &str) -> Result<Vec<Value>> {
    let report: Value = serde_json::from_str(stdout).with_context(|| format!("no report in {stdout}"))?;
    let results = report["results"].as_array().with_context(|| format!("no results in {stdout}"))?;
    ensure!(results.iter().all(|result| result["partial"] == false), "a run was cut short: {stdout}");
    Ok(results.clone())
}

pub fn member(result: &Value, key: &str) -> Result<f64> {
    result[key].as_f64().with_context(|| format!("no {key} in {result}"))
}

pub fn rdmakit(stdout: &str, key: &str) -> Result<f64> {
    let results = results(stdout)?;
    ensure!(results.len() == 1, "not one result: {stdout}");
    member(&results[0], key)
}

/// The fifth column of perftest's row for `size`, in the table whose heading contains `name`.
fn perftest(stdout: &str, name: &str, size: u32) -> Result<f64> {
    let size = size.to_string();
    let lines = stdout.lines().skip_while(|line| !line.contains(name));
    let mut rows = lines.map(|line| line.split_whitespace().collect::<Vec<_>>());
    let figure = rows.find(|row| row.first() == Some(&&*size)).and_then(|row| row.get(4)?.parse().ok());
    figure.with_context(|| format!("no {name} for {size} bytes in {stdout}"))
}

pub fn perftest_mpps(stdout: &str, size: u32) -> Result<f64> {
    perftest(stdout, "MsgRate[Mpps]", size)
}

/// The median round trip. perftest prints half the round trip of a write or a send.
pub fn perftest_round_trip_us(stdout: &str, size: u32) -> Result<f64> {
    Ok(2.0 * perftest_read_us(stdout, size)?)
}

/// The median round trip of a read, which perftest prints whole.
pub fn perftest_read_us(stdout: &str, size: u32) -> Result<f64> {
    perftest(stdout, "t_typical[usec]", size)
}

/// The column `name` in the CSV that `ucx_perftest -f -v` prints.
fn ucx(stdout: &str, name: &str) -> Result<f64> {
    let mut lines = stdout.lines().skip_while(|line| !line.contains(name));
    let column = lines.next().and_then(|heading| heading.split(',').position(|field| field.trim() == name));
    let figure = column.and_then(|column| lines.next()?.split(',').nth(column)?.trim().parse().ok());
    figure.with_context(|| format!("no {name} in {stdout}"))
}

pub fn ucx_mpps(stdout: &str) -> Result<f64> {
    Ok(ucx(stdout, "overall_mr")? / 1e6)
}

/// The mean round trip. UCX prints half the round trip.
pub fn ucx_round_trip_us(stdout: &str) -> Result<f64> {
    Ok(2.0 * ucx(stdout, "overall_lat")?)
}

/// Bandwidth from a message rate. perftest's and UCX's own bandwidth columns differ in their units.
pub fn gbps(mpps: f64, size: u32) -> f64 {
    mpps * f64::from(size) * 8e-3
}

/// The figure on the line of the form `NAME FIGURE`.
pub fn named(stdout: &str, name: &str) -> Result<f64> {
    let figure = stdout.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    figure.with_context(|| format!("no {name} in {stdout}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halved_latencies_are_doubled() {
        let perftest =
            " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n 8 100 1.0 9.0 2.5 3.0";
        assert_eq!(perftest_round_trip_us(perftest, 8).unwrap(), 5.0);
        assert!(perftest_round_trip_us(perftest, 16).is_err() && perftest_mpps(perftest, 8).is_err());
        let ucx = "iterations,avg_lat,overall_lat,overall_mr\n 200,9.0,10.0,100000";
        assert_eq!((ucx_round_trip_us(ucx).unwrap(), ucx_mpps(ucx).unwrap()), (20.0, 0.1));
    }

    #[test]
    fn a_partial_run_gives_no_figure() {
        let report = |partial| format!(r#"{{"results": [{{"gbps": 2.0, "partial": {partial}}}]}}"#);
        assert_eq!(rdmakit(&report(false), "gbps").unwrap(), 2.0);
        assert!(rdmakit(&report(true), "gbps").is_err());
    }
}
