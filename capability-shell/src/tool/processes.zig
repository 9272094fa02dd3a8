//! Tells the processes that a call started from those that were there before it.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");
const tree = @import("tree.zig");

const Pids = std.AutoArrayHashMapUnmanaged(i32, void);

var older: Pids = .empty;

fn list(pids: *Pids) void {
    pids.clearRetainingCapacity();
    var walk: tree.Walk = .init("");
    walk.mustEnter(system.cwd, "/proc");
    while (walk.next()) |step| system.allocated(pids.put(system.heap, std.fmt.parseInt(i32, step.name, 10) catch continue, {}));
}

pub fn noteExisting() void {
    list(&older);
}

/// Kills what began since then under the worker, or was orphaned to this process. The children of an older background
/// job are that job's. Says whether there was any.
pub fn killNewer(worker: i32) bool {
    var all: Pids = .empty;
    defer all.deinit(system.heap);
    list(&all);
    var parents: std.AutoArrayHashMapUnmanaged(i32, i32) = .empty;
    defer parents.deinit(system.heap);
    for (all.keys()) |pid| {
        if (!older.contains(pid) and pid != worker) system.allocated(parents.put(system.heap, pid, parentOf(pid) orelse continue));
    }
    var found = false;
    for (parents.keys()) |pid| {
        var ancestor = pid;
        for (0..parents.count()) |_| ancestor = parents.get(ancestor) orelse break;
        if (ancestor != worker and ancestor != linux.getpid()) continue;
        _ = linux.kill(pid, linux.SIG.KILL);
        found = true;
    }
    return found;
}

fn parentOf(pid: i32) ?i32 {
    var buffer: [256]u8 = undefined;
    const file = linux.openat(system.cwd, std.fmt.bufPrintZ(&buffer, "/proc/{d}/stat", .{pid}) catch unreachable, .{}, 0);
    if (!system.ok(file)) return null;
    defer system.close(@intCast(file));
    const length = linux.read(@intCast(file), &buffer, buffer.len);
    return if (system.ok(length)) parseParent(buffer[0..length]) else null;
}

/// Null for a process that has ended. Its name, in brackets, may hold anything.
fn parseParent(stat: []const u8) ?i32 {
    var fields = std.mem.tokenizeScalar(u8, stat[(std.mem.lastIndexOfScalar(u8, stat, ')') orelse return null) + 1 ..], ' ');
    if (std.mem.eql(u8, fields.next() orelse return null, "Z")) return null;
    return std.fmt.parseInt(i32, fields.next() orelse return null, 10) catch null;
}

test "a process's name cannot pass for its parent" {
    try std.testing.expectEqual(7, parseParent("9 (a) S 1 (b) S 7 9 9"));
    try std.testing.expectEqual(null, parseParent("9 (a) Z 7 9 9"));
    try std.testing.expectEqual(null, parseParent("9 (a"));
}
