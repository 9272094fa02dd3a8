//! Reads a hostile tar: ustar, GNU and pax. It touches no file.

const std = @import("std");
const linux = std.os.linux;
const json = @import("json.zig");

pub const block_bytes = 512;
const name_max = linux.PATH_MAX - 1;
/// As in Go's reader, which most image tools use.
const extension_max = 1 << 20;

pub const Header = extern struct {
    name: [100]u8,
    mode: [8]u8,
    uid: [8]u8,
    gid: [8]u8,
    size: [12]u8,
    mtime: [12]u8,
    checksum: [8]u8,
    kind: u8,
    target: [100]u8,
    magic: [8]u8,
    owners_and_device: [80]u8,
    prefix: [155]u8,
    padding: [12]u8,

    pub const ustar = "ustar\x0000";

    /// Old writers summed signed bytes.
    pub fn sum(header: *const Header, comptime Byte: type) i64 {
        var total: i32 = ' ' * header.checksum.len;
        for (std.mem.asBytes(header)) |byte| total += @as(Byte, @bitCast(byte));
        for (header.checksum) |byte| total -= @as(Byte, @bitCast(byte));
        return total;
    }
};

pub const Kind = enum { file, hard_link, symlink, device, folder, fifo };
pub const Entry = struct { kind: Kind, name: []const u8, target: [:0]const u8, mode: u12, modified: linux.timespec };
pub const Error = error{ Truncated, BadChecksum, BadNumber, BadExtension, LongName, Sparse, UnknownKind };

pub fn explain(problem: Error) []const u8 {
    return switch (problem) {
        error.Truncated => "The tar is truncated",
        error.BadChecksum => "The tar is corrupt, or is no tar: a header's checksum is wrong",
        error.BadNumber => "The tar is corrupt: a header has a bad number",
        error.BadExtension => "The tar is corrupt: an extended header is malformed or larger than 1 MiB",
        error.LongName => "The tar has a name of more than 4095 bytes",
        error.Sparse => "The tar has a sparse file: make it without --sparse",
        error.UnknownKind => "The tar has an entry of an unknown type",
    };
}

const Name = struct {
    buffer: [name_max + 1]u8 = undefined,
    length: usize = 0,

    fn add(name: *Name, bytes: []const u8) Error!void {
        if (bytes.len > name_max - name.length) return error.LongName;
        @memcpy(name.buffer[name.length..][0..bytes.len], bytes);
        name.length += bytes.len;
    }

    fn set(name: *Name, bytes: []const u8) Error!void {
        if (std.mem.indexOfScalar(u8, bytes, 0) != null) return error.BadExtension;
        name.length = 0;
        try name.add(bytes);
    }

    fn get(name: *Name) [:0]u8 {
        name.buffer[name.length] = 0;
        return name.buffer[0..name.length :0];
    }
};

pub const Reader = struct {
    /// Gives the next bytes, which last until its next call, and none at the end.
    fill: *const fn () []const u8,
    /// Some image builders leave out the closing blocks, and the padding before them.
    may_end_early: bool,
    /// Whether names are written with the protocol's escapes.
    escaped: bool = false,
    unread: []const u8 = "",
    content_left: u64 = 0,
    padding_left: u64 = 0,
    name: Name = .{},
    target: Name = .{},
    size: ?u64 = null,
    modified: ?linux.timespec = null,

    var extension: [extension_max]u8 = undefined;

    fn atEnd(reader: *Reader) bool {
        if (reader.unread.len == 0) reader.unread = reader.fill();
        return reader.unread.len == 0;
    }

    fn take(reader: *Reader, left: *u64) Error!?[]const u8 {
        if (left.* == 0) return null;
        if (reader.atEnd()) return error.Truncated;
        const bytes = reader.unread[0..@min(left.*, reader.unread.len)];
        reader.unread = reader.unread[bytes.len..];
        left.* -= bytes.len;
        return bytes;
    }

    fn readInto(reader: *Reader, buffer: []u8) Error!void {
        var left: u64 = buffer.len;
        while (try reader.take(&left)) |bytes| @memcpy(buffer[buffer.len - left - bytes.len ..][0..bytes.len], bytes);
    }

    /// The next piece of the last entry's content.
    pub fn content(reader: *Reader) Error!?[]const u8 {
        return reader.take(&reader.content_left);
    }

    /// The entry's names last until the next call. After the last entry, the input is read to its end.
    pub fn next(reader: *Reader) Error!?Entry {
        while (try reader.content()) |_| {}
        reader.name.length, reader.target.length, reader.size, reader.modified = .{ 0, 0, null, null };
        var extended = false;
        while (true) {
            const may_end = reader.may_end_early and !extended;
            if (may_end and reader.atEnd()) return null;
            while (try reader.take(&reader.padding_left)) |_| {}
            if (may_end and reader.atEnd()) return null;
            var header: Header = undefined;
            try reader.readInto(std.mem.asBytes(&header));
            if (std.mem.allEqual(u8, std.mem.asBytes(&header), 0)) return if (extended) error.Truncated else reader.finish();
            const checksum = number(&header.checksum) catch return error.BadChecksum;
            if (checksum != header.sum(u8) and checksum != header.sum(i8)) return error.BadChecksum;
            const size = std.math.cast(u64, try number(&header.size)) orelse return error.BadNumber;
            if (std.mem.indexOfScalar(u8, "xgLK", header.kind) == null) return try reader.entry(&header, size);

            if (size > extension_max) return error.BadExtension;
            const bytes = extension[0..size];
            try reader.readInto(bytes);
            reader.padding_left = padding(size);
            switch (header.kind) {
                'x' => try reader.readRecords(bytes),
                'L' => try reader.name.set(std.mem.sliceTo(bytes, 0)),
                'K' => try reader.target.set(std.mem.sliceTo(bytes, 0)),
                else => continue,
            }
            extended = true;
        }
    }

    /// One block of zeros with more entries behind it is damage, and not the end.
    fn finish(reader: *Reader) Error!?Entry {
        var left: u64 = block_bytes;
        while (reader.take(&left) catch null) |bytes| if (!std.mem.allEqual(u8, bytes, 0)) return error.BadChecksum;
        while (!reader.atEnd()) reader.unread = "";
        return null;
    }

    fn entry(reader: *Reader, header: *const Header, size: u64) Error!Entry {
        if (reader.name.length == 0) {
            const prefix = std.mem.sliceTo(&header.prefix, 0);
            if (prefix.len > 0 and std.mem.startsWith(u8, &header.magic, Header.ustar[0..6])) {
                try reader.name.add(prefix);
                try reader.name.add("/");
            }
            try reader.name.add(std.mem.sliceTo(&header.name, 0));
        }
        if (reader.target.length == 0) try reader.target.add(std.mem.sliceTo(&header.target, 0));
        const kind: Kind = switch (header.kind) {
            0 => if (std.mem.endsWith(u8, reader.name.get(), "/")) .folder else .file,
            '0', '7' => .file,
            '1' => .hard_link,
            '2' => .symlink,
            '3', '4' => .device,
            '5' => .folder,
            '6' => .fifo,
            'S' => return error.Sparse,
            else => return error.UnknownKind,
        };
        reader.content_left = if (kind == .file) reader.size orelse size else 0;
        reader.padding_left = padding(reader.content_left);
        return .{
            .kind = kind,
            .name = if (reader.escaped) json.unescape(reader.name.get()) else reader.name.get(),
            .target = if (reader.escaped) json.unescape(reader.target.get()) else reader.target.get(),
            .mode = @intCast(try number(&header.mode) & 0o7777),
            .modified = reader.modified orelse .{ .sec = try number(&header.mtime), .nsec = 0 },
        };
    }

    /// Each record is "LENGTH KEY=VALUE\n", and its length counts all of that.
    fn readRecords(reader: *Reader, bytes: []const u8) Error!void {
        var rest = bytes;
        while (rest.len > 0) {
            const space = std.mem.indexOfScalar(u8, rest, ' ') orelse return error.BadExtension;
            const length = std.fmt.parseUnsigned(u32, rest[0..space], 10) catch return error.BadExtension;
            if (length < space + 2 or length > rest.len or rest[length - 1] != '\n') return error.BadExtension;
            const record = rest[space + 1 .. length - 1];
            rest = rest[length..];
            const equals = std.mem.indexOfScalar(u8, record, '=') orelse return error.BadExtension;
            const key, const value = .{ record[0..equals], record[equals + 1 ..] };
            if (std.mem.startsWith(u8, key, "GNU.sparse.")) return error.Sparse;
            if (value.len == 0) continue;
            switch (std.meta.stringToEnum(enum { path, linkpath, size, mtime }, key) orelse continue) {
                .path => try reader.name.set(value),
                .linkpath => try reader.target.set(value),
                .size => reader.size = std.fmt.parseUnsigned(u63, value, 10) catch return error.BadNumber,
                .mtime => reader.modified = try time(value),
            }
        }
    }
};

pub fn padding(size: u64) u64 {
    return (0 -% size) % block_bytes;
}

/// Octal, or with the first bit set, big-endian two's complement.
fn number(field: []const u8) Error!i64 {
    if (field[0] & 0x80 != 0) {
        var value: i128 = @as(i7, @bitCast(@as(u7, @truncate(field[0]))));
        for (field[1..]) |byte| value = value * 256 + byte;
        return std.math.cast(i64, value) orelse error.BadNumber;
    }
    const digits = std.mem.sliceTo(std.mem.trim(u8, field, " \x00"), 0);
    return if (digits.len == 0) 0 else std.fmt.parseUnsigned(u63, digits, 8) catch error.BadNumber;
}

fn time(text: []const u8) Error!linux.timespec {
    var parts = std.mem.splitScalar(u8, text, '.');
    const seconds = std.fmt.parseInt(i63, parts.first(), 10) catch return error.BadNumber;
    var digits = "000000000".*;
    const fraction = parts.rest()[0..@min(parts.rest().len, digits.len)];
    @memcpy(digits[0..fraction.len], fraction);
    const nanoseconds = std.fmt.parseUnsigned(u30, &digits, 10) catch return error.BadNumber;
    if (text[0] != '-' or nanoseconds == 0) return .{ .sec = seconds, .nsec = nanoseconds };
    return .{ .sec = @as(i64, seconds) - 1, .nsec = std.time.ns_per_s - nanoseconds };
}

test "numbers and times" {
    try std.testing.expectEqual(0o644, try number(" 644 \x00\x00\x00"));
    try std.testing.expectEqual(1 << 33, try number("\x80\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00"));
    try std.testing.expectEqual(-2, try number("\xff" ** 11 ++ "\xfe"));
    try std.testing.expectError(error.BadNumber, number("\xbf" ** 12));
    try std.testing.expectError(error.BadNumber, number("0000008\x00"));
    try std.testing.expectEqual(linux.timespec{ .sec = 1, .nsec = 123456789 }, try time("1.1234567899"));
    try std.testing.expectEqual(linux.timespec{ .sec = -1, .nsec = 750000000 }, try time("-0.25"));
}
