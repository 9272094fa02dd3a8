//! `connect`: joins stdin and stdout to a port on the sandbox's loopback, until the server ends its side.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");

var buffers: [2][64 * 1024]u8 = undefined;

/// One direction. It waits to read or to write, so that neither holds up the other direction.
const Flow = struct {
    from: i32,
    to: i32,
    buffer: []u8,
    pending: []const u8 = "",
    ended: bool = false,

    fn awaited(flow: Flow) linux.pollfd {
        if (flow.pending.len > 0) return .{ .fd = flow.to, .events = linux.POLL.OUT, .revents = 0 };
        return .{ .fd = if (flow.ended) -1 else flow.from, .events = linux.POLL.IN, .revents = 0 };
    }

    fn advance(flow: *Flow) system.E {
        if (flow.pending.len == 0) {
            const count = linux.read(flow.from, flow.buffer.ptr, flow.buffer.len);
            if (!system.ok(count)) return problem(count);
            flow.pending = flow.buffer[0..count];
            flow.ended = count == 0;
            if (flow.ended) return .SUCCESS;
        }
        const count = linux.write(flow.to, flow.pending.ptr, flow.pending.len);
        if (system.ok(count)) flow.pending = flow.pending[count..];
        return problem(count);
    }

    fn problem(result: usize) system.E {
        return if (system.E.init(result) == .AGAIN) .SUCCESS else .init(result);
    }
};

fn dial(address: std.net.Address) usize {
    const socket = linux.socket(address.any.family, linux.SOCK.STREAM, 0);
    if (!system.ok(socket)) return socket;
    const result = linux.connect(@intCast(socket), &address.any, address.getOsSockLen());
    return if (system.ok(result)) socket else result;
}

pub fn run(port: u16) void {
    const subject = system.print("port {d}", .{port});
    var dialled = dial(.initIp4(.{ 127, 0, 0, 1 }, port));
    if (!system.ok(dialled)) {
        // A server that listens on "localhost" may have chosen IPv6.
        const second = dial(.initIp6(.{0} ** 15 ++ .{1}, port, 0, 0));
        if (system.ok(second)) dialled = second;
    }
    const socket = system.descriptor(dialled, subject);
    _ = linux.setsockopt(socket, linux.IPPROTO.TCP, linux.TCP.NODELAY, std.mem.asBytes(&@as(i32, 1)), @sizeOf(i32));
    _ = system.blockSignals(&.{linux.SIG.PIPE});
    system.write(2, "connected\n", subject);
    for ([_]i32{ 1, socket }) |file| system.neverBlock(file);

    var inward: Flow = .{ .from = 0, .to = socket, .buffer = &buffers[0] };
    var outward: Flow = .{ .from = socket, .to = 1, .buffer = &buffers[1] };
    while (!outward.ended) {
        var watched = [_]linux.pollfd{ inward.awaited(), outward.awaited() };
        _ = linux.ppoll(&watched, watched.len, null, null);
        if (watched[0].revents != 0) {
            // A server that has stopped reading may still have an answer on its way.
            if (inward.advance() != .SUCCESS) inward.pending, inward.ended = .{ "", true };
            if (inward.ended) _ = linux.shutdown(socket, linux.SHUT.WR);
        }
        const errno = if (watched[1].revents != 0) outward.advance() else .SUCCESS;
        if (errno != .SUCCESS) system.fail(errno, subject);
    }
}
