//! Which addresses a listed name may lead to.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

use super::Refusal;

/// Where clouds hand out credentials.
static METADATA: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "169.254.169.0/24",      // most clouds
        "169.254.170.0/24",      // AWS containers
        "169.254.0.23/32",       // Tencent
        "169.254.42.42/32",      // Scaleway
        "100.100.100.200/32",    // Alibaba
        "168.63.129.16/32",      // Azure's WireServer
        "192.0.0.192/32",        // Oracle
        "fd00:ec2::/32",         // AWS
        "fd20:ce::254/128",      // Google
        "fd00:42::42/128",       // Scaleway
        "fd00:a9fe:a9fe::1/128", // Akamai
        "fe80::a9fe:a9fe/128",   // OpenStack
    ])
});

/// What is not the public internet.
static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    ranges(&[
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
        // All of IPv6 outside 2000::/3, and Teredo, which hides an IPv4 address.
        "::/3",
        "4000::/2",
        "8000::/1",
        "2001::/32",
    ])
});

fn ranges(texts: &[&str]) -> Vec<IpNet> {
    texts.iter().map(|text| text.parse().expect("a valid range")).collect()
}

/// `private_ranges` are those that the profile names.
pub fn check_address(address: IpAddr, private_ranges: &[IpNet]) -> Result<(), Refusal> {
    let address = destination(address);
    let within = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
    if within(&METADATA) {
        Err(Refusal::MetadataAddress)
    } else if address.is_unspecified() || (within(&PRIVATE) && !within(private_ranges)) {
        Err(Refusal::PrivateAddress)
    } else {
        Ok(())
    }
}

/// The IPv4 address at which a mapped, NAT64 or 6to4 address ends up.
fn destination(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(address: &str, named: &[&str]) -> Result<(), Refusal> {
        check_address(address.parse().unwrap(), &ranges(named))
    }

    #[test]
    fn public_addresses_pass() {
        for address in ["198.51.100.7", "172.32.0.1", "2001:db8::1", "::ffff:198.51.100.7", "64:ff9b::c633:6407"] {
            assert_eq!(verdict(address, &[]), Ok(()), "{address}");
        }
    }

    #[test]
    fn private_addresses_need_their_range() {
        for (address, range) in [
            ("127.0.0.1", "127.0.0.0/8"),
            ("10.1.2.3", "10.1.0.0/16"),
            ("172.31.255.255", "172.16.0.0/12"),
            ("192.168.0.1", "192.168.0.1/32"),
            ("100.64.0.1", "100.64.0.0/10"),
            ("169.254.128.1", "169.254.0.0/16"),
            ("::1", "::1/128"),
            ("fd12::1", "fd00::/8"),
            ("fe80::1", "fe80::/10"),
            ("::ffff:10.0.0.1", "10.0.0.0/8"),
            ("64:ff9b::7f00:1", "127.0.0.0/8"),
            ("2002:a00:1::", "10.0.0.0/8"),
        ] {
            assert_eq!(verdict(address, &["10.9.0.0/16"]), Err(Refusal::PrivateAddress), "{address}");
            assert_eq!(verdict(address, &[range]), Ok(()), "{address}");
        }
    }

    #[test]
    fn no_range_opens_metadata_or_the_unspecified_address() {
        let everything = ["0.0.0.0/0", "::/0"];
        for address in [
            "169.254.169.254",
            "169.254.170.2",
            "168.63.129.16",
            "fd00:ec2::254",
            "::ffff:a9fe:a9fe",
            "64:ff9b::a9fe:a9fe",
        ] {
            assert_eq!(verdict(address, &everything), Err(Refusal::MetadataAddress), "{address}");
        }
        for address in ["0.0.0.0", "::"] {
            assert_eq!(verdict(address, &everything), Err(Refusal::PrivateAddress), "{address}");
        }
    }
}
