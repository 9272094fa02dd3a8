//! `pack`: writes files, folders and symlinks to stdout as a pax tar. Sockets, pipes and devices are left out.

const std = @import("std");
const linux = std.os.linux;
const json = @import("json.zig");
const system = @import("system.zig");
const tar = @import("tar.zig");
const tree = @import("tree.zig");

const Text = system.Text;
const zeros: [2 * tar.block_bytes]u8 = @splat(0);
const octal_max = (1 << 33) - 1;

var output: Text = .{};
/// For tar libraries that hold names only as text.
var escapes_names = false;
var piece: [128 * 1024]u8 = undefined;

pub fn run(path: [:0]const u8, escaped: bool) void {
    escapes_names = escaped;
    addContent(path, "");
    finish();
}

/// Packs `path` itself, of whatever kind, under another name.
pub fn entry(path: [:0]const u8, name: []const u8) void {
    if (add(system.cwd, path, name)) addContent(path, name);
    finish();
}

fn finish() void {
    output.add(&zeros);
    output.flush();
}

fn addContent(path: [:0]const u8, prefix: []const u8) void {
    var walk: tree.Walk = .init(prefix);
    walk.mustEnter(system.cwd, path);
    while (walk.next()) |step| {
        if (!step.left and add(step.folder, step.name, step.path)) walk.mustEnter(step.folder, step.name);
    }
}

/// Says whether it was a folder.
fn add(folder: i32, name: [:0]const u8, path: []const u8) bool {
    if (output.bytes().len >= piece.len) output.flush();
    var status: linux.Stat = undefined;
    const looked = linux.fstatat(folder, name, &status, linux.AT.SYMLINK_NOFOLLOW);
    if (system.E.init(looked) == .NOENT) return false;
    system.check(looked, path);
    var name_in_tar: Text = .{};
    defer name_in_tar.free();
    var target: Text = .{};
    defer target.free();
    var described: tar.Entry = .{ .kind = .file, .name = spell(&name_in_tar, path), .target = "", .mode = @truncate(status.mode), .modified = status.mtim };
    switch (status.mode & linux.S.IFMT) {
        linux.S.IFREG => addFile(folder, name, described),
        linux.S.IFDIR => {
            described.kind = .folder;
            addHeader(&output, described, 0);
        },
        linux.S.IFLNK => {
            described.kind = .symlink;
            described.target = spell(&target, tree.readLink(folder, name));
            addHeader(&output, described, 0);
        },
        else => {},
    }
    return described.kind == .folder;
}

fn spell(text: *Text, name: []const u8) [:0]const u8 {
    if (escapes_names) json.escape(text, name) else text.add(name);
    return text.terminated();
}

fn addFile(folder: i32, name: [:0]const u8, described: tar.Entry) void {
    const file = system.descriptor(linux.openat(folder, name, .{ .NOFOLLOW = true, .NONBLOCK = true }, 0), described.name);
    defer system.close(file);
    var status: linux.Stat = undefined;
    system.check(linux.fstat(file, &status), described.name);
    const size: u64 = @intCast(status.size);
    addHeader(&output, described, size);
    var left = size;
    while (left > 0) {
        const bytes = system.read(file, piece[0..@min(left, piece.len)], described.name);
        if (bytes.len == 0) system.refuse(.IO, described.name, "The file shrank while it was read");
        output.add(bytes);
        if (output.bytes().len >= piece.len) output.flush();
        left -= bytes.len;
    }
    output.add(zeros[0..tar.padding(size)]);
}

pub fn addHeader(out: *Text, described: tar.Entry, size: u64) void {
    var records: Text = .{};
    defer records.free();
    const long_name, const long_target = .{ described.name.len > 100, described.target.len > 100 };
    const is_text = std.unicode.utf8ValidateSlice(described.name) and std.unicode.utf8ValidateSlice(described.target);
    if ((long_name or long_target) and !is_text) addRecord(&records, "hdrcharset=BINARY", .{});
    if (long_name) addRecord(&records, "path={s}", .{described.name});
    if (long_target) addRecord(&records, "linkpath={s}", .{described.target});
    if (size > octal_max) addRecord(&records, "size={d}", .{size});
    const seconds = std.math.clamp(described.modified.sec, 0, octal_max);
    if (seconds != described.modified.sec or described.modified.nsec != 0) {
        const time = @as(i128, described.modified.sec) * std.time.ns_per_s + described.modified.nsec;
        addRecord(&records, "mtime={s}{d}.{d:0>9}", .{ if (time < 0) "-" else "", @abs(time) / std.time.ns_per_s, @abs(time) % std.time.ns_per_s });
    }
    if (records.bytes().len > 0) {
        addBlock(out, 'x', "PaxHeader", "", 0o644, records.bytes().len, 0);
        out.add(records.bytes());
        out.add(zeros[0..tar.padding(records.bytes().len)]);
    }
    const kind: u8 = switch (described.kind) {
        .folder => '5',
        .symlink => '2',
        else => '0',
    };
    addBlock(out, kind, described.name, described.target, described.mode, if (size > octal_max) 0 else size, @intCast(seconds));
}

/// A record's length counts its own digits.
fn addRecord(records: *Text, comptime format: []const u8, arguments: anytype) void {
    const rest = std.fmt.count(" " ++ format ++ "\n", arguments);
    const length = rest + std.fmt.count("{d}", .{rest + std.fmt.count("{d}", .{rest})});
    records.print("{d} " ++ format ++ "\n", .{length} ++ arguments);
}

fn addBlock(out: *Text, kind: u8, name: []const u8, target: []const u8, mode: u12, size: u64, seconds: u64) void {
    var header = std.mem.zeroInit(tar.Header, .{ .kind = kind, .magic = tar.Header.ustar.* });
    @memcpy(header.name[0..@min(name.len, 100)], name[0..@min(name.len, 100)]);
    @memcpy(header.target[0..@min(target.len, 100)], target[0..@min(target.len, 100)]);
    setOctal(&header.mode, mode);
    setOctal(&header.uid, 0);
    setOctal(&header.gid, 0);
    setOctal(&header.size, size);
    setOctal(&header.mtime, seconds);
    seal(&header);
    out.add(std.mem.asBytes(&header));
}

pub fn seal(header: *tar.Header) void {
    header.checksum[7] = ' ';
    setOctal(header.checksum[0..7], @intCast(header.sum(u8)));
}

fn setOctal(field: []u8, value: u64) void {
    field[std.fmt.printInt(field, value, 8, .lower, .{ .width = field.len - 1, .fill = '0' })] = 0;
}
