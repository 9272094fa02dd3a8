//! Starts the payload in its own Landlock domain, and reaps until it has ended.

const std = @import("std");
const linux = std.os.linux;
const files = @import("files.zig");
const gate = @import("gate.zig");
const Request = @import("request.zig").Request;

var child_stack: [32 * 1024]u8 align(16) = undefined;

/// Starts `argv`, and returns its pid once it has executed or failed.
pub fn spawn(request: *const Request) usize {
    // The child borrows this memory until it executes, which spares copying the address space.
    const flags = linux.CLONE.VM | linux.CLONE.VFORK | linux.SIG.CHLD;
    const stack_top = @intFromPtr(&child_stack) + child_stack.len;
    return gate.must(.spawn, linux.clone(becomeProgram, stack_top, flags, @intFromPtr(request), null, 0, null));
}

fn becomeProgram(address: usize) callconv(.c) u8 {
    const request: *const Request = @ptrFromInt(address);
    enterDomain(request);
    const name = std.mem.span(request.argv[0].?);
    gate.fail(.exec, if (std.mem.indexOfScalar(u8, name, '/') == null) search(request, name) else execute(request, name));
}

fn execute(request: *const Request, path: [*:0]const u8) linux.E {
    return linux.E.init(linux.execve(path, @ptrCast(request.argv.ptr), @ptrCast(request.envp.ptr)));
}

/// Tries each folder of PATH. As in `execvp`, a refusal counts only if no later folder has the program.
fn search(request: *const Request, name: []const u8) linux.E {
    var folders = std.mem.tokenizeScalar(u8, request.variable("PATH=") orelse "", ':');
    var worst: linux.E = .NOENT;
    var buffer: [linux.PATH_MAX]u8 = undefined;
    while (folders.next()) |folder| {
        if (name.len == 0) break;
        switch (execute(request, std.fmt.bufPrintZ(&buffer, "{s}/{s}", .{ folder, name }) catch return .NAMETOOLONG)) {
            .NOENT, .NOTDIR => {},
            .ACCES => worst = .ACCES,
            else => |errno| return errno,
        }
    }
    return worst;
}

/// Turns a child of the shell into the payload's process. Its report is the last one that counts as evidence.
pub fn enterDomain(request: *const Request) void {
    const is_live = request.command != 0;
    // A live sandbox's commands all inherit one domain, so that they can signal each other.
    if (!is_live) gate.report(.confined, @intFromBool(gate.confine(request.ruleset)));
    if (is_live) _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigemptyset(), null);
    // In group 1, signalling one's own group would mean signalling every process but oneself.
    _ = if (is_live or request.flags.terminal) linux.syscall0(.setsid) else linux.setpgid(0, 0);
    if (request.flags.terminal) _ = gate.must(.spawn, linux.ioctl(0, linux.T.IOCSCTTY, 0));
    _ = linux.setrlimit(.RSS, &.{ .cur = request.resident_bytes, .max = linux.RLIM.INFINITY });
    _ = files.enter(request.home);
    _ = gate.must(.cwd, if (request.flags.cwd_exists) linux.chdir(request.cwd) else files.enter(request.cwd));
}

pub const all_children = 0x4000_0000;

/// As pid 1 the shell also inherits every orphan. The supervisor's deadline bounds this loop.
pub fn reapUntil(main_pid: usize) u32 {
    while (true) {
        var status: u32 = 0;
        const pid = linux.wait4(-1, &status, all_children, null);
        if (linux.E.init(pid) == .INTR) continue;
        if (gate.must(.spawn, pid) == main_pid) return status;
    }
}

/// Returns the program's `status` once all that it left behind has ended. If anything still runs, the supervisor
/// hears of it first, and decides how long this may take.
pub fn awaitChildren(status: u32) u32 {
    var flags: u32 = all_children | linux.W.NOHANG;
    while (true) {
        var ignored: u32 = 0;
        const pid = linux.wait4(-1, &ignored, flags, null);
        if (linux.E.init(pid) == .CHILD) return status;
        if (pid != 0) continue;
        // From now on, the end of a stream means that no child holds it.
        for (0..3) |stream| _ = linux.close(@intCast(stream));
        gate.report(.outlived, status);
        flags = all_children;
    }
}
