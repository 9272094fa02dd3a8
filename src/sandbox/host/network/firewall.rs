//! The nftables rules on both ends of a lease's link. Either set alone lets only the proxy's port through.

use std::ffi::{CStr, CString};
use std::io;
use std::net::Ipv4Addr;

use controls::{Layer, without};
use netlink_packet_core::{DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REQUEST, NetlinkBuffer};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nftnl::expr::{InterfaceName, RejectionType, Verdict};
use nftnl::{Batch, Chain, ChainType, Hook, MsgType, Policy, ProtoFamily, Rule, Table, nft_expr};

use super::PROXY_PORT;
use super::lease::Lease;
use super::netlink::Netlink;

/// Before connection tracking and address translation, so that neither sees what is dropped.
const RAW_PRIORITY: i32 = -300;
const LOOPBACK_INDEX: u32 = 1;
const SANDBOX_TABLE: &CStr = c"sandbox";
const HEADER_BYTES: usize = 16;
const NFTA_TABLE_NAME: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
/// Only the socket that made such a table can change it. `flush ruleset` skips it, and it ends with that socket.
const NFT_TABLE_F_OWNER: u32 = 2;

/// The rules of one network namespace.
pub struct Firewall(Netlink);

#[derive(Clone, Copy)]
enum Flow {
    ToProxy,
    FromProxy,
}

impl Firewall {
    pub fn open() -> io::Result<Self> {
        Netlink::open(NETLINK_NETFILTER).map(Self)
    }

    /// Adds a table, named like `link`, that drops all on that link but the lease's traffic with the proxy.
    pub fn guard_host(&mut self, link: &str, lease: &Lease) -> io::Result<()> {
        let name = CString::new(link)?;
        let table = Table::new(&name, ProtoFamily::Inet);
        let mut batch = Batch::new();
        for (chain_name, hook, side, flow) in [
            (c"from-sandbox", Hook::PreRouting, nft_expr!(meta iifname), Flow::ToProxy),
            (c"to-sandbox", Hook::PostRouting, nft_expr!(meta oifname), Flow::FromProxy),
        ] {
            // The chain sees the packets of every link, so its policy cannot be the drop.
            let chain = base_chain(chain_name, &table, hook, Policy::Accept);
            batch.add(&chain, MsgType::Add);
            let on_link = || {
                let mut rule = Rule::new(&chain);
                rule.add_expr(&side);
                rule.add_expr(&nft_expr!(cmp == InterfaceName::Exact(name.clone())));
                rule
            };
            batch.add(&ending_in(Verdict::Accept, only_flow(on_link(), lease, flow)), MsgType::Add);
            batch.add(&ending_in(Verdict::Drop, on_link()), MsgType::Add);
        }
        self.create(&name, NFT_TABLE_F_OWNER, batch)
    }

    /// Drops all in this namespace but its loopback and the lease's traffic with the proxy.
    pub fn guard_sandbox(&mut self, lease: &Lease) -> io::Result<()> {
        let table = Table::new(SANDBOX_TABLE, ProtoFamily::Inet);
        let mut batch = Batch::new();
        for (chain_name, hook, side, flow) in [
            (c"input", Hook::In, nft_expr!(meta iif), Flow::FromProxy),
            (c"output", Hook::Out, nft_expr!(meta oif), Flow::ToProxy),
        ] {
            let chain = base_chain(chain_name, &table, hook, Policy::Drop);
            batch.add(&chain, MsgType::Add);
            let mut on_loopback = Rule::new(&chain);
            on_loopback.add_expr(&side);
            on_loopback.add_expr(&nft_expr!(cmp == LOOPBACK_INDEX));
            batch.add(&ending_in(Verdict::Accept, on_loopback), MsgType::Add);
            batch.add(&ending_in(Verdict::Accept, only_flow(Rule::new(&chain), lease, flow)), MsgType::Add);
            if hook == Hook::Out {
                // A dropped SYN would keep a program waiting for two minutes.
                let refuse = Verdict::Reject(RejectionType::TcpRst);
                batch.add(&ending_in(refuse, only_tcp(Rule::new(&chain))), MsgType::Add);
            }
        }
        self.create(SANDBOX_TABLE, 0, batch)
    }

    /// Removes what `guard_host` added, and sees that it is gone.
    pub fn release_host(&mut self, link: &str) -> io::Result<()> {
        let name = CString::new(link)?;
        let mut batch = Batch::new();
        batch.add(&Table::new(&name, ProtoFamily::Inet), MsgType::Del);
        self.0.exchange(&bytes_of(batch))?;
        match self.0.exchange(&table_message(libc::NFT_MSG_GETTABLE, 0, &name, None)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
            Ok(_) => Err(io::Error::other("the table is still there")),
        }
    }

    /// Makes the table and its `contents` in one transaction, which fails if the name is taken.
    fn create(&mut self, name: &CStr, table_flags: u32, contents: Batch) -> io::Result<()> {
        let mut bytes = bytes_of(if without(Layer::Firewall) { Batch::new() } else { contents });
        let after_begin = NetlinkBuffer::new(&bytes).length() as usize;
        let table = table_message(libc::NFT_MSG_NEWTABLE, NLM_F_CREATE | NLM_F_EXCL, name, Some(table_flags));
        bytes.splice(after_begin..after_begin, table);
        self.0.exchange(&bytes).map(drop)
    }
}

fn bytes_of(batch: Batch) -> Vec<u8> {
    batch.finalize().iter().collect::<Vec<_>>().concat()
}

/// `nftnl::Table` can set neither a table's flags nor `NLM_F_EXCL`, and cannot ask for one table.
fn table_message(kind: i32, request_flags: u16, name: &CStr, table_flags: Option<u32>) -> Vec<u8> {
    let mut attributes = vec![DefaultNla::new(NFTA_TABLE_NAME, name.to_bytes_with_nul().to_vec())];
    attributes.extend(table_flags.map(|flags| DefaultNla::new(NFTA_TABLE_FLAGS, flags.to_be_bytes().to_vec())));
    let family_and_version = [ProtoFamily::Inet as u8, 0, 0, 0];
    let mut bytes = [&[0; HEADER_BYTES][..], &family_and_version].concat();
    let start = bytes.len();
    bytes.resize(start + attributes.as_slice().buffer_len(), 0);
    attributes.as_slice().emit(&mut bytes[start..]);
    let length = bytes.len() as u32;
    let mut header = NetlinkBuffer::new(&mut bytes);
    header.set_length(length);
    header.set_message_type((libc::NFNL_SUBSYS_NFTABLES << 8 | kind) as u16);
    header.set_flags(NLM_F_REQUEST | NLM_F_ACK | request_flags);
    bytes
}

fn base_chain<'a>(name: &CStr, table: &'a Table, hook: Hook, policy: Policy) -> Chain<'a> {
    let mut chain = Chain::new(name, table);
    chain.set_type(ChainType::Filter);
    chain.set_hook(hook, RAW_PRIORITY);
    chain.set_policy(policy);
    chain
}

fn only_tcp(mut rule: Rule<'_>) -> Rule<'_> {
    rule.add_expr(&nft_expr!(meta l4proto));
    rule.add_expr(&nft_expr!(cmp == libc::IPPROTO_TCP as u8));
    rule
}

fn only_flow<'a>(mut rule: Rule<'a>, lease: &Lease, flow: Flow) -> Rule<'a> {
    let (source, destination, proxy_port): (Ipv4Addr, Ipv4Addr, _) = match flow {
        Flow::ToProxy => (lease.sandbox(), lease.host(), nft_expr!(payload tcp dport)),
        Flow::FromProxy => (lease.host(), lease.sandbox(), nft_expr!(payload tcp sport)),
    };
    rule.add_expr(&nft_expr!(meta nfproto));
    rule.add_expr(&nft_expr!(cmp == libc::NFPROTO_IPV4 as u8));
    rule.add_expr(&nft_expr!(payload ipv4 saddr));
    rule.add_expr(&nft_expr!(cmp == source));
    rule.add_expr(&nft_expr!(payload ipv4 daddr));
    rule.add_expr(&nft_expr!(cmp == destination));
    let mut rule = only_tcp(rule);
    rule.add_expr(&proxy_port);
    rule.add_expr(&nft_expr!(cmp == PROXY_PORT.to_be()));
    rule
}

fn ending_in(verdict: Verdict, mut rule: Rule<'_>) -> Rule<'_> {
    rule.add_expr(&verdict);
    rule
}
