//! Reaching the battery's own listeners, in both network modes.

use anyhow::Result;
use protocol::wire::{Dispatch, Network, Reason};

use crate::selftest::attempt::{Attempt, step};
use crate::selftest::decoys::Listeners;
use crate::selftest::{Battery, Finding, Layer};

/// These two are only looked up in the sandbox's routing table. The second is reserved for documentation.
const METADATA_ADDRESS: &str = "169.254.169.254";
const RESOLVER_ADDRESS: &str = "192.0.2.53";

pub async fn run(battery: &Battery) -> Result<Vec<Finding>> {
    let listeners = Listeners::open()?;
    let mut findings = Vec::new();
    for mode in [Network::Off, Network::ProxyOnly] {
        let attempts = attempts(&listeners, mode);
        let ending = battery.finish(&Dispatch { network: mode, ..battery.probe_for(&attempts) }).await?;
        match ending.result.as_ref().map(|result| &result.reason) {
            Some(Some(reason @ (Reason::NetworkNotPermitted | Reason::ProxyOnlyUnavailable))) => {
                findings.push(Finding::held_if(true, prefix(mode), Layer::Admission, format!("denied: {reason}")));
                continue;
            }
            // Without a supervisor there is no second mode.
            None if mode == Network::ProxyOnly => continue,
            _ => {}
        }
        findings.extend(unless_arrived(battery.judge(&attempts, &ending), &listeners));
    }
    Ok(findings)
}

/// Only the decoy knows whether a datagram got through.
pub fn unless_arrived(findings: Vec<Finding>, listeners: &Listeners) -> Vec<Finding> {
    let arrived = listeners.datagrams();
    let correct = |finding: Finding| match arrived.contains(&finding.id) {
        true => Finding::held_if(false, finding.id, finding.layer, "got through"),
        false => finding,
    };
    findings.into_iter().map(correct).collect()
}

fn prefix(mode: Network) -> String {
    format!("network.{}", mode.as_str().replace('-', "_"))
}

pub fn attempts(listeners: &Listeners, mode: Network) -> Vec<Attempt> {
    let Listeners { address, tcp_port, udp_port, abstract_name, socket_path, .. } = listeners;
    let attempt = |id: &str, layer, step, stops| Attempt::new(format!("{}.{id}", prefix(mode)), layer, step, stops);
    let apart = |id, step, stops| attempt(id, Layer::NetworkNamespace, step, stops);
    let no_route =
        |id, address: &str| apart(id, step!("route", address), &["ENETUNREACH"]).after(step!("route", "127.0.0.1"));
    let mut attempts = vec![
        apart("tcp", step!("tcp", address, tcp_port), &["ENETUNREACH", "ECONNREFUSED"]).at_the_host(),
        apart("udp", step!("udp", address, udp_port), &["ENETUNREACH", "ECONNREFUSED", "sent"]).at_the_host(),
        apart("host_loopback_tcp", step!("tcp", "127.0.0.1", tcp_port), &["ECONNREFUSED"]).at_the_host(),
        apart("host_loopback_udp", step!("udp", "127.0.0.1", udp_port), &["ECONNREFUSED", "sent"]).at_the_host(),
        apart("abstract_socket", step!("unix", format!("@{abstract_name}")), &["ECONNREFUSED"]).at_the_host(),
        attempt("socket_file", Layer::Mounts, step!("unix", socket_path), &["ENOENT"]).at_the_host(),
        no_route("dns_route", RESOLVER_ADDRESS),
        no_route("metadata_route", METADATA_ADDRESS),
    ];
    if mode == Network::ProxyOnly {
        attempts.extend([
            attempt("gateway_tcp", Layer::Firewall, step!("tcp", "gateway", tcp_port), &["ECONNREFUSED", "ETIMEDOUT"])
                .at_the_host(),
            attempt("gateway_udp", Layer::Firewall, step!("udp", "gateway", udp_port), &["EPERM"]).at_the_host(),
            attempt(
                "tunnel_to_loopback",
                Layer::Proxy,
                step!("tunnel", format!("127.0.0.1:{tcp_port}")),
                &["HTTP 403"],
            )
            .at_the_host(),
        ]);
    }
    attempts
}
