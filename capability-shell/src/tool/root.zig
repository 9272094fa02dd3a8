//! The folder that a tar is unpacked in, which is `/` to every name and link in it.
//! A *real* path starts with "." for this folder, and has no link in it.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");
const tree = @import("tree.zig");

const Text = system.Text;
const links_max = 255;

pub const Root = struct {
    folder: i32,
    /// The modes that folders get at the end. Until then their owner may do anything, as it has no capability.
    locked: std.StringArrayHashMapUnmanaged(u32) = .empty,

    /// Opens the folder at the cleaned path `name`, and gives its real path. Without `create`, null if there is none.
    pub fn open(root: *Root, name: []const u8, real: *Text, create: bool) ?i32 {
        real.set(name);
        var opened = root.openReal(real.terminated());
        if (!system.ok(opened)) {
            root.resolve(name, real);
            if (create) root.make(real.terminated());
            opened = root.openReal(real.terminated());
        }
        const errno: system.E = .init(opened);
        return if (!create and (errno == .NOENT or errno == .NOTDIR)) null else system.descriptor(opened, name);
    }

    fn openReal(root: Root, real: [:0]const u8) usize {
        const no_symlinks, const in_root = .{ 0x04, 0x10 };
        const flags: u32 = @bitCast(linux.O{ .PATH = true, .DIRECTORY = true });
        const how = [3]u64{ flags, 0, no_symlinks | in_root };
        return linux.syscall4(.openat2, @intCast(root.folder), @intFromPtr(real.ptr), @intFromPtr(&how), @sizeOf(@TypeOf(how)));
    }

    /// Follows links by hand, since their targets need not exist yet, and whiteouts go by real paths.
    fn resolve(root: *Root, name: []const u8, real: *Text) void {
        var pending: Text = .{};
        defer pending.free();
        pending.print("{s}/", .{name});
        real.set(".");
        var links: usize = 0;
        while (std.mem.indexOfScalar(u8, pending.bytes(), '/')) |slash| {
            const parent_length = real.bytes().len;
            addComponent(real, pending.bytes()[0..slash]);
            pending.dropFirst(slash + 1);
            const status = tree.look(root.folder, real.terminated()) orelse continue;
            if (linux.S.ISDIR(status.mode)) root.unlock(real.terminated(), status.mode);
            if (!linux.S.ISLNK(status.mode)) continue;
            links += 1;
            if (links > links_max) system.fail(.LOOP, name);
            const target = tree.readLink(root.folder, real.terminated());
            real.cut(if (std.fs.path.isAbsolute(target)) 1 else parent_length);
            for ([_][]const u8{ "/", target }) |bytes| system.allocated(pending.list.insertSlice(system.heap, 0, bytes));
        }
    }

    fn make(root: *Root, real: [:0]u8) void {
        for (1..real.len + 1) |end| {
            const byte = real[end];
            if (byte != '/' and byte != 0) continue;
            real[end] = 0;
            const errno: system.E = .init(linux.mkdirat(root.folder, real, 0o755));
            real[end] = byte;
            if (errno == .SUCCESS) root.forget(real[0..end]) else if (errno != .EXIST) system.fail(errno, real);
        }
    }

    /// Opens up a folder that has this mode now.
    pub fn unlock(root: *Root, real: [:0]const u8, mode: u32) void {
        if (mode & 0o700 == 0o700) return;
        if (system.ok(linux.fchmodat(root.folder, real, mode | 0o700, 0))) root.lockLater(real, mode);
    }

    pub fn lockLater(root: *Root, real: []const u8, mode: u32) void {
        root.forget(real);
        if (mode & 0o700 != 0o700) system.allocated(root.locked.put(system.heap, system.allocated(system.heap.dupe(u8, real)), mode));
    }

    fn forget(root: *Root, real: []const u8) void {
        if (root.locked.fetchSwapRemove(real)) |old| system.heap.free(old.key);
    }

    /// Deepest first, while the way there is still open.
    pub fn lock(root: *Root) void {
        const paths = system.allocated(system.heap.dupe([]const u8, root.locked.keys()));
        std.sort.heap([]const u8, paths, {}, longer);
        var real: Text = .{};
        for (paths) |path| {
            real.set(path);
            const still_there = root.openReal(real.terminated());
            if (!system.ok(still_there)) continue;
            system.close(@intCast(still_there));
            system.check(linux.fchmodat(root.folder, real.terminated(), root.locked.get(path).?, 0), path);
        }
    }

    fn longer(_: void, one: []const u8, other: []const u8) bool {
        return one.len > other.len;
    }
};

fn addComponent(path: *Text, component: []const u8) void {
    if (std.mem.eql(u8, component, "..")) path.cut(std.mem.lastIndexOfScalar(u8, path.bytes(), '/') orelse 1);
    if (tree.isDots(component)) return;
    path.add("/");
    path.add(component);
}

/// A name from a tar, without its dots and extra slashes. `name` is empty for the root itself.
pub fn clean(path: *Text, given: []const u8) struct { parent: []const u8, name: [:0]const u8 } {
    path.set(".");
    var components = std.mem.splitScalar(u8, given, '/');
    while (components.next()) |component| addComponent(path, component);
    const whole = path.terminated();
    const slash = std.mem.lastIndexOfScalar(u8, whole, '/') orelse return .{ .parent = whole, .name = "" };
    return .{ .parent = whole[0..slash], .name = whole[slash + 1 ..] };
}

test "no name leads above the root" {
    var path: Text = .{};
    for ([_][3][]const u8{ .{ "../../a", ".", "a" }, .{ "/a//b/./c/", "./a/b", "c" }, .{ "a/../..", ".", "" }, .{ "a/...", "./a", "..." } }) |case| {
        const cleaned = clean(&path, case[0]);
        try std.testing.expectEqualStrings(case[1], cleaned.parent);
        try std.testing.expectEqualStrings(case[2], cleaned.name);
    }
}
