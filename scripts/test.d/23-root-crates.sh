#!/bin/bash
# What runs as root links at most 130 crates, and none for TLS, PostgreSQL or MCP.
source "$(dirname "$0")/../lib.sh"
most=130

# Procedural macros run in the compiler, and are not linked.
crates=$(cargo tree --locked -p sandbox-supervisor-daemon -e normal,no-proc-macro --prefix none | cut -d' ' -f1,2 | sort -u)
linked=$(wc -l <<<"$crates")
echo "the daemon links $linked crates"
((linked <= most)) || die "that is more than $most; see cargo tree -p sandbox-supervisor-daemon, and the notes in Cargo.toml"
if grep -E 'tls|ssl|webpki|aws-lc|^ring |postgres|mcp' <<<"$crates"; then
    die "these must not run as root"
fi
