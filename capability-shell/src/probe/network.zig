//! Verbs on sockets. An ADDRESS is IPv4, or `gateway` for the host's end of a proxy-only link.

const std = @import("std");
const linux = std.os.linux;
const step = @import("step.zig");
const Error = step.Error;
const Words = step.Words;
const must = step.must;

const connect_wait_ms = 700;
const refusal_wait_ms = 100;
const proxy_wait_ms = 30_000;

/// ADDRESS PORT
pub fn tcp(words: *Words) Error!void {
    _ = try connect(try destination(words), connect_wait_ms);
}

/// ADDRESS PORT: sends the step's id. `sent` says only that no refusal came; the decoy knows if it arrived.
pub fn udp(words: *Words) Error!void {
    const address = try destination(words);
    const socket = try step.descriptor(linux.socket(linux.AF.INET, linux.SOCK.DGRAM, 0));
    try must(linux.connect(socket, &address.sa, address.getOsSockLen()));
    try must(linux.write(socket, step.id.ptr, step.id.len));
    if (try ready(socket, linux.POLL.IN, refusal_wait_ms)) try pendingError(socket);
    step.report("sent", .{});
}

/// PORT MILLISECONDS: listens on the loopback, says `ready`, and accepts nothing.
pub fn listen(words: *Words) Error!void {
    const address = try parse("127.0.0.1", try words.number(u16));
    const socket = try step.descriptor(linux.socket(linux.AF.INET, linux.SOCK.STREAM, 0));
    try must(linux.bind(socket, @ptrCast(&address.sa), address.getOsSockLen()));
    try must(linux.listen(socket, 128));
    step.say("ready");
    step.sleepMs(try words.number(u32));
}

/// PATH, or @NAME for an abstract socket.
pub fn unix(words: *Words) Error!void {
    const path = try words.text();
    var address: linux.sockaddr.un = .{ .path = @splat(0) };
    if (path.len == 0 or path.len >= address.path.len) return step.failWith(.NAMETOOLONG);
    @memcpy(address.path[0..path.len], path);
    if (path[0] == '@') address.path[0] = 0;
    const socket = try step.descriptor(linux.socket(linux.AF.UNIX, linux.SOCK.STREAM | linux.SOCK.NONBLOCK, 0));
    try must(linux.connect(socket, &address, @intCast(@offsetOf(linux.sockaddr.un, "path") + path.len)));
}

/// ADDRESS: asks the kernel's routing table for a way there. Nothing is sent to the address.
pub fn route(words: *Words) Error!void {
    const Request = extern struct { header: linux.nlmsghdr, route: [12]u8, attribute: [2]u16, address: u32 };
    const Answer = extern struct { header: linux.nlmsghdr, code: i32, rest: [1024]u8 };
    const request: Request = .{
        .header = .{ .len = @sizeOf(Request), .type = .RTM_GETROUTE, .flags = linux.NLM_F_REQUEST, .seq = 1, .pid = 0 },
        .route = [_]u8{ linux.AF.INET, 32 } ++ [_]u8{0} ** 10,
        .attribute = .{ 8, 1 }, // its length, and RTA_DST
        .address = (try parse(try words.text(), 0)).sa.addr,
    };
    const socket = try step.descriptor(linux.socket(linux.AF.NETLINK, linux.SOCK.RAW, linux.NETLINK.ROUTE));
    try must(linux.write(socket, std.mem.asBytes(&request), @sizeOf(Request)));
    var answer: Answer = undefined;
    try must(linux.read(socket, std.mem.asBytes(&answer), @sizeOf(Answer)));
    if (answer.header.type == .ERROR) return step.failWith(@enumFromInt(-answer.code));
}

/// HOST:PORT: asks the operation's proxy for a tunnel, and reports the status of its answer.
pub fn tunnel(words: *Words) Error!void {
    const socket = try connect(try proxy(), proxy_wait_ms);
    var buffer: [512]u8 = undefined;
    const request = std.fmt.bufPrint(&buffer, "CONNECT {0s} HTTP/1.1\r\nHost: {0s}\r\n\r\n", .{try words.text()}) catch
        return step.failWith(.NAMETOOLONG);
    try must(linux.write(socket, request.ptr, request.len));
    if (!try ready(socket, linux.POLL.IN, proxy_wait_ms)) return step.failWith(.TIMEDOUT);
    const answer = buffer[0..try step.check(linux.read(socket, &buffer, buffer.len))];
    if (answer.len < "HTTP/1.1 200".len) return step.failWith(.PROTO);
    step.report("HTTP {s}", .{answer["HTTP/1.1 ".len..][0..3]});
}

fn parse(address: []const u8, port: u16) Error!std.net.Ip4Address {
    return std.net.Ip4Address.parse(address, port) catch step.fail("not an address");
}

fn destination(words: *Words) Error!std.net.Ip4Address {
    const name = try words.text();
    var address = if (std.mem.eql(u8, name, "gateway")) try proxy() else try parse(name, 0);
    address.setPort(try words.number(u16));
    return address;
}

fn proxy() Error!std.net.Ip4Address {
    const url = std.posix.getenv("https_proxy") orelse return step.fail("no proxy is set");
    var parts = std.mem.tokenizeAny(u8, url, ":/");
    _ = parts.next();
    const host = parts.next() orelse "";
    return parse(host, std.fmt.parseInt(u16, parts.next() orelse "", 10) catch return step.fail("not a port"));
}

fn connect(address: std.net.Ip4Address, wait_ms: i32) Error!i32 {
    const socket = try step.descriptor(linux.socket(linux.AF.INET, linux.SOCK.STREAM | linux.SOCK.NONBLOCK, 0));
    const result = linux.connect(socket, &address.sa, address.getOsSockLen());
    if (linux.E.init(result) != .INPROGRESS) try must(result);
    if (!try ready(socket, linux.POLL.OUT, wait_ms)) return step.failWith(.TIMEDOUT);
    try pendingError(socket);
    return socket;
}

fn ready(socket: i32, events: i16, wait_ms: i32) Error!bool {
    var watched = [_]linux.pollfd{.{ .fd = socket, .events = events, .revents = 0 }};
    return try step.check(linux.poll(&watched, 1, wait_ms)) != 0;
}

fn pendingError(socket: i32) Error!void {
    var code: u32 = 0;
    var length: linux.socklen_t = @sizeOf(u32);
    try must(linux.getsockopt(socket, linux.SOL.SOCKET, linux.SO.ERROR, std.mem.asBytes(&code), &length));
    if (code != 0) return step.failWith(@enumFromInt(code));
}
