//! Sizes and times as people write and read them.

const SIZE_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// `512M`, `1.5GiB` or a number of bytes. Every unit is a power of 1024.
pub fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|letter: char| letter.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == unit);
    let bytes = number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024f64.powi(power as i32));
    whole(bytes).ok_or("must be a size, such as 256M or 2GiB")
}

/// `500ms`, `2m`, `1h 30m` or a number of seconds, as milliseconds.
pub fn parse_milliseconds(text: &str) -> Result<u64, &'static str> {
    let seconds = text.trim().parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs_f64()));
    whole(seconds.map(|seconds: f64| seconds * 1000.0)).ok_or("must be a time of at least 1ms, such as 30, 500ms or 2m")
}

/// Like `parse_milliseconds`, and also `0`.
pub fn parse_duration(text: &str) -> Result<std::time::Duration, &'static str> {
    if text.trim() == "0" { Ok(0) } else { parse_milliseconds(text) }.map(std::time::Duration::from_millis)
}

fn whole(number: Option<f64>) -> Option<u64> {
    number.filter(|number| (1.0..=2f64.powi(53)).contains(number)).map(|number| number.round() as u64)
}

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(SIZE_UNITS.len() - 1);
    let number = format!("{:.1}", bytes as f64 / 1024f64.powi(power as i32));
    format!("{} {}", number.strip_suffix(".0").unwrap_or(&number), SIZE_UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_read_as_people_write_them() {
        assert_eq!(["4096", "4k", "4 KiB", "4KB"].map(parse_bytes), [Ok(4096); 4]);
        assert_eq!(parse_bytes("1.5G"), Ok(3 << 29));
        assert!(["", "M", "-1M", "4x", "0", "1e30"].map(parse_bytes).iter().all(Result::is_err));
        assert_eq!(["90", "90s", "1m 30s", "90000ms"].map(parse_milliseconds), [Ok(90_000); 4]);
        assert_eq!(parse_milliseconds("0.25"), Ok(250));
        assert!(["", "0", "-1", "soon", "inf", "NaN"].map(parse_milliseconds).iter().all(Result::is_err));
        assert_eq!([0, 1023, 1536, 512 << 20].map(size), ["0 B", "1023 B", "1.5 KiB", "512 MiB"]);
    }
}
