//! The handlers that move one file and start no program.

const std = @import("std");
const linux = std.os.linux;
const gate = @import("gate.zig");
const Request = @import("request.zig").Request;

var piece: [64 * 1024]u8 = undefined;

/// Copies a range of the file to standard output.
pub fn read(request: Request) void {
    const file: i32 = @intCast(gate.must(.file, linux.openat(linux.AT.FDCWD, request.argv[0].?, .{ .NOFOLLOW = true }, 0)));
    _ = gate.must(.file, linux.lseek(file, @intCast(request.offset_bytes), linux.SEEK.SET));
    copy(file, linux.STDOUT_FILENO, request.length_bytes);
}

/// Copies standard input to a new file.
pub fn write(request: Request) void {
    const path = std.mem.span(request.argv[0].?);
    makeParents(path);
    const flags: linux.O = .{ .ACCMODE = .WRONLY, .CREAT = true, .EXCL = true };
    const file: i32 = @intCast(gate.must(.file, linux.openat(linux.AT.FDCWD, path, flags, 0o644)));
    copy(linux.STDIN_FILENO, file, request.length_bytes);
}

fn copy(from: i32, to: i32, max_bytes: u64) void {
    var left_bytes = max_bytes;
    while (left_bytes > 0) {
        const count = gate.must(.file, linux.read(from, &piece, @min(piece.len, left_bytes)));
        if (count == 0) return;
        var written: usize = 0;
        while (written < count) {
            written += gate.must(.file, linux.write(to, piece[written..].ptr, count - written));
        }
        left_bytes -= count;
    }
}

/// A folder that cannot be made shows as an error in what uses the path next.
pub fn makeParents(path: [:0]u8) void {
    for (path[1..]) |*byte| {
        if (byte.* != '/') continue;
        byte.* = 0;
        _ = linux.mkdirat(linux.AT.FDCWD, path.ptr, 0o755);
        byte.* = '/';
    }
}

/// Changes to a folder, making it first if it is missing.
pub fn enter(path: [:0]u8) usize {
    const result = linux.chdir(path);
    if (linux.E.init(result) != .NOENT) return result;
    makeParents(path);
    _ = linux.mkdirat(linux.AT.FDCWD, path, 0o755);
    return linux.chdir(path);
}
