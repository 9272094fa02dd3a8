//! /.sandbox/tool: what clients do in a sandbox besides running programs. It is a payload like any other.

const std = @import("std");
const environment = @import("environment.zig");
const system = @import("system.zig");

pub const std_options: std.Options = .{ .keep_sigpipe = true, .enable_segfault_handler = false };
pub const panic = std.debug.no_panic;

pub fn main() void {
    if (std.os.argv.len < 3 or !std.mem.eql(u8, std.mem.span(std.os.argv[1]), "env")) system.fail(.INVAL, "tool");
    environment.run(std.os.argv[2..]);
}
