//! The DevTools protocol over `--remote-debugging-pipe`: JSON messages, each ended by a NUL.

const std = @import("std");
const linux = std.os.linux;

pub const Error = error{ BrowserEnded, PageCrashed, TooLarge, Malformed, Rejected };

/// What `browser_page.js` returns.
pub const Finding = struct {
    problem: ?[]const u8 = null,
    fatal: bool = false,
    x: i32 = 0,
    y: i32 = 0,
    status: i32 = 0,
    url: []const u8 = "",
    title: []const u8 = "",
    text: []const u8 = "",
};

/// The fields that the driver reads, of all commands together. It is valid until the next message is read.
pub const Reply = struct {
    browserContextId: []const u8 = "",
    targetId: []const u8 = "",
    sessionId: []const u8 = "",
    errorText: []const u8 = "",
    data: []const u8 = "",
    result: struct { value: ?Finding = null } = .{},
};

const Message = struct {
    id: i32 = 0,
    method: []const u8 = "",
    params: struct { frameId: []const u8 = "", disposition: []const u8 = "", requestId: []const u8 = "" } = .{},
    result: Reply = .{},
    @"error": ?struct { message: []const u8 = "" } = null,
};

pub const Navigation = enum { idle, requested, loading };

pub const Connection = struct {
    to_browser: i32,
    from_browser: i32,
    inbox: Inbox,
    outbox: []u8,
    /// For the strings of one message that hold escapes.
    scratch: []u8,
    last_id: i32 = 0,
    /// Once a page is attached, commands go to it.
    session: ?[]const u8 = null,
    main_frame: []const u8 = "",
    navigation: Navigation = .idle,
    /// The browser's words for the last `error.Rejected`.
    rejection: []const u8 = "",

    /// Sends a command and waits for its reply. The operation's deadline bounds the wait.
    pub fn call(connection: *Connection, method: []const u8, params: anytype) Error!Reply {
        return connection.awaitReply(try connection.send(method, params));
    }

    /// Sends a command whose reply may never come, and waits for that until `deadline_ms`.
    pub fn attempt(connection: *Connection, method: []const u8, params: anytype, deadline_ms: i64) Error!void {
        const id = try connection.send(method, params);
        while (true) {
            const left_ms = deadline_ms - nowMs();
            if (left_ms <= 0) return;
            const message = try connection.receive(@intCast(left_ms)) orelse continue;
            if (message.id == id) return;
        }
    }

    /// Takes in the events that arrive within the time, and returns at the first.
    pub fn listen(connection: *Connection, timeout_ms: i32) Error!void {
        _ = try connection.receive(timeout_ms);
    }

    fn send(connection: *Connection, method: []const u8, params: anytype) Error!i32 {
        connection.last_id += 1;
        const command = .{ .id = connection.last_id, .method = method, .params = params, .sessionId = connection.session };
        var writer = std.Io.Writer.fixed(connection.outbox);
        std.json.Stringify.value(command, .{ .emit_null_optional_fields = false }, &writer) catch return error.TooLarge;
        writer.writeByte(0) catch return error.TooLarge;
        if (writeAll(connection.to_browser, writer.buffered()) != .SUCCESS) return error.BrowserEnded;
        return connection.last_id;
    }

    fn awaitReply(connection: *Connection, id: i32) Error!Reply {
        while (true) {
            const message = try connection.receive(-1) orelse continue;
            if (message.id != id) continue;
            connection.rejection = (message.@"error" orelse return message.result).message;
            return error.Rejected;
        }
    }

    fn receive(connection: *Connection, timeout_ms: i32) Error!?Message {
        const text = try connection.inbox.next(connection.from_browser, timeout_ms) orelse return null;
        var scratch = std.heap.FixedBufferAllocator.init(connection.scratch);
        const message = std.json.parseFromSliceLeaky(Message, scratch.allocator(), text, .{ .ignore_unknown_fields = true }) catch {
            return if (std.mem.startsWith(u8, text, "{\"method\"")) null else error.Malformed;
        };
        try connection.notice(&message);
        return message;
    }

    fn notice(connection: *Connection, event: *const Message) Error!void {
        if (equal(event.method, "Inspector.targetCrashed")) return error.PageCrashed;
        if (equal(event.method, "Target.detachedFromTarget")) return error.PageCrashed;
        // An open dialog stops the page, and every reply with it.
        if (equal(event.method, "Page.javascriptDialogOpening")) {
            _ = try connection.send("Page.handleJavaScriptDialog", .{ .accept = true });
        }
        if (equal(event.method, "Fetch.requestPaused")) {
            _ = try connection.send("Fetch.continueRequest", .{ .requestId = event.params.requestId });
        }
        // As when a person cancels the prompt for a password, the server's own answer is then shown.
        if (equal(event.method, "Fetch.authRequired")) {
            const cancel = .{ .requestId = event.params.requestId, .authChallengeResponse = .{ .response = "CancelAuth" } };
            _ = try connection.send("Fetch.continueWithAuth", cancel);
        }
        if (!equal(event.params.frameId, connection.main_frame)) return;
        if (equal(event.method, "Page.frameStartedLoading")) connection.navigation = .loading;
        if (equal(event.method, "Page.frameStoppedLoading")) connection.navigation = .idle;
        if (equal(event.method, "Page.frameRequestedNavigation") and equal(event.params.disposition, "currentTab")) {
            if (connection.navigation == .idle) connection.navigation = .requested;
        }
    }
};

/// Cuts a stream into messages, and looks at each byte once.
pub const Inbox = struct {
    bytes: []u8,
    start: usize = 0,
    scanned: usize = 0,
    filled: usize = 0,

    /// Null if nothing arrives in time. A negative time is no limit.
    fn next(inbox: *Inbox, fd: i32, timeout_ms: i32) Error!?[]const u8 {
        while (true) {
            if (std.mem.indexOfScalarPos(u8, inbox.bytes[0..inbox.filled], inbox.scanned, 0)) |end| {
                defer inbox.start = end + 1;
                inbox.scanned = end + 1;
                return inbox.bytes[inbox.start..end];
            }
            const partial = inbox.bytes[inbox.start..inbox.filled];
            if (inbox.start > 0) std.mem.copyForwards(u8, inbox.bytes, partial);
            inbox.* = .{ .bytes = inbox.bytes, .scanned = partial.len, .filled = partial.len };
            if (inbox.filled == inbox.bytes.len) return error.TooLarge;
            var readable = [_]linux.pollfd{.{ .fd = fd, .events = linux.POLL.IN, .revents = 0 }};
            if (linux.poll(&readable, 1, timeout_ms) != 1) return null;
            const count = linux.read(fd, inbox.bytes[inbox.filled..].ptr, inbox.bytes.len - inbox.filled);
            if (linux.E.init(count) != .SUCCESS or count == 0) return error.BrowserEnded;
            inbox.filled += count;
        }
    }
};

pub fn writeAll(fd: i32, bytes: []const u8) linux.E {
    var written: usize = 0;
    while (written < bytes.len) {
        const count = linux.write(fd, bytes[written..].ptr, bytes.len - written);
        if (linux.E.init(count) != .SUCCESS) return linux.E.init(count);
        written += count;
    }
    return .SUCCESS;
}

pub fn nowMs() i64 {
    var time: linux.timespec = undefined;
    _ = linux.clock_gettime(.MONOTONIC, &time);
    return time.sec * std.time.ms_per_s + @divFloor(time.nsec, std.time.ns_per_ms);
}

fn equal(one: []const u8, other: []const u8) bool {
    return std.mem.eql(u8, one, other);
}

test "messages are cut at each NUL, and one that does not fit is refused" {
    const pipe = try std.posix.pipe();
    defer for (pipe) |end| std.posix.close(end);
    var bytes: [8]u8 = undefined;
    var inbox: Inbox = .{ .bytes = &bytes };
    _ = writeAll(pipe[1], "one\x00seco");
    try std.testing.expectEqualStrings("one", (try inbox.next(pipe[0], 0)).?);
    try std.testing.expectEqual(null, try inbox.next(pipe[0], 0));
    _ = writeAll(pipe[1], "nd\x00far too long\x00");
    try std.testing.expectEqualStrings("second", (try inbox.next(pipe[0], 0)).?);
    try std.testing.expectError(error.TooLarge, inbox.next(pipe[0], 0));
}
