//! Starts a session's shell or interpreter. It takes orders on stdin, and first reads a file from descriptor 3: a shell
//! its last state, and Python its kernel.

const std = @import("std");
const linux = std.os.linux;
const environment = @import("environment.zig");
const sessions = @import("session.zig");
const system = @import("system.zig");

const Word = environment.Word;

/// Stops a call. Unlike SIGINT, no script traps it and `os.system` does not ignore it. prelude.sh and kernel.py name it too.
pub const stop_signal = 63;

pub const Worker = struct {
    pid: i32,
    orders: i32,

    pub fn order(worker: Worker, comptime format: []const u8, arguments: anytype) void {
        var buffer: [128]u8 = undefined;
        _ = system.send(worker.orders, std.fmt.bufPrint(&buffer, format, arguments) catch unreachable);
    }
};

pub const Start = union(enum) { started: Worker, failed: system.E };

/// `outputs` become its stdout and stderr.
pub fn start(session: sessions.Session, state: []const u8, outputs: ?[2]i32) Start {
    const orders, const failure = .{ system.pipe(), system.pipe() };
    defer system.close(orders[0]);
    defer system.close(failure[0]);
    const pid = linux.fork();
    if (pid == 0) {
        // So that `kill 0` spares the host.
        _ = linux.setpgid(0, 0);
        _ = linux.prctl(@intFromEnum(linux.PR.SET_PDEATHSIG), linux.SIG.KILL, 0, 0, 0);
        _ = system.blockSignals(&.{});
        sessions.place(orders[0], 0);
        if (outputs) |files| for (files, 1..) |file, stream| sessions.place(file, @intCast(stream));
        const errno = if (session.interpreter) |interpreter| becomePython(interpreter) else becomeShell(state);
        _ = system.send(failure[1], std.mem.asBytes(&errno));
        linux.exit_group(1);
    }
    system.close(failure[1]);
    var errno: system.E = .init(pid);
    _ = system.read(failure[0], std.mem.asBytes(&errno), "pipe");
    if (errno != .SUCCESS) {
        system.close(orders[1]);
        return .{ .failed = errno };
    }
    if (session.interpreter == null) _ = system.send(orders[1], @embedFile("prelude.sh"));
    return .{ .started = .{ .pid = @intCast(pid), .orders = orders[1] } };
}

fn becomePython(interpreter: [*:0]const u8) system.E {
    sessions.supply(@embedFile("kernel.py"), 3);
    // Until kernel.py handles it.
    _ = system.blockSignals(&.{stop_signal});
    const argv = [_:null]Word{ interpreter, "-u", "-c", "exec(compile(open(3,'rb',closefd=False).read(),'<kernel>','exec'),{'__name__':'kernel'})" };
    const variables = environment.with(&.{});
    return environment.execute(&argv, variables, variables);
}

/// Only an interactive bash outlives a failed expansion, and can drop a running script.
fn becomeShell(state: []const u8) system.E {
    sessions.supply(state, 3);
    return shell(state, &.{ "bash", "--noprofile", "--norc", "--noediting", "-i", "+m", "+H", "+o", "history" }, &.{"sh"});
}

/// Becomes a shell that runs one script in `state`.
pub fn becomeCopy(state: []const u8, script: []const u8) system.E {
    sessions.supply(state, 3);
    sessions.supply(script, 4);
    const restore = ". /proc/self/fd/3 >/dev/null 2>&1; ";
    return shell(state, &.{ "bash", "--norc", "-c", restore ++ "\\eval -- \"$(</proc/self/fd/4)\" 3<&- 4<&-" }, &.{ "sh", "-c", restore ++ ". /proc/self/fd/4" });
}

fn shell(state: []const u8, bash: [:null]const Word, sh: [:null]const Word) system.E {
    const own = environment.with(&.{});
    // A state has all variables, and one that was unset must stay so.
    const variables: [:null]const Word = if (state.len == 0) own else &.{};
    const errno = environment.execute(bash, variables, own);
    return if (errno == .NOENT) environment.execute(sh, variables, own) else errno;
}
