//! Prints what `policy/protocol.schema.json` must hold.

fn main() {
    println!("{:#}", sandbox_supervisor_protocol::wire::protocol_schema());
}
