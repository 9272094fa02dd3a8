//! What the supervisor and the proxy say to each other: JSON lines, on one connection for each operation.
//!
//! The supervisor sends a [`Hello`], with the listener attached, and the proxy answers `Ready`. Records follow
//! while the operation runs. When the supervisor closes its side, the proxy sends the last ones and `Done`.

use std::net::Ipv4Addr;

use ipnet::IpNet;
use protocol::wire::{Digest, EgressRecord};
use serde::{Deserialize, Serialize};

use super::Rule;

pub const VERSION: u32 = 1;
/// Of an operation's allowed records, and as many of its refused ones, so that neither can crowd out the other.
pub const RECORDS_MAX: usize = 256;
/// The `host` of a record that stands for no single one.
pub const ANY_HOST: &str = "*";

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    /// Without one, the supervisor only asks whether the proxy answers.
    pub grant: Option<Grant>,
}

/// What one sandbox may reach.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Grant {
    /// The only address that may use the listener.
    pub client: Ipv4Addr,
    pub egress: Vec<Rule>,
    pub private_ranges: Vec<IpNet>,
}

impl Grant {
    /// The evidence's `configHash`.
    pub fn config_hash(&self) -> Digest {
        Digest::of_json(&serde_json::json!({"egress": self.egress, "privateRanges": self.private_ranges}))
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Report {
    Ready,
    Refused(String),
    /// The record at this place in the list, which is new or has higher counts than before.
    Record(usize, EgressRecord),
    Done,
}

pub fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("these messages have only string keys");
    line.push(b'\n');
    line
}
