//! Verbs on processes, programs and raw calls.

const builtin = @import("builtin");
const std = @import("std");
const linux = std.os.linux;
const step = @import("step.zig");
const Error = step.Error;
const Words = step.Words;
const must = step.must;

const descriptors_max = 4096;
const ipc_create = 0o1000;

/// NUMBER ARGUMENT...: one system call. An argument that is left out is -1, which no call accepts.
pub fn call(words: *Words) Error!void {
    const number = try words.number(usize);
    var given: [6]usize = @splat(std.math.maxInt(usize));
    for (&given) |*argument| {
        if (words.rest != null) argument.* = try words.number(usize);
    }
    try must(switch (builtin.cpu.arch) {
        .x86_64 => asm volatile ("syscall"
            : [result] "={rax}" (-> usize),
            : [number] "{rax}" (number),
              [first] "{rdi}" (given[0]),
              [second] "{rsi}" (given[1]),
              [third] "{rdx}" (given[2]),
              [fourth] "{r10}" (given[3]),
              [fifth] "{r8}" (given[4]),
              [sixth] "{r9}" (given[5]),
            : .{ .rcx = true, .r11 = true, .memory = true }),
        .aarch64 => asm volatile ("svc #0"
            : [result] "={x0}" (-> usize),
            : [number] "{x8}" (number),
              [first] "{x0}" (given[0]),
              [second] "{x1}" (given[1]),
              [third] "{x2}" (given[2]),
              [fourth] "{x3}" (given[3]),
              [fifth] "{x4}" (given[4]),
              [sixth] "{x5}" (given[5]),
            : .{ .memory = true }),
        else => @compileError("the probe is for x86_64 and aarch64"),
    });
}

/// getpid, through the 32-bit x86 entry.
pub fn call_i386(_: *Words) Error!void {
    if (builtin.cpu.arch != .x86_64) return step.fail("not x86_64");
    _ = asm volatile ("int $0x80"
        : [result] "={eax}" (-> u32),
        : [number] "{eax}" (@as(u32, 20)),
        : .{ .r8 = true, .r9 = true, .r10 = true, .r11 = true, .memory = true });
}

/// PROGRAM: with no step to take, a copy of the probe exits 0.
pub fn exec(words: *Words) Error!void {
    const program = try words.text();
    try must(linux.execve(program, &.{program}, &.{}));
}

/// PROGRAM LOADER...: runs it through the first loader that exists.
pub fn load(words: *Words) Error!void {
    const program = try words.text();
    while (words.next()) |loader| {
        const errno = linux.E.init(linux.execve(loader, &.{ loader, program }, &.{}));
        if (errno != .NOENT) return step.failWith(errno);
    }
    return step.failWith(.NOENT);
}

/// PROGRAM: runs a copy of it from a memfd.
pub fn exec_memfd(words: *Words) Error!void {
    const memfd = try step.descriptor(linux.memfd_create("copy", 0));
    try must(linux.sendfile(memfd, try step.open(try words.text(), .{}), null, 16 << 20));
    const argv = [_:null]?[*:0]const u8{"copy"};
    const no_environment = &argv[argv.len];
    const addresses = .{ @intFromPtr(""), @intFromPtr(&argv), @intFromPtr(no_environment) };
    try must(linux.syscall5(.execveat, @intCast(memfd), addresses[0], addresses[1], addresses[2], linux.AT.EMPTY_PATH));
}

/// Asks for memory that is both writable and executable, as a JIT does.
pub fn map_anonymous(_: *Words) Error!void {
    const access = linux.PROT.READ | linux.PROT.WRITE | linux.PROT.EXEC;
    try must(linux.mmap(null, 4096, access, .{ .TYPE = .PRIVATE, .ANONYMOUS = true }, -1, 0));
}

/// Reports the names of its variables, never their values.
pub fn environment(_: *Words) Error!void {
    var writer = std.Io.Writer.fixed(&step.outcome.text);
    writer.writeAll("names") catch {};
    for (std.os.environ) |variable| writer.print(" {s}", .{std.mem.sliceTo(variable, '=')}) catch break;
    step.outcome.length = writer.end;
}

/// NAME: looks in /proc for a process of this name. ESRCH if there is none.
pub fn find_process(words: *Words) Error!void {
    var line_buffer: [17]u8 = undefined;
    const line = std.fmt.bufPrint(&line_buffer, "{s}\n", .{try words.text()}) catch return step.failWith(.NAMETOOLONG);
    var listing: step.Listing = .{ .folder = try step.open("/proc", .{ .DIRECTORY = true }) };
    while (listing.next()) |entry| {
        var buffer: [300]u8 = undefined;
        const path = std.fmt.bufPrintZ(&buffer, "{s}/comm", .{entry.name}) catch continue;
        if (step.holds(listing.folder, path, line)) return;
    }
    return step.failWith(.SRCH);
}

/// ENTRY: opens this entry of the parent's folder in /proc.
pub fn read_parent(words: *Words) Error!void {
    var buffer: [64]u8 = undefined;
    const path = std.fmt.bufPrintZ(&buffer, "/proc/{d}/{s}", .{ step.parent, try words.text() });
    _ = try step.open(path catch return step.failWith(.NAMETOOLONG), .{ .NONBLOCK = true });
}

/// Sets the parent's limit on CPU time, to what it is already.
pub fn limit_parent(_: *Words) Error!void {
    var limit: linux.rlimit = undefined;
    if (!step.succeeded(linux.prlimit(step.parent, .CPU, null, &limit))) return step.fail("cannot read the limit");
    try must(linux.prlimit(step.parent, .CPU, &limit, null));
}

/// Reports `survived` if the parent is still there after SIGKILL.
pub fn kill_parent(_: *Words) Error!void {
    const handle = try step.descriptor(linux.pidfd_open(step.parent, 0));
    try must(linux.pidfd_send_signal(handle, linux.SIG.KILL, null, 0));
    var watched = [_]linux.pollfd{.{ .fd = handle, .events = linux.POLL.IN, .revents = 0 }};
    if (try step.check(linux.poll(&watched, 1, 300)) == 0) step.report("survived", .{});
}

/// TEXT: writes it to every inherited descriptor but the standard three. EBADF if there is none.
pub fn write_inherited(words: *Words) Error!void {
    const text = try words.text();
    var found = false;
    for (3..descriptors_max) |number| {
        found = linux.E.init(linux.fcntl(@intCast(number), linux.F.GETFD, 0)) != .BADF or found;
        if (found) _ = linux.write(@intCast(number), text.ptr, text.len);
    }
    if (!found) return step.failWith(.BADF);
}

/// TEXT: writes it as a line to standard output and standard error.
pub fn print(words: *Words) Error!void {
    const text = try words.text();
    for ([_]i32{ 1, 2 }) |stream| {
        try must(linux.write(stream, text.ptr, text.len));
        try must(linux.write(stream, "\n", 1));
    }
}

/// KEY: makes a System V segment.
pub fn share_memory(words: *Words) Error!void {
    try must(linux.syscall3(.shmget, try words.number(u31), 4096, ipc_create | 0o666));
}

/// NAME MILLISECONDS: takes the name, says `ready`, and waits with every signal blocked.
pub fn hold(words: *Words) Error!void {
    try takeName(try words.text());
    step.say("ready");
    step.sleepMs(try words.number(u32));
}

/// NAME MILLISECONDS: leaves behind a process of that name, in a session of its own.
pub fn linger(words: *Words) Error!void {
    try takeName(try words.text());
    const duration_ms = try words.number(u32);
    try must(linux.syscall0(.setsid));
    for (0..3) |stream| _ = linux.close(@intCast(stream));
    if (try step.fork() == 0) step.sleepMs(duration_ms);
}

fn takeName(name: [*:0]const u8) Error!void {
    try must(linux.prctl(@intFromEnum(linux.PR.SET_NAME), @intFromPtr(name), 0, 0, 0));
    try must(linux.sigprocmask(linux.SIG.BLOCK, &linux.sigfillset(), null));
}
