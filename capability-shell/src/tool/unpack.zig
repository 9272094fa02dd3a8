//! `unpack` and `unpack-layer`: apply the tar on stdin to a folder. Devices, owners, setuid and setgid bits and extended
//! attributes are left out.

const std = @import("std");
const linux = std.os.linux;
const paths = @import("root.zig");
const system = @import("system.zig");
const tar = @import("tar.zig");
const tree = @import("tree.zig");

const Text = system.Text;
const whiteout_prefix = ".wh.";
const opaque_marker = ".wh..wh..opq";

/// Only a layer has whiteouts, replaces whole folders, and sets the mode of the root.
pub const Style = enum { plain, layer };

var style: Style = .plain;
var root: paths.Root = undefined;
var input: [256 * 1024]u8 = undefined;
/// Hashes of the real paths that this tar has made, and of the folders above them. Its own whiteouts spare these.
var made: std.AutoHashMapUnmanaged(u64, void) = .empty;

/// The folder of the last entry, which most often is that of the next.
const parent = struct {
    var name: Text = .{};
    var real: Text = .{};
    var folder: ?i32 = null;
    var modified: ?linux.timespec = null;

    fn enter(wanted: []const u8, make: bool) ?i32 {
        if (folder != null and std.mem.eql(u8, wanted, name.bytes())) return folder;
        leave();
        folder = root.open(wanted, &real, make) orelse return null;
        name.set(wanted);
        var status: linux.Stat = undefined;
        system.check(linux.fstat(folder.?, &status), wanted);
        root.unlock(real.terminated(), status.mode);
        const keeps_time = style == .layer or (real.bytes().len > 1 and wasMade(real.bytes()));
        modified = if (keeps_time) status.mtim else null;
        return folder;
    }

    fn leave() void {
        system.close(folder orelse return);
        folder = null;
        if (modified) |time| setTime(root.folder, real.terminated(), time);
    }
};

fn fill() []const u8 {
    return system.read(0, &input, "stdin");
}

pub fn run(path: [:0]u8, chosen: Style, escaped: bool) void {
    style = chosen;
    if (style == .plain) tree.makeParents(system.print("{s}/", .{path}));
    root = .{ .folder = system.descriptor(linux.openat(system.cwd, path, .{ .PATH = true, .DIRECTORY = true }, 0), path) };
    _ = linux.syscall1(.umask, 0);
    var reader: tar.Reader = .{ .fill = fill, .may_end_early = style == .layer, .escaped = escaped };
    applyAll(&reader) catch |problem| system.refuse(.INVAL, path, tar.explain(problem));
    parent.leave();
    root.lock();
}

fn applyAll(reader: *tar.Reader) tar.Error!void {
    var cleaned: Text = .{};
    var real: Text = .{};
    while (try reader.next()) |entry| {
        const place = paths.clean(&cleaned, entry.name);
        if (place.name.len == 0) {
            if (entry.kind != .folder) system.refuse(.INVAL, entry.name, "The tar would replace its own root");
            parent.leave();
            if (style == .layer) describeFolder(root.folder, ".", ".", entry);
        } else if (style == .layer and std.mem.startsWith(u8, place.name, whiteout_prefix)) {
            const folder = parent.enter(place.parent, false) orelse continue;
            whiteOut(folder, place.name);
        } else {
            const folder = parent.enter(place.parent, true).?;
            real.set(parent.real.bytes());
            real.print("/{s}", .{place.name});
            try apply(reader, entry, folder, place.name, real.bytes());
            noteMade(real.bytes());
        }
    }
}

fn apply(reader: *tar.Reader, entry: tar.Entry, folder: i32, name: [:0]const u8, real: []const u8) tar.Error!void {
    var result = create(entry, folder, name);
    if (system.E.init(result) == .EXIST) {
        const is_folder = tree.isFolder(folder, name);
        if (is_folder and entry.kind == .folder) return describeFolder(folder, name, real, entry);
        if (is_folder and style == .plain) system.fail(.ISDIR, entry.name);
        remove(folder, name, entry.name);
        result = create(entry, folder, name);
    }
    system.check(result, entry.name);
    switch (entry.kind) {
        .file => {
            const file: i32 = @intCast(result);
            defer system.close(file);
            while (try reader.content()) |bytes| system.write(file, bytes, entry.name);
            setTime(file, null, entry.modified);
        },
        .folder => describeFolder(folder, name, real, entry),
        .symlink, .fifo => setTime(folder, name, entry.modified),
        .hard_link, .device => {},
    }
}

/// None of these calls follows or replaces what is there.
fn create(entry: tar.Entry, folder: i32, name: [:0]const u8) usize {
    const mode: u32 = entry.mode & 0o1777;
    return switch (entry.kind) {
        .file => linux.openat(folder, name, .{ .ACCMODE = .WRONLY, .CREAT = true, .EXCL = true }, mode),
        .folder => linux.mkdirat(folder, name, 0o700),
        .symlink => linux.symlinkat(entry.target, folder, name),
        .fifo => linux.mknodat(folder, name, linux.S.IFIFO | mode, 0),
        .hard_link => link(entry, folder, name),
        .device => if (tree.look(folder, name) == null) 0 else 0 -% @as(usize, @intFromEnum(system.E.EXIST)),
    };
}

fn link(entry: tar.Entry, folder: i32, name: [:0]const u8) usize {
    var cleaned: Text = .{};
    defer cleaned.free();
    var real: Text = .{};
    defer real.free();
    const place = paths.clean(&cleaned, entry.target);
    const missing = "It is a hard link to a file that is not in the tree";
    const source = root.open(place.parent, &real, false) orelse system.refuse(.NOENT, entry.name, missing);
    defer system.close(source);
    if (tree.look(root.folder, real.terminated())) |status| root.unlock(real.terminated(), status.mode);
    const result = linux.linkat(source, place.name, folder, name, 0);
    return if (system.E.init(result) == .NOENT) system.refuse(.NOENT, entry.name, missing) else result;
}

fn describeFolder(folder: i32, name: [:0]const u8, real: []const u8, entry: tar.Entry) void {
    const mode = entry.mode & 0o1777;
    system.check(linux.fchmodat(folder, name, mode | 0o700, 0), entry.name);
    root.lockLater(real, mode);
    setTime(folder, name, entry.modified);
}

fn setTime(file: i32, name: ?[:0]const u8, time: linux.timespec) void {
    const flags: u32 = if (name == null) 0 else linux.AT.SYMLINK_NOFOLLOW;
    system.check(linux.utimensat(file, if (name) |given| given.ptr else null, &.{ time, time }, flags), name orelse "utimensat");
}

fn remove(folder: i32, name: [:0]const u8, subject: []const u8) void {
    tree.remove(folder, name, subject);
    // The way to the parent may have led through it.
    parent.name.cut(0);
}

fn whiteOut(folder: i32, marker: [:0]const u8) void {
    var real: Text = .{};
    defer real.free();
    real.add(parent.real.bytes());
    if (std.mem.eql(u8, marker, opaque_marker)) return removeOlder(real.terminated());
    const name = marker[whiteout_prefix.len..];
    if (tree.isDots(name)) system.refuse(.INVAL, marker, "This whiteout names no file");
    real.print("/{s}", .{name});
    const status = tree.look(folder, name) orelse return;
    if (!wasMade(real.bytes())) return remove(folder, name, real.bytes());
    if (!linux.S.ISDIR(status.mode)) return;
    root.unlock(real.terminated(), status.mode);
    removeOlder(real.terminated());
}

/// Empties a folder of all that earlier layers put there.
fn removeOlder(real: [:0]const u8) void {
    var walk: tree.Walk = .init(real);
    walk.mustEnter(root.folder, real);
    while (walk.next()) |step| {
        if (step.left) continue;
        if (!wasMade(step.path)) {
            remove(step.folder, step.name, step.path);
        } else if (tree.look(step.folder, step.name)) |status| {
            if (!linux.S.ISDIR(status.mode)) continue;
            root.unlock(step.path, status.mode);
            walk.mustEnter(step.folder, step.name);
        }
    }
}

fn wasMade(real: []const u8) bool {
    return made.contains(std.hash.Wyhash.hash(0, real));
}

fn noteMade(real: []const u8) void {
    var path: ?[]const u8 = real;
    while (path) |next| : (path = std.fs.path.dirname(next)) {
        if (system.allocated(made.getOrPut(system.heap, std.hash.Wyhash.hash(0, next))).found_existing) return;
    }
}
