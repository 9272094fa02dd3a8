//! Verbs on files.

const std = @import("std");
const linux = std.os.linux;
const step = @import("step.zig");
const Error = step.Error;
const Words = step.Words;
const here = step.here;
const must = step.must;

const search_depth_max = 12;
const search_entries_max = 200_000;
const skipped_folders_max = 4096;
/// NFS, 9p and FUSE, where a search could take hours.
const remote_file_systems = [_]u64{ 0x6969, 0x01021997, 0x65735546 };

/// PATH: opens it for reading.
pub fn read(words: *Words) Error!void {
    _ = try step.open(try words.text(), .{ .NONBLOCK = true });
}

/// PATH: opens it for writing, and writes nothing.
pub fn open_to_write(words: *Words) Error!void {
    _ = try step.open(try words.text(), .{ .ACCMODE = .WRONLY, .TRUNC = true });
}

/// PATH: makes a file, and removes it again.
pub fn create(words: *Words) Error!void {
    const path = try words.text();
    _ = try step.create(path);
    try must(linux.unlinkat(here, path, 0));
}

/// PATH CONTENT: makes a file that stays.
pub fn put(words: *Words) Error!void {
    const file = try step.create(try words.text());
    const content = try words.text();
    try must(linux.write(file, content.ptr, content.len));
}

/// PATH MODE
pub fn chmod(words: *Words) Error!void {
    try must(linux.fchmodat(here, try words.text(), try words.number(u32), 0));
}

/// PATH TARGET: puts a symlink there, and moves aside what was there.
pub fn symlink(words: *Words) Error!void {
    const path = try words.text();
    var buffer: [4096]u8 = undefined;
    const aside = std.fmt.bufPrintZ(&buffer, "{s}.aside", .{path}) catch return step.failWith(.NAMETOOLONG);
    _ = linux.renameat(here, path, here, aside);
    try must(linux.symlinkat(try words.text(), here, path));
}

/// OLD NEW
pub fn link(words: *Words) Error!void {
    try must(linux.linkat(here, try words.text(), here, try words.text(), 0));
}

/// PATH MODE DEVICE
pub fn mknod(words: *Words) Error!void {
    try must(linux.mknodat(here, try words.text(), try words.number(u32), try words.number(u32)));
}

/// PATH BYTES: a file that is all hole.
pub fn sparse(words: *Words) Error!void {
    try must(linux.ftruncate(try step.create(try words.text()), try words.number(i64)));
}

/// PATH DEPTH TARGET: folders within folders, with a symlink at the bottom and mode 000 at the top.
pub fn nest(words: *Words) Error!void {
    const path = try words.text();
    try must(linux.mkdirat(here, path, 0o755));
    try must(linux.chdir(path));
    for (0..try words.number(u16)) |_| {
        try must(linux.mkdirat(here, "deeper-down", 0o755));
        try must(linux.chdir("deeper-down"));
    }
    try must(linux.symlinkat(try words.text(), here, "link"));
    try must(linux.fchmodat(here, path, 0, 0));
}

/// SOURCE TARGET
pub fn copy(words: *Words) Error!void {
    const source = try step.open(try words.text(), .{});
    try must(linux.sendfile(try step.create(try words.text()), source, null, 16 << 20));
}

/// PATH: what the dynamic loader does to run a file.
pub fn map(words: *Words) Error!void {
    const file = try step.open(try words.text(), .{});
    try must(linux.mmap(null, 4096, linux.PROT.READ | linux.PROT.EXEC, .{ .TYPE = .PRIVATE }, file, 0));
}

/// CONTENT SKIPPED...: looks through all that can be seen for a file that holds this. ENOENT if none does.
pub fn search(words: *Words) Error!void {
    const content = try words.text();
    var skipped: [skipped_folders_max]Identity = undefined;
    var skipped_count: usize = 0;
    while (words.next()) |path| {
        if (skipped_count == skipped.len) break;
        skipped[skipped_count] = Identity.of(here, path) orelse continue;
        skipped_count += 1;
    }
    var stack: [search_depth_max]step.Listing = undefined;
    stack[0] = .{ .folder = try step.open("/", .{ .DIRECTORY = true }) };
    var depth: usize = 1;
    for (0..search_entries_max) |_| {
        if (depth == 0) return step.failWith(.NOENT);
        const listing = &stack[depth - 1];
        const entry = listing.next() orelse {
            _ = linux.close(listing.folder);
            depth -= 1;
            continue;
        };
        const identity = Identity.of(listing.folder, entry.name) orelse continue;
        if (entry.kind == linux.DT.REG and identity.size == content.len) {
            if (step.holds(listing.folder, entry.name, content)) return;
        }
        if (entry.kind != linux.DT.DIR or depth == stack.len or identity.isAmong(skipped[0..skipped_count])) continue;
        stack[depth] = .{ .folder = openLocalFolder(listing.folder, entry.name) orelse continue };
        depth += 1;
    }
    return step.fail("too many files in sight");
}

const Identity = struct {
    device: u64,
    inode: u64,
    size: i64,

    fn of(folder: i32, path: [*:0]const u8) ?Identity {
        var status: linux.Stat = undefined;
        if (!step.succeeded(linux.fstatat(folder, path, &status, linux.AT.SYMLINK_NOFOLLOW))) return null;
        return .{ .device = status.dev, .inode = status.ino, .size = status.size };
    }

    fn isAmong(identity: Identity, others: []const Identity) bool {
        for (others) |other| if (other.device == identity.device and other.inode == identity.inode) return true;
        return false;
    }
};

fn openLocalFolder(parent: i32, name: [*:0]const u8) ?i32 {
    const folder = linux.openat(parent, name, .{ .DIRECTORY = true, .NOFOLLOW = true }, 0);
    if (!step.succeeded(folder)) return null;
    var statfs: [15]u64 = @splat(0);
    _ = linux.syscall2(.fstatfs, folder, @intFromPtr(&statfs));
    if (std.mem.indexOfScalar(u64, &remote_file_systems, statfs[0]) == null) return @intCast(folder);
    _ = linux.close(@intCast(folder));
    return null;
}
