//! Walks, makes and removes trees of folders. No link below the start is followed.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");

const Text = system.Text;

/// Depth first, and by name in each folder. The caller chooses which folders to `enter`.
pub const Walk = struct {
    path: Text = .{},
    levels: std.ArrayList(Level) = .empty,

    const Level = struct { folder: i32, path_length: usize, names: Text, sorted: [][:0]const u8, done: usize = 0 };

    /// `left` is the second visit of a folder that was entered, after all that it holds.
    pub const Step = struct { folder: i32, name: [:0]const u8, path: [:0]const u8, left: bool };

    /// Paths begin with `prefix` and a slash, unless it is empty.
    pub fn init(prefix: []const u8) Walk {
        var walk: Walk = .{};
        walk.path.add(prefix);
        return walk;
    }

    /// Goes into the start, or into the folder of the last step.
    pub fn enter(walk: *Walk, parent: i32, name: [:0]const u8) system.E {
        const opened = linux.openat(parent, name, .{ .DIRECTORY = true, .NOFOLLOW = walk.levels.items.len > 0, .CLOEXEC = true }, 0);
        if (!system.ok(opened)) return .init(opened);
        var level: Level = .{ .folder = @intCast(opened), .path_length = walk.path.bytes().len, .names = .{}, .sorted = &.{} };
        const errno = readNames(level.folder, &level.names);
        if (errno != .SUCCESS) {
            system.close(level.folder);
            level.names.free();
            return errno;
        }
        level.sorted = system.allocated(system.heap.alloc([:0]const u8, std.mem.count(u8, level.names.bytes(), "\x00")));
        var offset: usize = 0;
        for (level.sorted) |*slot| {
            slot.* = std.mem.span(@as([*:0]const u8, @ptrCast(level.names.bytes()[offset..])));
            offset += slot.len + 1;
        }
        std.sort.heap([:0]const u8, level.sorted, {}, before);
        system.allocated(walk.levels.append(system.heap, level));
        return .SUCCESS;
    }

    pub fn mustEnter(walk: *Walk, parent: i32, name: [:0]const u8) void {
        const errno = walk.enter(parent, name);
        if (errno != .SUCCESS) system.fail(errno, if (walk.levels.items.len > 0) walk.path.bytes() else name);
    }

    /// The last call, which gives null, frees the walk.
    pub fn next(walk: *Walk) ?Step {
        const left = if (walk.levels.getLastOrNull()) |last| last.done == last.sorted.len else false;
        if (left) {
            var finished = walk.levels.pop().?;
            system.close(finished.folder);
            system.heap.free(finished.sorted);
            finished.names.free();
        }
        if (walk.levels.items.len == 0) {
            walk.levels.clearAndFree(system.heap);
            walk.path.free();
            return null;
        }
        const level = &walk.levels.items[walk.levels.items.len - 1];
        if (!left) level.done += 1;
        const name = level.sorted[level.done - 1];
        walk.path.cut(level.path_length);
        if (level.path_length > 0 and walk.path.bytes()[level.path_length - 1] != '/') walk.path.add("/");
        walk.path.add(name);
        return .{ .folder = level.folder, .name = name, .path = walk.path.terminated(), .left = left };
    }

    fn before(_: void, one: [:0]const u8, other: [:0]const u8) bool {
        return std.mem.lessThan(u8, one, other);
    }
};

var records: [32 * 1024]u8 align(8) = undefined;

fn readNames(folder: i32, names: *Text) system.E {
    while (true) {
        const filled = linux.getdents64(folder, &records, records.len);
        if (filled == 0 or !system.ok(filled)) return .init(filled);
        var offset: usize = 0;
        while (offset < filled) {
            const record: *align(1) const linux.dirent64 = @ptrCast(&records[offset]);
            const name = std.mem.sliceTo(records[offset + @offsetOf(linux.dirent64, "name") ..], 0);
            if (!isDots(name)) names.add(name.ptr[0 .. name.len + 1]);
            offset += record.reclen;
        }
    }
}

/// Whether `name` is one of those that name no entry of a folder: "", "." and "..".
pub fn isDots(name: []const u8) bool {
    return std.mem.startsWith(u8, "..", name);
}

/// Null if nothing is there.
pub fn look(folder: i32, name: [:0]const u8) ?linux.Stat {
    var status: linux.Stat = undefined;
    return if (system.ok(linux.fstatat(folder, name, &status, linux.AT.SYMLINK_NOFOLLOW))) status else null;
}

pub fn isFolder(folder: i32, name: [:0]const u8) bool {
    return linux.S.ISDIR((look(folder, name) orelse return false).mode);
}

var target: [system.path_max]u8 = undefined;

/// Lasts until the next call.
pub fn readLink(folder: i32, name: [:0]const u8) []const u8 {
    const length = linux.readlinkat(folder, name, &target, target.len);
    return if (system.ok(length)) target[0..length] else "";
}

/// A folder that cannot be made for another reason than a missing one ends the program.
pub fn makeParents(path: [:0]u8) void {
    for (path, 0..) |*byte, index| {
        if (byte.* != '/' or index == 0) continue;
        byte.* = 0;
        const errno: system.E = .init(linux.mkdirat(system.cwd, path, 0o777));
        byte.* = '/';
        if (errno != .SUCCESS and errno != .EXIST) system.fail(errno, path);
    }
}

/// Removes an entry with all that it holds, even in folders that are read-only.
pub fn remove(parent: i32, name: [:0]const u8, subject: []const u8) void {
    const errno: system.E = .init(linux.unlinkat(parent, name, 0));
    if (errno == .SUCCESS) return;
    if (errno != .ISDIR) system.fail(errno, subject);
    var walk: Walk = .init(subject);
    enterToEmpty(&walk, parent, name);
    while (walk.next()) |step| {
        switch (system.E.init(linux.unlinkat(step.folder, step.name, if (step.left) linux.AT.REMOVEDIR else 0))) {
            .SUCCESS, .NOENT => {},
            .ISDIR => enterToEmpty(&walk, step.folder, step.name),
            else => |other| system.fail(other, step.path),
        }
    }
    system.check(linux.unlinkat(parent, name, linux.AT.REMOVEDIR), subject);
}

fn enterToEmpty(walk: *Walk, parent: i32, name: [:0]const u8) void {
    if (look(parent, name)) |status| {
        if (status.mode & 0o700 != 0o700) _ = linux.fchmodat(parent, name, status.mode | 0o700, 0);
    }
    walk.mustEnter(parent, name);
}
