//! sandbox-init: applies the Landlock ruleset that it is handed, and becomes the capability shell.

const std = @import("std");
const linux = std.os.linux;
const gate = @import("gate.zig");

pub const std_options: std.Options = .{ .keep_sigpipe = true, .enable_segfault_handler = false };
pub const panic = std.debug.no_panic;

/// Both programs arrive as sealed memory files, so neither has a path in the sandbox.
const own_image_fd = 4;
const shell_image_fd = 5;

pub fn main() noreturn {
    // The ruleset names mounts that exist only now, so the supervisor builds it after this.
    gate.report(.hello, 0);
    var buffer: [@sizeOf(gate.Order)]u8 = undefined;
    const packet = gate.receive(&buffer);
    if (packet.order() != .confine) gate.quit();
    const applied = gate.confine(packet.descriptors[0]);

    gate.closeOnExec(own_image_fd);
    gate.closeOnExec(shell_image_fd);
    const argv = [_:null]?[*:0]const u8{ "capability-shell", if (applied) "--confined" else null };
    const envp = [_:null]?[*:0]const u8{};
    const result = linux.syscall5(.execveat, shell_image_fd, @intFromPtr(""), @intFromPtr(&argv), @intFromPtr(&envp), linux.AT.EMPTY_PATH);
    gate.fail(.spawn, linux.E.init(result));
}

test {
    _ = gate;
}
