//! A session is a lasting shell or Python: the *worker*. Its *host* keeps it alive, and takes calls on an abstract socket.
//! A call is a *relay*, an ordinary command, whose streams and code the worker opens through /proc. So the call ends,
//! for whatever reason, when its relay does, and the worker is not among the processes that a deadline kills.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");

/// Where a relay holds its code. prelude.sh and kernel.py know this number too.
pub const code_fd = 3;

/// What a host tells a relay. A relay's own only message, any byte, asks for an interrupt.
pub const Answer = enum(u8) {
    accepted = 'A',
    /// The exit code follows.
    ended = 'X',
    /// The shell is busy. Its last state follows, for the relay to start a copy from.
    copy = 'C',
    /// The relay's streams cannot be opened. The errno follows.
    failed = 'F',
    _,
};

pub const Session = struct {
    address: linux.sockaddr.un,
    /// Null for a shell.
    interpreter: ?[*:0]const u8,

    pub fn init(name: [*:0]const u8, interpreter: ?[*:0]const u8) Session {
        var hash: std.hash.Wyhash = .init(@intFromBool(interpreter == null));
        hash.update(name[0 .. std.mem.len(name) + 1]);
        hash.update(std.mem.span(interpreter orelse ""));
        var address: linux.sockaddr.un = .{ .path = @splat(0) };
        _ = std.fmt.bufPrint(address.path[1..], "sandbox-session-{x}", .{hash.final()}) catch unreachable;
        return .{ .address = address, .interpreter = interpreter };
    }
};

pub fn socket() i32 {
    return system.descriptor(linux.socket(linux.AF.UNIX, linux.SOCK.STREAM | linux.SOCK.CLOEXEC, 0), "socket");
}

pub fn signalFile(set: linux.sigset_t) i32 {
    return system.descriptor(linux.signalfd(-1, &set, linux.SFD.CLOEXEC | linux.SFD.NONBLOCK), "signalfd");
}

pub fn takeSignal(file: i32) void {
    var taken: linux.signalfd_siginfo = undefined;
    _ = linux.read(file, std.mem.asBytes(&taken), @sizeOf(linux.signalfd_siginfo));
}

pub fn readable(file: i32) linux.pollfd {
    return .{ .fd = file, .events = linux.POLL.IN, .revents = 0 };
}

/// Gives `file` the number `wanted`, which a program inherits.
pub fn place(file: i32, wanted: i32) void {
    if (file == wanted) return system.check(linux.fcntl(file, linux.F.SETFD, 0), "fcntl");
    system.check(linux.dup3(file, wanted, 0), "dup");
    system.close(file);
}

pub fn closeFrom(first: usize) void {
    _ = linux.syscall3(.close_range, first, std.math.maxInt(u32), 0);
}

/// Makes `wanted` a pipe that holds `bytes`. Unlike a file, it needs no room in a quota that may be full.
pub fn supply(bytes: []const u8, wanted: i32) void {
    const ends = system.pipe();
    const get_pipe_size = 1032;
    if (bytes.len <= system.must(linux.fcntl(ends[1], get_pipe_size, 0), "pipe")) {
        system.write(ends[1], bytes, "pipe");
    } else if (system.fork() == null) {
        place(ends[1], 0);
        closeFrom(1);
        linux.exit_group(@intFromEnum(system.send(0, bytes)));
    }
    system.close(ends[1]);
    place(ends[0], wanted);
}
