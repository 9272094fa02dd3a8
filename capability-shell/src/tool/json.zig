//! Bytes as JSON strings, and the protocol's escapes for file names (`src/protocol/wire/name.rs`).

const std = @import("std");
const Text = @import("system.zig").Text;

const escape_base = 0x10_fe00;

const Character = struct { code: ?u21, length: usize };

/// `code` is null for a byte that starts no valid sequence.
fn first(bytes: []const u8) Character {
    const invalid: Character = .{ .code = null, .length = 1 };
    const length = std.unicode.utf8ByteSequenceLength(bytes[0]) catch return invalid;
    if (length > bytes.len) return invalid;
    return .{ .code = std.unicode.utf8Decode(bytes[0..length]) catch return invalid, .length = length };
}

fn escapedByte(code: u21) ?u8 {
    if (code <= escape_base or code > escape_base + 0xff) return null;
    const byte: u8 = @intCast(code - escape_base);
    return if (std.ascii.isPrint(byte)) null else byte;
}

/// Turns a path of the protocol into its bytes, in place.
pub fn unescape(word: [*:0]u8) [:0]u8 {
    var rest: []u8 = std.mem.span(word);
    var length: usize = 0;
    while (rest.len > 0) : (length += 1) {
        const character = first(rest);
        const byte = escapedByte(character.code orelse 0);
        word[length] = byte orelse rest[0];
        rest = rest[if (byte == null) 1 else character.length..];
    }
    word[length] = 0;
    return word[0..length :0];
}

/// A name, a path or a link's target as the protocol has it.
pub fn escape(out: *Text, name: []const u8) void {
    var rest = name;
    while (rest.len > 0) {
        const character = first(rest);
        const encoded = rest[0..character.length];
        rest = rest[character.length..];
        const code = character.code orelse 0;
        if (code < 0x20 or (code >= 0x7f and code < 0xa0) or escapedByte(code) != null) {
            for (encoded) |byte| out.print("{u}", .{escape_base + @as(u21, byte)});
        } else out.add(encoded);
    }
}

pub fn addName(out: *Text, name: []const u8) void {
    var escaped: Text = .{};
    defer escaped.free();
    escape(&escaped, name);
    addText(out, escaped.bytes());
}

/// What is not UTF-8 becomes U+FFFD.
pub fn addText(out: *Text, text: []const u8) void {
    out.add("\"");
    var rest = text;
    while (rest.len > 0) {
        const character = first(rest);
        const encoded = rest[0..character.length];
        rest = rest[character.length..];
        if (character.code) |code| switch (code) {
            '"', '\\' => out.add(&.{ '\\', encoded[0] }),
            '\n' => out.add("\\n"),
            // Some readers of lines also split at the last three.
            0...9, 11...0x1f, 0x85, 0x2028, 0x2029 => out.print("\\u{x:0>4}", .{code}),
            else => out.add(encoded),
        } else out.add("\u{fffd}");
    }
    out.add("\"");
}

/// How many of `bytes` come before a character whose end is still missing.
pub fn wholeLength(bytes: []const u8) usize {
    for (1..@min(bytes.len + 1, 4)) |back| {
        const length = std.unicode.utf8ByteSequenceLength(bytes[bytes.len - back]) catch continue;
        return if (length > back) bytes.len - back else bytes.len;
    }
    return bytes.len;
}

test "any name comes back from its JSON" {
    var random: std.Random.DefaultPrng = .init(1);
    const pieces = [_][]const u8{ "a", "\"", "\\", "\n", "\x7f", "é", "\xe9", "\u{85}", "\u{2028}", "\u{10fee9}", "\u{10fe2f}", "\xf4\x8f" };
    for (0..500) |_| {
        var name: Text = .{};
        var out: Text = .{};
        for (0..6) |_| name.add(pieces[random.random().uintLessThan(usize, pieces.len)]);
        addName(&out, name.bytes());
        const parsed = try std.json.parseFromSlice([:0]u8, std.testing.allocator, out.bytes(), .{});
        defer parsed.deinit();
        try std.testing.expectEqualStrings(name.bytes(), unescape(parsed.value));
    }
}

test "no escape gives a byte that shapes a path" {
    var forged = "\u{10fe00}\u{10fe2e}\u{10fe2f}".*;
    try std.testing.expectEqualStrings("\u{10fe00}\u{10fe2e}\u{10fe2f}", unescape(&forged));
}

test "text is valid whatever it held" {
    var out: Text = .{};
    addText(&out, "é\xff\x00\n\"");
    try std.testing.expectEqualStrings("\"é\u{fffd}\\u0000\\n\\\"\"", out.bytes());
    try std.testing.expectEqual(1, wholeLength("a\xe2\x82"));
    try std.testing.expectEqual(4, wholeLength("a€"));
}
