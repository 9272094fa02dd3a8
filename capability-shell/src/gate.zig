//! The socket to the supervisor. `src/sandbox/gate.rs` is its other end.

const std = @import("std");
const linux = std.os.linux;

pub const fd: i32 = 3;
pub const packet_max_bytes = 64 * 1024;

/// The first four bytes of each packet from the supervisor.
pub const Order = enum(u32) { confine = 0x534e_4301, limit_stack = 0x534e_4302, go = 0x534e_4303, expose = 0x534e_4304, signal = 0x534e_4305, kill = 0x534e_4306, _ };

pub const Event = enum(u32) { hello = 1, ready = 2, confined = 3, exited = 4, failed = 5, outlived = 6, started = 7, gone = 8 };

/// What went wrong in a `failed` report.
pub const Stage = enum(u32) { none = 0, landlock = 1, request = 2, spawn = 3, cwd = 4, exec = 5, file = 6 };

/// What a command's processes have used.
pub const Account = extern struct {
    user_us: u64 = 0,
    system_us: u64 = 0,
    max_rss_bytes: u64 = 0,

    pub fn add(account: *Account, usage: linux.rusage) void {
        account.user_us += @intCast(usage.utime.sec * std.time.us_per_s + usage.utime.usec);
        account.system_us += @intCast(usage.stime.sec * std.time.us_per_s + usage.stime.usec);
        account.max_rss_bytes = @max(account.max_rss_bytes, @as(u64, @intCast(usage.maxrss)) * 1024);
    }
};

pub const Report = extern struct { event: Event, stage: Stage = .none, value: u32 = 0, command: u32, account: Account = .{} };

/// The number of the live command that this process reports on. It is 0 in pid 1.
pub var command: u32 = 0;

pub const Packet = struct {
    bytes: []u8,
    descriptors: [descriptors_max]?i32,

    pub fn order(packet: Packet) Order {
        if (packet.bytes.len < @sizeOf(Order)) quit();
        return @enumFromInt(std.mem.bytesToValue(u32, packet.bytes[0..4]));
    }
};

/// GO brings the three standard streams and a Landlock ruleset.
const descriptors_max = 4;
const Descriptors = extern struct { len: usize, level: i32, type: i32, fds: [descriptors_max]i32 };
const scm_rights = 1;

/// Anything but an explicit order ends the sandbox, end-of-file above all.
pub fn quit() noreturn {
    linux.exit_group(125);
}

pub fn receive(buffer: []u8) Packet {
    var parts = [_]std.posix.iovec{.{ .base = buffer.ptr, .len = buffer.len }};
    var control = std.mem.zeroes(Descriptors);
    var message: linux.msghdr = .{
        .name = null,
        .namelen = 0,
        .iov = &parts,
        .iovlen = parts.len,
        .control = &control,
        .controllen = @sizeOf(Descriptors),
        .flags = 0,
    };
    const count = linux.recvmsg(fd, &message, linux.MSG.CMSG_CLOEXEC);
    if (linux.E.init(count) != .SUCCESS or count == 0) quit();
    if (message.flags & (linux.MSG.TRUNC | linux.MSG.CTRUNC) != 0) quit();
    var packet: Packet = .{ .bytes = buffer[0..count], .descriptors = @splat(null) };
    if (message.controllen > 0 and control.level == linux.SOL.SOCKET and control.type == scm_rights) {
        const received = (control.len - @offsetOf(Descriptors, "fds")) / @sizeOf(i32);
        for (packet.descriptors[0..received], control.fds[0..received]) |*slot, descriptor| slot.* = descriptor;
    }
    return packet;
}

pub fn report(event: Event, value: u32) void {
    send(.{ .event = event, .value = value, .command = command });
}

pub fn send(message: Report) void {
    if (linux.write(fd, std.mem.asBytes(&message), @sizeOf(Report)) != @sizeOf(Report)) quit();
}

pub fn fail(stage: Stage, errno: linux.E) noreturn {
    send(.{ .event = .failed, .stage = stage, .value = @intFromEnum(errno), .command = command });
    quit();
}

/// Returns a system call's result, or reports its failure and ends the process.
pub fn must(stage: Stage, result: usize) usize {
    const errno = linux.E.init(result);
    return if (errno == .SUCCESS) result else fail(stage, errno);
}

/// Enters the Landlock domain of `ruleset`, and says whether there was one.
pub fn confine(ruleset: ?i32) bool {
    const descriptor = ruleset orelse return false;
    _ = must(.landlock, linux.syscall2(.landlock_restrict_self, @intCast(descriptor), 0));
    _ = linux.close(descriptor);
    return true;
}

pub fn closeOnExec(descriptor: i32) void {
    _ = must(.spawn, linux.fcntl(descriptor, linux.F.SETFD, linux.FD_CLOEXEC));
}

test "a report has no padding" {
    try std.testing.expectEqual(40, @sizeOf(Report));
}
