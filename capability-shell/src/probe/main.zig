//! The battery's probe. It makes attempts with ordinary system calls and says how each ended. It judges
//! nothing: `sandbox-supervisor selftest` chooses the attempts, their decoys and their bounds.
//!
//! Each argument is one step, `ID<tab>VERB<tab>WORD...`, and runs in a child of its own. The probe prints
//! `ID<tab>started`, then `ID<tab>OUTCOME`: `ok`, an errno, a signal, `exit N`, or what the verb measured.

const std = @import("std");
const linux = std.os.linux;
const step = @import("step.zig");

/// A verb is a public function of one of these.
const families = .{
    @import("files.zig"),
    @import("network.zig"),
    @import("processes.zig"),
    @import("resources.zig"),
};

pub const std_options: std.Options = .{ .enable_segfault_handler = false };
pub const panic = std.debug.simple_panic;

const core_dumped = 0x80;

pub fn main() u8 {
    step.outcome = step.shared(step.Outcome) catch return 2;
    step.parent = linux.getppid();
    for (std.os.argv[1..]) |argument| {
        var words = step.Words.split(std.mem.span(argument));
        step.id = words.text() catch return 2;
        const verb = words.text() catch return 2;
        if (std.mem.eql(u8, verb, "exit")) return words.number(u8) catch 2;
        if (std.mem.eql(u8, verb, "adopt")) {
            if (adopt() catch return 2) |code| return code;
            continue;
        }
        step.say("started");
        step.outcome.length = 0;
        runApart(verb, &words) catch {};
        step.say(step.outcome.text[0..step.outcome.length]);
    }
    return 0;
}

fn runApart(verb: []const u8, words: *step.Words) step.Error!void {
    const child = try step.fork();
    if (child == 0) {
        run(verb, words) catch {};
        linux.exit_group(0);
    }
    const status = try step.wait(child);
    if (step.outcome.length != 0) return;
    if (linux.W.IFSIGNALED(status)) {
        step.report("signal {d}{s}", .{ linux.W.TERMSIG(status), if (status & core_dumped != 0) ", dumped" else "" });
    } else if (linux.W.EXITSTATUS(status) != 0) {
        step.report("exit {d}", .{linux.W.EXITSTATUS(status)});
    } else {
        step.report("ok", .{});
    }
}

fn run(verb: []const u8, words: *step.Words) step.Error!void {
    inline for (families) |family| {
        inline for (@typeInfo(family).@"struct".decls) |declaration| {
            if (std.mem.eql(u8, verb, declaration.name)) return @field(family, declaration.name)(words);
        }
    }
    return step.fail("unknown verb");
}

/// Without a sandbox there is no shell to aim at, so this process stands in for one, with a descriptor
/// to inherit, and a child takes the remaining steps. Only the stand-in gets an exit code back.
fn adopt() step.Error!?u8 {
    _ = try step.open("/dev/null", .{ .ACCMODE = .WRONLY });
    step.parent = linux.getpid();
    const child = try step.fork();
    return if (child == 0) null else linux.W.EXITSTATUS(try step.wait(child));
}

test {
    _ = step;
}
