//! The tar reader against the writer, and against seeded damage to what that wrote.

const std = @import("std");
const pack = @import("pack.zig");
const system = @import("system.zig");
const tar = @import("tar.zig");

const entries = [_]tar.Entry{
    .{ .kind = .folder, .name = "a/", .target = "", .mode = 0o555, .modified = .{ .sec = 1, .nsec = 0 } },
    .{ .kind = .file, .name = "a/" ++ "\xe9" ** 200, .target = "", .mode = 0o644, .modified = .{ .sec = 1 << 34, .nsec = 5 } },
    .{ .kind = .symlink, .name = "a/b\n", .target = "../" ** 50, .mode = 0o777, .modified = .{ .sec = -2, .nsec = 1 } },
    .{ .kind = .file, .name = "last", .target = "", .mode = 0, .modified = .{ .sec = 0, .nsec = 0 } },
};
const content = "content" ** 100;

var random: std.Random.DefaultPrng = .init(17);
var input: []const u8 = "";

fn fill() []const u8 {
    const bytes = input[0..@min(input.len, random.random().intRangeAtMost(usize, 1, 1500))];
    input = input[bytes.len..];
    return bytes;
}

fn sample() []u8 {
    var out: system.Text = .{};
    for (entries) |entry| {
        pack.addHeader(&out, entry, if (entry.kind == .file) content.len else 0);
        if (entry.kind == .file) out.add(content ++ "\x00" ** tar.padding(content.len));
    }
    out.add("\x00" ** (2 * tar.block_bytes));
    return out.bytes();
}

fn readAll(bytes: []const u8) !void {
    input = bytes;
    var reader: tar.Reader = .{ .fill = fill, .may_end_early = false };
    while (try reader.next()) |entry| {
        try std.testing.expect(entry.name.len < system.path_max and entry.target.len < system.path_max);
        try std.testing.expectEqual(null, std.mem.indexOfScalar(u8, entry.name, 0));
        try std.testing.expect(entry.modified.nsec >= 0 and entry.modified.nsec < std.time.ns_per_s);
    }
    try std.testing.expectEqual(0, input.len);
}

test "what was written is read back" {
    input = sample();
    var reader: tar.Reader = .{ .fill = fill, .may_end_early = false };
    for (entries) |entry| {
        try std.testing.expectEqualDeep(entry, (try reader.next()).?);
        var read: system.Text = .{};
        while (try reader.content()) |bytes| read.add(bytes);
        try std.testing.expectEqualStrings(if (entry.kind == .file) content else "", read.bytes());
    }
    try std.testing.expectEqual(null, try reader.next());
}

test "a tar that is cut anywhere before its end is truncated" {
    const whole = sample();
    var length: usize = 0;
    while (length < whole.len - tar.block_bytes) : (length += 16) try std.testing.expectError(error.Truncated, readAll(whole[0..length]));
}

test "damage gives an error or bounded entries, and never a crash" {
    const whole = sample();
    const damaged = try std.testing.allocator.dupe(u8, whole);
    defer std.testing.allocator.free(damaged);
    const alphabet = "\x00\x80\xff 0179-.=\nxgLKS/";
    const dice = random.random();
    var seen: std.StringArrayHashMapUnmanaged(void) = .empty;
    defer seen.deinit(std.testing.allocator);
    for (0..10_000) |_| {
        @memcpy(damaged, whole);
        for (0..dice.intRangeAtMost(usize, 1, 4)) |_| {
            const block = damaged[dice.uintLessThan(usize, whole.len / tar.block_bytes) * tar.block_bytes ..][0..tar.block_bytes];
            block[dice.uintLessThan(usize, 265)] = if (dice.boolean()) dice.int(u8) else alphabet[dice.uintLessThan(usize, alphabet.len)];
            // Most damage gets a right checksum, or it would reach nothing behind that check.
            const header: *tar.Header = @ptrCast(block);
            if (std.mem.eql(u8, &header.magic, tar.Header.ustar) and dice.int(u3) != 0) pack.seal(header);
        }
        readAll(damaged) catch |problem| switch (problem) {
            error.TestExpectedEqual, error.TestUnexpectedResult => return problem,
            else => try seen.put(std.testing.allocator, @errorName(problem), {}),
        };
    }
    for ([_][]const u8{ "Truncated", "BadChecksum", "BadNumber", "BadExtension", "UnknownKind" }) |name| try std.testing.expect(seen.contains(name));
}
