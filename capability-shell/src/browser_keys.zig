//! The key that types a character on a US keyboard, as a page's key events name it.

const std = @import("std");

const shift = 8;

pub const Key = struct {
    name: []const u8,
    text: []const u8,
    code: []const u8 = "",
    /// The event's `keyCode`. It is 0 for a character that no key has.
    number: u8 = 0,
    modifiers: u8 = 0,

    pub const enter: Key = .{ .name = "Enter", .text = "\r", .code = "Enter", .number = '\r' };

    pub fn of(character: []const u8) Key {
        var key: Key = .{ .name = character, .text = character };
        for (layout) |cap| {
            const level = std.mem.indexOfScalar(u8, cap.types, character[0]) orelse continue;
            key.code = cap.code;
            key.number = cap.number;
            key.modifiers = if (level == 1) shift else 0;
        }
        return key;
    }
};

/// `types` holds its character, and then the one with Shift.
const Cap = struct { types: []const u8, code: []const u8, number: u8 };

const layout = caps: {
    var caps: []const Cap = &.{
        .{ .types = " ", .code = "Space", .number = ' ' },
        .{ .types = ";:", .code = "Semicolon", .number = 186 },
        .{ .types = "=+", .code = "Equal", .number = 187 },
        .{ .types = ",<", .code = "Comma", .number = 188 },
        .{ .types = "-_", .code = "Minus", .number = 189 },
        .{ .types = ".>", .code = "Period", .number = 190 },
        .{ .types = "/?", .code = "Slash", .number = 191 },
        .{ .types = "`~", .code = "Backquote", .number = 192 },
        .{ .types = "[{", .code = "BracketLeft", .number = 219 },
        .{ .types = "\\|", .code = "Backslash", .number = 220 },
        .{ .types = "]}", .code = "BracketRight", .number = 221 },
        .{ .types = "'\"", .code = "Quote", .number = 222 },
    };
    for ("0123456789", ")!@#$%^&*(") |digit, sign| {
        caps = caps ++ [_]Cap{.{ .types = &[_]u8{ digit, sign }, .code = "Digit" ++ [_]u8{digit}, .number = digit }};
    }
    for ("abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ") |small, capital| {
        caps = caps ++ [_]Cap{.{ .types = &[_]u8{ small, capital }, .code = "Key" ++ [_]u8{capital}, .number = capital }};
    }
    break :caps caps;
};

test "every printable ASCII character has a key, and no other has" {
    for (' '..127) |byte| try std.testing.expect(Key.of(&.{@intCast(byte)}).number != 0);
    try std.testing.expectEqualStrings("Digit2", Key.of("@").code);
    try std.testing.expectEqual(shift, Key.of("@").modifiers);
    try std.testing.expectEqual(0, Key.of("ë").number);
}
