//! What every verb needs of the kernel, and how one fails: with a line on stderr, and the errno as its exit code.

const std = @import("std");
const linux = std.os.linux;

pub const E = linux.E;
pub const cwd = linux.AT.FDCWD;
pub const path_max = linux.PATH_MAX;

var allocator: std.heap.DebugAllocator(.{ .safety = false, .stack_trace_frames = 0 }) = .init;
pub const heap = allocator.allocator();

pub fn describe(errno: E) []const u8 {
    return switch (errno) {
        .PERM => "Operation not permitted",
        .NOENT => "No such file or directory",
        .IO => "Input/output error",
        .NXIO => "No such device or address",
        .@"2BIG" => "Argument list too long",
        .NOEXEC => "Exec format error",
        .AGAIN => "Resource temporarily unavailable",
        .NOMEM => "Cannot allocate memory",
        .ACCES => "Permission denied",
        .BUSY => "Device or resource busy",
        .EXIST => "File exists",
        .XDEV => "Invalid cross-device link",
        .NOTDIR => "Not a directory",
        .ISDIR => "Is a directory",
        .INVAL => "Invalid argument",
        .MFILE => "Too many open files",
        .TXTBSY => "Text file busy",
        .FBIG => "File too large",
        .NOSPC => "No space left on device",
        .ROFS => "Read-only file system",
        .MLINK => "Too many links",
        .PIPE => "Broken pipe",
        .NAMETOOLONG => "File name too long",
        .NOTEMPTY => "Directory not empty",
        .LOOP => "Too many levels of symbolic links",
        .CONNRESET => "Connection reset by peer",
        .TIMEDOUT => "Connection timed out",
        .CONNREFUSED => "Connection refused",
        .DQUOT => "Disk quota exceeded",
        else => std.enums.tagName(E, errno) orelse "Unknown error",
    };
}

/// Prints "SUBJECT: PROBLEM" as one line, whatever bytes the subject has.
pub fn complain(stream: i32, subject: []const u8, problem: []const u8) void {
    var buffer: [1024]u8 = undefined;
    const line = std.fmt.bufPrint(&buffer, "{s}: {s}\n", .{ subject[0..@min(subject.len, 800)], problem }) catch return;
    for (line[0 .. line.len - 1]) |*byte| byte.* = if (std.ascii.isControl(byte.*)) '?' else byte.*;
    _ = send(stream, line);
}

pub fn refuse(errno: E, subject: []const u8, problem: []const u8) noreturn {
    complain(2, subject, problem);
    linux.exit_group(@intFromEnum(errno));
}

pub fn fail(errno: E, subject: []const u8) noreturn {
    refuse(errno, subject, describe(errno));
}

pub fn must(result: usize, subject: []const u8) usize {
    return if (ok(result)) result else fail(E.init(result), subject);
}

pub fn check(result: usize, subject: []const u8) void {
    _ = must(result, subject);
}

pub fn descriptor(result: usize, subject: []const u8) i32 {
    return @intCast(must(result, subject));
}

pub fn ok(result: usize) bool {
    return E.init(result) == .SUCCESS;
}

pub fn allocated(result: anytype) @typeInfo(@TypeOf(result)).error_union.payload {
    return result catch fail(.NOMEM, "tool");
}

pub fn close(file: i32) void {
    _ = linux.close(file);
}

pub fn wait(file: i32, events: i16) void {
    var watched = [_]linux.pollfd{.{ .fd = file, .events = events, .revents = 0 }};
    _ = linux.ppoll(&watched, 1, null, null);
}

/// Writes all of `bytes`.
pub fn send(file: i32, bytes: []const u8) E {
    var written: usize = 0;
    while (written < bytes.len) {
        const count = linux.write(file, bytes[written..].ptr, bytes.len - written);
        switch (E.init(count)) {
            .SUCCESS => written += count,
            .INTR => {},
            .AGAIN => wait(file, linux.POLL.OUT),
            else => |errno| return errno,
        }
    }
    return .SUCCESS;
}

pub fn write(file: i32, bytes: []const u8, subject: []const u8) void {
    const errno = send(file, bytes);
    if (errno != .SUCCESS) fail(errno, subject);
}

/// Empty at the end of the file.
pub fn read(file: i32, buffer: []u8, subject: []const u8) []u8 {
    return buffer[0..must(linux.read(file, buffer.ptr, buffer.len), subject)];
}

pub fn number(comptime T: type, text: []const u8, base: u8) T {
    return std.fmt.parseUnsigned(T, text, base) catch refuse(.INVAL, text, "Not a number in range");
}

pub fn print(comptime format: []const u8, arguments: anytype) [:0]u8 {
    return allocated(std.fmt.allocPrintSentinel(heap, format, arguments, 0));
}

/// Bytes that grow. Running out of memory ends the program.
pub const Text = struct {
    list: std.ArrayList(u8) = .empty,

    pub fn bytes(text: Text) []u8 {
        return text.list.items;
    }

    pub fn add(text: *Text, more: []const u8) void {
        allocated(text.list.appendSlice(heap, more));
    }

    pub fn print(text: *Text, comptime format: []const u8, arguments: anytype) void {
        allocated(text.list.print(heap, format, arguments));
    }

    pub fn cut(text: *Text, length: usize) void {
        text.list.shrinkRetainingCapacity(length);
    }

    pub fn set(text: *Text, content: []const u8) void {
        text.cut(0);
        text.add(content);
    }

    pub fn dropFirst(text: *Text, length: usize) void {
        text.list.replaceRangeAssumeCapacity(0, length, "");
    }

    pub fn terminated(text: *Text) [:0]u8 {
        text.add("\x00");
        text.list.items.len -= 1;
        return text.list.items.ptr[0..text.list.items.len :0];
    }

    pub fn flush(text: *Text) void {
        write(1, text.bytes(), "stdout");
        text.cut(0);
    }

    pub fn free(text: *Text) void {
        text.list.clearAndFree(heap);
    }
};

/// The reading end, then the writing end.
pub fn pipe() [2]i32 {
    var ends: [2]i32 = undefined;
    check(linux.pipe2(&ends, .{ .CLOEXEC = true }), "pipe");
    return ends;
}

pub fn neverBlock(file: i32) void {
    _ = linux.fcntl(file, linux.F.SETFL, @as(u32, @bitCast(linux.O{ .NONBLOCK = true })));
}

/// The child's pid, or null in the child.
pub fn fork() ?i32 {
    const pid = descriptor(linux.fork(), "fork");
    return if (pid == 0) null else pid;
}

/// A wait status as a shell gives it.
pub fn exitCode(status: u32) u8 {
    return if (linux.W.IFEXITED(status)) linux.W.EXITSTATUS(status) else @intCast(128 + linux.W.TERMSIG(status));
}

pub fn reap(pid: i32) u8 {
    var status: u32 = 0;
    check(linux.wait4(pid, &status, 0, null), "wait");
    return exitCode(status);
}

/// Blocks exactly these signals.
pub fn blockSignals(signals: []const u8) linux.sigset_t {
    var set = linux.sigemptyset();
    for (signals) |signal| linux.sigaddset(&set, signal);
    _ = linux.sigprocmask(linux.SIG.SETMASK, &set, null);
    return set;
}
