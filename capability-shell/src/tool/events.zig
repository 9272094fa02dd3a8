//! A Python call's stdout: one JSON event a line. The host writes them all, so no line is torn when the interpreter dies,
//! and output is read even while C code holds the interpreter's lock.

const std = @import("std");
const linux = std.os.linux;
const json = @import("json.zig");
const system = @import("system.zig");

const Text = system.Text;

/// Of each stream in each call. With the kernel's bound on the rest, a call stays well below a command's bound on output.
const head_max_bytes = 8 << 20;
const tail_max_bytes = 64 << 10;

var piece: [64 * 1024]u8 = undefined;

pub fn sendText(to: i32, stream: []const u8, text: []const u8) usize {
    if (text.len == 0) return 0;
    var line: Text = .{};
    defer line.free();
    line.print("{{\"{s}\":", .{stream});
    json.addText(&line, text);
    line.add("}\n");
    _ = system.send(to, line.bytes());
    return line.bytes().len;
}

pub fn sendError(to: i32, name: []const u8, message: []const u8) void {
    var traceback: Text = .{};
    defer traceback.free();
    traceback.print("{s}{s}{s}\n", .{ name, if (message.len > 0) ": " else "", message });
    var line: Text = .{};
    defer line.free();
    line.print("{{\"error\":{{\"name\":\"{s}\",\"message\":", .{name});
    json.addText(&line, message);
    line.add(",\"traceback\":");
    json.addText(&line, traceback.bytes());
    line.add("}}\n");
    _ = system.send(to, line.bytes());
}

/// The interpreter's stdout or stderr. It outlasts calls, as the threads and children that write to it do.
pub const Stream = struct {
    name: []const u8,
    ends: [2]i32,
    /// A character's first bytes, or once the head is full, the tail.
    held: Text = .{},
    sent_bytes: usize = 0,
    cut_bytes: u64 = 0,

    pub fn init(name: []const u8) Stream {
        const ends = system.pipe();
        system.neverBlock(ends[0]);
        return .{ .name = name, .ends = ends };
    }

    /// Passes on what is in the pipe, or between calls drops it. Says how much that was.
    pub fn drain(stream: *Stream, to: ?i32) usize {
        var total: usize = 0;
        // A pipe can be enlarged to hold this many pieces.
        for (0..16) |_| {
            const count = linux.read(stream.ends[0], &piece, piece.len);
            if (!system.ok(count)) break;
            if (to) |file| stream.pass(file, piece[0..count]);
            total += count;
            if (count < piece.len) break;
        }
        return total;
    }

    fn pass(stream: *Stream, to: i32, bytes: []const u8) void {
        stream.held.add(bytes);
        const held = stream.held.bytes();
        if (stream.sent_bytes < head_max_bytes) {
            const whole = json.wholeLength(held);
            stream.sent_bytes += sendText(to, stream.name, held[0..whole]);
            stream.held.dropFirst(whole);
        } else if (held.len > tail_max_bytes) {
            const cut = json.wholeLength(held[0 .. held.len - tail_max_bytes]);
            stream.cut_bytes += cut;
            stream.held.dropFirst(cut);
        }
    }

    /// Sends what was held back, as a call ends.
    pub fn finish(stream: *Stream, to: i32) void {
        _ = stream.drain(to);
        var buffer: [64]u8 = undefined;
        if (stream.cut_bytes > 0) _ = sendText(to, stream.name, std.fmt.bufPrint(&buffer, "\n[... {d} bytes cut ...]\n", .{stream.cut_bytes}) catch unreachable);
        _ = sendText(to, stream.name, stream.held.bytes());
        stream.held.free();
        stream.sent_bytes, stream.cut_bytes = .{ 0, 0 };
    }
};

test "a character that comes in two reads stays whole, and a flood keeps its end" {
    var stream: Stream = .init("stdout");
    const out = system.pipe();
    for ([_][]const u8{ "a\xc3", "\xa9" }) |bytes| stream.pass(out[1], bytes);
    var buffer: [128]u8 = undefined;
    try std.testing.expectEqualStrings("{\"stdout\":\"a\"}\n{\"stdout\":\"é\"}\n", system.read(out[0], &buffer, "pipe"));

    stream.sent_bytes = head_max_bytes;
    stream.pass(-1, "x" ** tail_max_bytes ++ "end");
    try std.testing.expectEqual(3, stream.cut_bytes);
    try std.testing.expect(std.mem.endsWith(u8, stream.held.bytes(), "xend"));
}
