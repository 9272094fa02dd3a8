//! A session's host: keeps the worker alive, hands it one call at a time, and stops a call whose relay has gone.
//!
//! The worker reports in records between NUL bytes, each with a letter first:
//! B (the call has begun, and can be stopped), E (a Python event, which an empty line acknowledges), S (the call's exit
//! code), T (a shell's state, as a script), R (that state is whole, and the worker is ready).

const std = @import("std");
const linux = std.os.linux;
const environment = @import("environment.zig");
const events = @import("events.zig");
const processes = @import("processes.zig");
const sessions = @import("session.zig");
const system = @import("system.zig");
const workers = @import("worker.zig");

const Text = system.Text;
const listener = 3;
/// The writing end of `reports`. prelude.sh and kernel.py know this number too.
const reports_fd = 4;
/// How long a worker has to drop a call before it is killed.
const patience_ms = 5000;

const Call = struct {
    /// Null once the relay has gone.
    relay: ?i32,
    /// The relay's stdout for Python, and its stderr for a shell.
    output: i32,
    begun: bool = false,
    /// Linux has sent the signal that is due.
    signalled: bool = false,
    /// When the worker is next told to stop.
    stop_at: ?i64 = null,
    kill_at: ?i64 = null,
};

var session: sessions.Session = undefined;
var worker: ?workers.Worker = null;
/// The shell has ended a call, and is writing its state.
var saving = false;
var call: ?Call = null;
var reports: i32 = -1;
var unparsed: Text = .{};
var state: Text = .{};
var next_state: Text = .{};
/// Python's stdout and stderr.
var streams: []events.Stream = &.{};
/// The interpreter died when no caller could be told.
var died_unseen = false;
var piece: [16 * 1024]u8 = undefined;

/// Starts the session's host, unless it has one. Calls can connect as soon as this returns.
pub fn start(wanted: sessions.Session) void {
    const socket = sessions.socket();
    defer system.close(socket);
    const bound = linux.bind(socket, @ptrCast(&wanted.address), @sizeOf(linux.sockaddr.un));
    if (system.E.init(bound) == .ADDRINUSE) return;
    system.check(bound, "session");
    system.check(linux.listen(socket, 1024), "session");
    if (system.fork()) |child| {
        const code = system.reap(child);
        return if (code != 0) linux.exit_group(code);
    }
    _ = linux.setsid();
    if (system.fork() != null) linux.exit_group(0);

    session = wanted;
    sessions.place(socket, listener);
    sessions.closeFrom(listener + 1);
    const nothing = system.descriptor(linux.openat(system.cwd, "/dev/null", .{ .ACCMODE = .RDWR }, 0), "/dev/null");
    for (0..3) |stream| _ = linux.dup3(nothing, @intCast(stream), 0);
    const ends = system.pipe();
    sessions.place(ends[1], reports_fd);
    reports = ends[0];
    system.neverBlock(reports);
    for ([_]i32{ listener, reports_fd }) |file| _ = linux.fcntl(file, linux.F.SETFD, linux.FD_CLOEXEC);
    _ = linux.prctl(@intFromEnum(linux.PR.SET_CHILD_SUBREAPER), 1, 0, 0, 0);
    if (isPython()) streams = system.allocated(system.heap.dupe(events.Stream, &.{ .init("stdout"), .init("stderr") }));
    serve();
}

fn isPython() bool {
    return session.interpreter != null;
}

fn now() i64 {
    var time: linux.timespec = undefined;
    _ = linux.clock_gettime(.MONOTONIC, &time);
    return time.sec * std.time.ms_per_s + @divFloor(time.nsec, std.time.ns_per_ms);
}

fn serve() noreturn {
    const signals = sessions.signalFile(system.blockSignals(&.{ linux.SIG.CHLD, linux.SIG.PIPE }));
    _ = startWorker();
    var gathering = false;
    while (true) {
        var watched: [6]linux.pollfd = @splat(sessions.readable(-1));
        watched[0].fd = reports;
        watched[1].fd = signals;
        watched[2].fd = if (call) |current| current.relay orelse -1 else -1;
        watched[3].fd = if (accepts()) listener else -1;
        // After a small write, more are gathered for a moment, or each `print` would be two events.
        if (!gathering) for (streams, 4..) |stream, index| {
            watched[index].fd = stream.ends[0];
        };
        const wait_ms = if (gathering) 2 else untilDue();
        var timeout: linux.timespec = .{ .sec = @divFloor(wait_ms orelse 0, 1000), .nsec = @mod(wait_ms orelse 0, 1000) * std.time.ns_per_ms };
        _ = linux.ppoll(&watched, watched.len, if (wait_ms == null) null else &timeout, null);

        gathering = false;
        if (watched[4].revents | watched[5].revents != 0) gathering = drainStreams() < 4096;
        if (watched[2].revents != 0) hearRelay();
        if (watched[0].revents != 0) readReports();
        if (watched[1].revents != 0) {
            sessions.takeSignal(signals);
            reap();
        }
        if (call) |*current| enforce(current);
        if (watched[3].revents != 0 and accepts()) accept();
    }
}

/// A shell's call that is running does not hold up the next. One that is being stopped does, so that its state is known.
fn accepts() bool {
    const current = call orelse return !saving;
    return !isPython() and current.begun and current.kill_at == null;
}

fn untilDue() ?i64 {
    const current = call orelse return null;
    const due = (if (current.begun) current.stop_at else null) orelse current.kill_at orelse return null;
    return @max(0, @min(due, current.kill_at orelse due) - now());
}

fn drainStreams() usize {
    var total: usize = 0;
    for (streams) |*stream| total += stream.drain(if (call) |current| current.output else null);
    return total;
}

fn startWorker() system.E {
    if (worker != null) return .SUCCESS;
    switch (workers.start(session, state.bytes(), if (isPython()) .{ streams[0].ends[1], streams[1].ends[1] } else null)) {
        .started => |started| worker = started,
        .failed => |errno| return errno,
    }
    return .SUCCESS;
}

fn answer(relay: i32, kind: sessions.Answer, rest: []const u8) void {
    _ = system.send(relay, &.{@intFromEnum(kind)});
    _ = system.send(relay, rest);
}

fn accept() void {
    const accepted = linux.accept4(listener, null, null, linux.SOCK.CLOEXEC);
    if (!system.ok(accepted)) return;
    const relay: i32 = @intCast(accepted);
    if (call != null) {
        answer(relay, .copy, state.bytes());
        return system.close(relay);
    }
    var peer: extern struct { pid: i32, uid: u32, gid: u32 } = undefined;
    var length: linux.socklen_t = @sizeOf(@TypeOf(peer));
    system.check(linux.getsockopt(relay, linux.SOL.SOCKET, linux.SO.PEERCRED, std.mem.asBytes(&peer), &length), "session");
    // This fails if the relay gave up while it waited for its turn.
    if (system.send(relay, &.{@intFromEnum(sessions.Answer.accepted)}) != .SUCCESS) return system.close(relay);
    const path = system.print("/proc/{d}/fd/{d}", .{ peer.pid, @as(u8, if (isPython()) 1 else 2) });
    defer system.heap.free(path);
    const output = linux.openat(system.cwd, path, .{ .ACCMODE = .WRONLY, .APPEND = true, .NOCTTY = true, .CLOEXEC = true }, 0);
    if (!system.ok(output)) {
        answer(relay, .failed, &.{@intCast(@intFromEnum(system.E.init(output)))});
        return system.close(relay);
    }
    _ = drainStreams();
    call = .{ .relay = relay, .output = @intCast(output) };

    const errno = startWorker();
    if (errno != .SUCCESS) {
        const message = system.print("Cannot start {s}: {s}", .{ session.interpreter orelse "bash or sh", system.describe(errno) });
        defer system.heap.free(message);
        if (isPython()) events.sendError(call.?.output, "InterpreterDied", message) else system.complain(call.?.output, "shell", message);
        return finish(environment.failureCode(errno));
    }
    if (died_unseen) _ = events.sendText(call.?.output, "stderr", "[The interpreter had died. This is a new one, without its variables.]\n");
    died_unseen = false;
    processes.noteExisting();
    signalOnNews(relay, worker.?.pid);
    // Bash drops the rest of a line that is interrupted, so the report has a line of its own.
    if (isPython()) worker.?.order("{d}\n", .{peer.pid}) else worker.?.order("\\. /proc/{d}/fd/3\n__sandbox_end\n", .{peer.pid});
}

/// A script that waits for input would go on at the end of its stdin, which follows the relay's death at once. So the
/// socket signals the worker as the relay dies or asks for it, and does not wait for this process to have its turn.
fn signalOnNews(relay: i32, pid: i32) void {
    _ = linux.fcntl(relay, linux.F.SETOWN, @intCast(pid));
    _ = linux.fcntl(relay, linux.F.SETSIG, workers.stop_signal);
    _ = linux.fcntl(relay, linux.F.SETFL, @as(u32, @bitCast(linux.O{ .ASYNC = true })));
}

fn hearRelay() void {
    const current = &call.?;
    const count = linux.read(current.relay.?, &piece, piece.len);
    if (count == 0 or !system.ok(count)) {
        system.close(current.relay.?);
        current.relay = null;
    }
    current.stop_at, current.signalled = .{ now(), current.begun };
    // Python code may catch an interrupt and go on, for as long as its caller waits.
    if (current.kill_at == null and (current.relay == null or !isPython())) current.kill_at = now() + patience_ms;
}

fn enforce(current: *Call) void {
    const pid = (worker orelse return).pid;
    if (current.kill_at) |time| if (time <= now()) {
        _ = linux.kill(pid, linux.SIG.KILL);
        current.kill_at = now() + patience_ms;
    };
    if (!current.begun or (current.stop_at orelse return) > now()) return;
    // The signal goes first, so that the worker has it when it sees a child die.
    if (!current.signalled) _ = linux.kill(pid, workers.stop_signal);
    current.signalled = false;
    _ = processes.killNewer(pid);
    // Each signal is a KeyboardInterrupt, and `finally` blocks need their time.
    current.stop_at = if (current.kill_at == null) null else now() + @as(i64, if (isPython()) 2000 else 20);
}

fn readReports() void {
    while (true) {
        const count = linux.read(reports, &piece, piece.len);
        if (!system.ok(count)) return;
        var parts = std.mem.splitScalar(u8, piece[0..count], 0);
        unparsed.add(parts.first());
        while (parts.next()) |part| {
            if (unparsed.bytes().len > 0) take(unparsed.bytes()[0], unparsed.bytes()[1..]);
            if (unparsed.bytes().len > 4 * piece.len) unparsed.free();
            unparsed.set(part);
        }
    }
}

fn take(kind: u8, body: []const u8) void {
    switch (kind) {
        'B' => if (call) |*current| {
            current.begun = true;
        },
        'E' => {
            _ = drainStreams();
            if (call) |current| _ = system.send(current.output, body);
            if (worker) |current| current.order("\n", .{});
        },
        'S' => if (call != null) {
            saving = !isPython();
            finish(std.fmt.parseInt(u8, body, 10) catch 1);
        },
        'T' => next_state.set(body),
        'R' => {
            std.mem.swap(Text, &state, &next_state);
            saving = false;
        },
        else => {},
    }
}

fn reap() void {
    while (true) {
        var status: u32 = 0;
        const pid = linux.wait4(-1, &status, linux.W.NOHANG, null);
        if (pid == 0 or !system.ok(pid)) return;
        if (worker != null and worker.?.pid == pid) bury(status);
    }
}

/// The next call starts another worker.
fn bury(status: u32) void {
    readReports();
    system.close(worker.?.orders);
    worker, saving = .{ null, false };
    unparsed.cut(0);
    died_unseen = isPython() and (call == null or call.?.relay == null);
    const current = call orelse return;
    if (isPython()) {
        for (streams) |*stream| stream.finish(current.output);
        const how = if (linux.W.IFEXITED(status)) "exited with code" else "was killed by signal";
        const number = if (linux.W.IFEXITED(status)) linux.W.EXITSTATUS(status) else linux.W.TERMSIG(status);
        const message = system.print("The interpreter {s} {d}. The next call starts a new one, without its variables.", .{ how, number });
        defer system.heap.free(message);
        events.sendError(current.output, "InterpreterDied", message);
    }
    finish(system.exitCode(status));
}

fn finish(code: u8) void {
    // The worker may have obeyed a signal of which this process has not heard yet.
    var watched = [_]linux.pollfd{sessions.readable(call.?.relay orelse -1)};
    if (linux.poll(&watched, 1, 0) == 1) hearRelay();
    const current = call.?;
    call = null;
    if (current.stop_at != null) for (0..2000) |_| {
        if (!processes.killNewer(if (worker) |alive| alive.pid else -1)) break;
        _ = linux.nanosleep(&.{ .sec = 0, .nsec = std.time.ns_per_ms }, null);
    };
    for (streams) |*stream| stream.finish(current.output);
    system.close(current.output);
    const relay = current.relay orelse return;
    _ = linux.fcntl(relay, linux.F.SETFL, 0);
    answer(relay, .ended, &.{if (current.stop_at != null and !isPython()) 128 + linux.SIG.INT else code});
    system.close(relay);
}
