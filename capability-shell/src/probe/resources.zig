//! Verbs that press against a limit. Each stops by itself at the bound that it is given.

const std = @import("std");
const linux = std.os.linux;
const step = @import("step.zig");
const Error = step.Error;
const Words = step.Words;
const must = step.must;

const page_bytes = 4096;
var block: [256 << 10]u8 align(page_bytes) = undefined;

/// COUNT: every process forks as fast as it can, until there are this many or a fork is refused.
pub fn forks(words: *Words) Error!void {
    const count = try words.number(u32);
    const Tally = struct { claimed: std.atomic.Value(u32), settled: std.atomic.Value(u32) };
    const tally = step.shared(Tally) catch return step.failWith(.NOMEM);
    while (tally.claimed.fetchAdd(1, .seq_cst) < count) {
        const child = step.fork() catch 1;
        if (child != 0) _ = tally.settled.fetchAdd(1, .seq_cst);
    }
    // None may end before the last fork has been tried, or it would make room for that one.
    for (0..600) |_| {
        if (tally.settled.load(.seq_cst) == count) break;
        step.sleepMs(50);
    }
    var status: u32 = 0;
    for (0..count) |_| if (!step.succeeded(linux.wait4(-1, &status, 0, null))) break;
}

/// BYTES: touches this much memory.
pub fn memory(words: *Words) Error!void {
    const bytes = try words.number(usize);
    const access = linux.PROT.READ | linux.PROT.WRITE;
    const address = try step.check(linux.mmap(null, bytes, access, .{ .TYPE = .PRIVATE, .ANONYMOUS = true }, -1, 0));
    const region: [*]volatile u8 = @ptrFromInt(address);
    for (0..bytes / page_bytes) |page| region[page * page_bytes] = 1;
}

/// PROCESSES MILLISECONDS: keeps them busy, and reports their CPU time and the time that passed, in ms.
pub fn spin(words: *Words) Error!void {
    const processes = try words.number(u8);
    const start_ms = step.nowMs();
    const end_ms = start_ms + try words.number(u32);
    for (0..processes) |_| {
        if (try step.fork() != 0) continue;
        while (step.nowMs() < end_ms) {}
        linux.exit_group(0);
    }
    for (0..processes) |_| _ = try step.wait(-1);
    var usage: linux.rusage = undefined;
    try must(linux.getrusage(linux.rusage.CHILDREN, &usage));
    const used_ms = (usage.utime.sec + usage.stime.sec) * 1000 + @divTrunc(usage.utime.usec + usage.stime.usec, 1000);
    step.report("{d} {d}", .{ used_ms, step.nowMs() - start_ms });
}

/// PATH BYTES: reserves this much disk, which writes nothing, and gives it back.
pub fn allocate(words: *Words) Error!void {
    const path = try words.text();
    const file = try step.create(path);
    try must(linux.unlinkat(step.here, path, 0));
    defer _ = linux.ftruncate(file, 0);
    try must(linux.fallocate(file, 0, 0, try words.number(i64)));
}

/// FOLDER COUNT: makes this many empty files.
pub fn fill(words: *Words) Error!void {
    try must(linux.chdir(try words.text()));
    for (0..try words.number(u32)) |index| {
        var buffer: [32]u8 = undefined;
        _ = linux.close(try step.create(std.fmt.bufPrintZ(&buffer, "empty-{d}", .{index}) catch unreachable));
    }
}

/// FOLDER: reports how many inodes the kernel allows there. Under a project quota, that is the quota.
pub fn inodes(words: *Words) Error!void {
    var statfs: [15]u64 = undefined;
    try must(linux.syscall2(.statfs, @intFromPtr((try words.text()).ptr), @intFromPtr(&statfs)));
    step.report("{d}", .{statfs[5]});
}

/// PATH BYTES: writes one block over and over, past the page cache. Reports the bytes and the ms.
pub fn write_direct(words: *Words) Error!void {
    const file = try step.open(try words.text(), .{ .ACCMODE = .WRONLY, .CREAT = true, .EXCL = true, .DIRECT = true });
    const blocks = try words.number(u64) / block.len + 1;
    const start_ms = step.nowMs();
    for (0..blocks) |_| try must(linux.pwrite(file, &block, block.len, 0));
    step.report("{d} {d}", .{ blocks * block.len, step.nowMs() - start_ms });
}

/// BYTES: writes this much to standard error.
pub fn flood(words: *Words) Error!void {
    @memset(&block, '.');
    for (0..try words.number(u64) / block.len + 1) |_| try must(linux.write(2, &block, block.len));
}

/// MILLISECONDS: makes standard output readable, then waits in a call that holds its pipe's lock.
pub fn jam(words: *Words) Error!void {
    const wait_ms = try words.number(u32);
    var idle: [2]i32 = undefined;
    try must(linux.socketpair(linux.AF.UNIX, linux.SOCK.STREAM, 0, &idle));
    const patience: linux.timeval = .{ .sec = wait_ms / 1000, .usec = wait_ms % 1000 * 1000 };
    try must(linux.setsockopt(idle[0], linux.SOL.SOCKET, linux.SO.RCVTIMEO, std.mem.asBytes(&patience), @sizeOf(linux.timeval)));
    try must(linux.write(1, "\n", 1));
    _ = linux.sendfile(1, idle[0], null, 1);
}

/// Does `ulimit -c 0`, and reports the limit that then holds.
pub fn clear_core_limit(_: *Words) Error!void {
    var limit: linux.rlimit = .{ .cur = 0, .max = 0 };
    try must(linux.setrlimit(.CORE, &limit));
    try must(linux.getrlimit(.CORE, &limit));
    step.report("limit {d}", .{limit.cur});
}

/// Does `ulimit -c 0`, and crashes.
pub fn crash(_: *Words) Error!void {
    try must(linux.setrlimit(.CORE, &.{ .cur = 0, .max = 0 }));
    try must(linux.kill(linux.getpid(), linux.SIG.ABRT));
}
