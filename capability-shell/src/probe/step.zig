//! What the verbs share: a step's words, its outcome, and system calls that record their errno.

const std = @import("std");
const linux = std.os.linux;

/// The cause is in `outcome`.
pub const Error = error{Failed};
pub const Outcome = struct { length: usize, text: [4000]u8 };

pub const here: i32 = linux.AT.FDCWD;

pub var id: []const u8 = "";
/// The process that started the probe: in a sandbox, the shell.
pub var parent: linux.pid_t = 0;
/// Shared with the step's child, which may be killed or replaced at any moment.
pub var outcome: *Outcome = undefined;

pub const Words = struct {
    rest: ?[:0]u8,

    pub fn split(argument: [:0]u8) Words {
        return .{ .rest = argument };
    }

    pub fn next(words: *Words) ?[:0]const u8 {
        const rest = words.rest orelse return null;
        const end = std.mem.indexOfScalar(u8, rest, '\t') orelse {
            words.rest = null;
            return rest;
        };
        rest[end] = 0;
        words.rest = rest[end + 1 ..];
        return rest[0..end :0];
    }

    pub fn text(words: *Words) Error![:0]const u8 {
        return words.next() orelse fail("too few words");
    }

    pub fn number(words: *Words, comptime T: type) Error!T {
        return std.fmt.parseInt(T, try words.text(), 0) catch fail("not a number");
    }
};

pub fn report(comptime format: []const u8, arguments: anytype) void {
    outcome.length = (std.fmt.bufPrint(&outcome.text, format, arguments) catch &outcome.text).len;
}

pub fn fail(why: []const u8) Error {
    report("{s}", .{why});
    return error.Failed;
}

pub fn failWith(errno: linux.E) Error {
    report("E{s}", .{std.enums.tagName(linux.E, errno) orelse "UNKNOWN"});
    return error.Failed;
}

/// Prints a line about the current step, in one write.
pub fn say(text: []const u8) void {
    var buffer: [4096]u8 = undefined;
    const line = std.fmt.bufPrint(&buffer, "{s}\t{s}\n", .{ id, text }) catch return;
    _ = linux.write(1, line.ptr, line.len);
}

pub fn check(result: usize) Error!usize {
    const errno = linux.E.init(result);
    return if (errno == .SUCCESS) result else failWith(errno);
}

pub fn must(result: usize) Error!void {
    _ = try check(result);
}

pub fn succeeded(result: usize) bool {
    return linux.E.init(result) == .SUCCESS;
}

pub fn descriptor(result: usize) Error!i32 {
    return @intCast(try check(result));
}

pub fn open(path: [*:0]const u8, flags: linux.O) Error!i32 {
    return descriptor(linux.openat(here, path, flags, 0o755));
}

pub fn create(path: [*:0]const u8) Error!i32 {
    return open(path, .{ .ACCMODE = .RDWR, .CREAT = true, .EXCL = true });
}

pub fn fork() Error!linux.pid_t {
    return @intCast(try check(linux.fork()));
}

pub fn wait(child: linux.pid_t) Error!u32 {
    var status: u32 = 0;
    try must(linux.wait4(child, &status, 0, null));
    return status;
}

pub fn shared(comptime T: type) error{Failed}!*T {
    const access = linux.PROT.READ | linux.PROT.WRITE;
    const address = linux.mmap(null, @sizeOf(T), access, .{ .TYPE = .SHARED, .ANONYMOUS = true }, -1, 0);
    return if (succeeded(address)) @ptrFromInt(address) else error.Failed;
}

pub fn nowMs() u64 {
    var time: linux.timespec = undefined;
    _ = linux.clock_gettime(.MONOTONIC, &time);
    return @intCast(time.sec * 1000 + @divTrunc(time.nsec, std.time.ns_per_ms));
}

pub fn sleepMs(duration_ms: u32) void {
    _ = linux.nanosleep(&.{ .sec = duration_ms / 1000, .nsec = duration_ms % 1000 * std.time.ns_per_ms }, null);
}

/// A folder's entries, without `.` and `..`.
pub const Listing = struct {
    folder: i32,
    buffer: [2048]u8 align(8) = undefined,
    start: usize = 0,
    end: usize = 0,

    pub const Entry = struct { name: [:0]const u8, kind: u8 };

    pub fn next(listing: *Listing) ?Entry {
        for (0..3) |_| {
            if (listing.start == listing.end) {
                const length = linux.getdents64(listing.folder, &listing.buffer, listing.buffer.len);
                if (!succeeded(length) or length == 0) return null;
                listing.start = 0;
                listing.end = length;
            }
            const entry: *align(1) linux.dirent64 = @ptrCast(&listing.buffer[listing.start]);
            listing.start += entry.reclen;
            const name = std.mem.span(@as([*:0]u8, @ptrCast(&entry.name)));
            if (!std.mem.eql(u8, name, ".") and !std.mem.eql(u8, name, "..")) return .{ .name = name, .kind = entry.type };
        }
        return null;
    }
};

/// Whether a small file holds exactly this.
pub fn holds(folder: i32, path: [*:0]const u8, content: []const u8) bool {
    const file = linux.openat(folder, path, .{ .NONBLOCK = true }, 0);
    if (!succeeded(file)) return false;
    defer _ = linux.close(@intCast(file));
    var buffer: [256]u8 = undefined;
    const length = linux.read(@intCast(file), &buffer, buffer.len);
    return succeeded(length) and std.mem.eql(u8, buffer[0..length], content);
}

test "words are split at tabs only" {
    var argument = "a b\t\t0x10".*;
    var words = Words.split(&argument);
    try std.testing.expectEqualStrings("a b", words.next().?);
    try std.testing.expectEqualStrings("", words.next().?);
    try std.testing.expectEqual(16, try words.number(u8));
    try std.testing.expectEqual(null, words.next());
}
