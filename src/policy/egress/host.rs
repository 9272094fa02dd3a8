//! One normal form for every spelling of a name or an address.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use super::Malformed;

const NAME_MAX_BYTES: usize = 253;
const LABEL_MAX_BYTES: usize = 63;
/// Room for the longest name in any script. It bounds the work of IDNA.
const SPELLING_MAX_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TargetHost {
    /// Lower-case ASCII, without a final dot.
    Name(String),
    /// An IPv4-mapped address is held as IPv4.
    Address(IpAddr),
}

impl FromStr for TargetHost {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        const NOT_A_HOST: Malformed = Malformed("must have a host name, an IPv4 address or an IPv6 address in [ ]");
        if text.len() > SPELLING_MAX_BYTES {
            return Err(NOT_A_HOST);
        }
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            return inner.parse::<Ipv6Addr>().map(|address| Self::Address(address.to_canonical())).or(Err(NOT_A_HOST));
        }
        let ascii = idna::domain_to_ascii_cow(text.as_bytes(), idna::AsciiDenyList::URL).or(Err(NOT_A_HOST))?;
        let name = ascii.strip_suffix('.').unwrap_or(&ascii);
        if name.len() > NAME_MAX_BYTES || !name.split('.').all(is_label) {
            Err(NOT_A_HOST)
        } else if name.rsplit('.').next().is_some_and(is_number) {
            // A resolver would read it as an address, so it must never pass for a name.
            parse_ipv4(name).map(|address| Self::Address(address.into())).ok_or(NOT_A_HOST)
        } else {
            Ok(Self::Name(name.to_owned()))
        }
    }
}

fn is_label(label: &str) -> bool {
    (1..=LABEL_MAX_BYTES).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

/// As `inet_aton` reads it: up to four decimal, octal or hexadecimal parts, the last filling the rest.
fn parse_ipv4(text: &str) -> Option<Ipv4Addr> {
    let number = |part: &str| match part.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => u32::from_str_radix(part, if part.starts_with('0') { 8 } else { 10 }).ok(),
    };
    let parts = text.split('.').map(number).collect::<Option<Vec<u32>>>()?;
    let (last, leading) = parts.split_last()?;
    if leading.len() > 3 || *last > u32::MAX >> (8 * leading.len()) {
        return None;
    }
    let mut octets = last.to_be_bytes();
    for (octet, part) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(*part).ok()?;
    }
    Some(octets.into())
}

impl fmt::Display for TargetHost {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => formatter.write_str(name),
            Self::Address(IpAddr::V4(address)) => write!(formatter, "{address}"),
            Self::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: TargetHost,
    pub port: u16,
}

impl Target {
    /// Reads `host:port`, or a bare host if there is a `default_port`.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, Malformed> {
        let (host, port) = split_port(authority);
        let number = |text: &str| text.parse().ok().filter(|port| *port != 0 && !text.starts_with('+'));
        let port =
            port.map_or(default_port, number).ok_or(Malformed("must end in a port from 1 to 65535, as in :443"))?;
        Ok(Self { host: host.parse()?, port })
    }
}

/// An authority's host and, if it states one, its port.
pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    match authority.rsplit_once(':') {
        Some((host, port)) if !port.contains(']') => (host, Some(port)),
        _ => (authority, None),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_spelling_has_one_normal_form() {
        for (plain, spellings) in [
            ("example.test", &["EXAMPLE.Test", "example.test.", "ｅxample。test", "exam\u{ad}ple.test"][..]),
            ("xn--bcher-kva.test", &["bücher.test", "BÜCHER.test.", "bu\u{308}cher.test", "XN--BCHER-KVA.test"]),
            (
                "127.0.0.1",
                &["2130706433", "0x7F000001", "0177.0.0.1", "127.1", "0x7f.0.1", "127.0.0.1.", "１２７.0.0.1"],
            ),
            ("127.0.0.1", &["[::ffff:127.0.0.1]", "[::FFFF:7f00:1]", "[0:0:0:0:0:ffff:7f00:0001]"]),
            ("[2001:db8::1]", &["[2001:DB8:0::0001]"]),
            ("_service.r3---sn.test", &["_Service.r3---sn.test"]),
        ] {
            for spelling in spellings {
                assert_eq!(
                    spelling.parse::<TargetHost>().map(|host| host.to_string()).as_deref(),
                    Ok(plain),
                    "{spelling}"
                );
            }
        }
    }

    #[test]
    fn what_resolvers_might_read_differently_is_refused() {
        let long_label = format!("{}.test", "a".repeat(64));
        let long_name = "a.".repeat(127) + "a";
        for text in [
            "",
            ".",
            "a..test",
            "a.test..",
            ".a.test",
            "a b.test",
            "a\0.test",
            "a%2etest",
            "a@b.test",
            "a\\b.test",
            "1.2.3.4.5",
            "256.0.0.1",
            "1.2.65536",
            "4294967296",
            "08.0.0.1",
            "a.1",
            "0x",
            "::1",
            "[fe80::1%eth0]",
            &long_label,
            &long_name,
        ] {
            assert!(text.parse::<TargetHost>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_normal_form_is_stable(text in "[0-9a-fxXü.:。\\[\\]-]{1,12}") {
            if let Ok(host) = text.parse::<TargetHost>() {
                prop_assert_eq!(host.to_string().parse::<TargetHost>(), Ok(host));
            }
        }

        #[test]
        fn numeric_spellings_agree(bits: u32) {
            let address = Ipv4Addr::from(bits);
            let [a, b, ..] = address.octets();
            for text in [
                format!("{bits}"),
                format!("{bits:#x}"),
                format!("0{a:o}.{b:#x}.{}", bits & 0xffff),
                format!("[{}]", address.to_ipv6_mapped()),
            ] {
                prop_assert_eq!(text.parse::<TargetHost>(), Ok(TargetHost::Address(address.into())));
            }
        }
    }
}
