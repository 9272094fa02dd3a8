//! `shell` and `python`: one call to a session.

const std = @import("std");
const linux = std.os.linux;
const environment = @import("environment.zig");
const events = @import("events.zig");
const host = @import("host.zig");
const sessions = @import("session.zig");
const system = @import("system.zig");
const worker = @import("worker.zig");

const Text = system.Text;
const connect_attempts = 5000;

pub fn run(session: sessions.Session, words: []const [*:0]u8) noreturn {
    const signals = system.blockSignals(&.{ linux.SIG.INT, linux.SIG.PIPE });
    var code: Text = .{};
    for (words) |word| {
        code.add(std.mem.span(word));
        // Or `pkill -f server` would also match the call that holds these words.
        @memset(std.mem.span(word), 0);
    }
    sessions.supply(if (session.interpreter == null) wrap(code.bytes()) else code.bytes(), sessions.code_fd);
    const socket = connect(session);
    const interrupts = sessions.signalFile(signals);

    var accepted = false;
    while (true) {
        var watched = [_]linux.pollfd{ sessions.readable(socket), sessions.readable(interrupts) };
        _ = linux.ppoll(&watched, watched.len, null, null);
        if (watched[0].revents != 0) switch (@as(sessions.Answer, @enumFromInt(receive(session, socket)))) {
            .accepted => accepted = true,
            .ended => linux.exit_group(receive(session, socket)),
            .copy => runCopy(socket, code.bytes()),
            .failed => system.fail(@enumFromInt(receive(session, socket)), "The session cannot open this command's streams"),
            _ => lost(session),
        } else if (watched[1].revents != 0) {
            sessions.takeSignal(interrupts);
            if (!accepted and session.interpreter == null) linux.exit_group(128 + linux.SIG.INT);
            if (!accepted) {
                events.sendError(1, "KeyboardInterrupt", "");
                linux.exit_group(0);
            }
            _ = system.send(socket, "!");
        }
    }
}

fn connect(session: sessions.Session) i32 {
    const socket = sessions.socket();
    for (0..connect_attempts) |attempt| {
        const errno: system.E = .init(linux.connect(socket, &session.address, @sizeOf(linux.sockaddr.un)));
        if (errno == .SUCCESS) return socket;
        if (errno != .CONNREFUSED) system.fail(errno, "session");
        // Another command may have bound the address, and be about to listen.
        if (attempt > 0) _ = linux.nanosleep(&.{ .sec = 0, .nsec = 5 * std.time.ns_per_ms }, null);
        host.start(session);
    }
    system.fail(.CONNREFUSED, "session");
}

fn receive(session: sessions.Session, socket: i32) u8 {
    var byte: [1]u8 = undefined;
    return if (linux.read(socket, &byte, 1) == 1) byte[0] else lost(session);
}

fn lost(session: sessions.Session) noreturn {
    const problem = "The session was killed. The next call starts a new one.";
    if (session.interpreter == null) system.complain(2, "shell", problem) else events.sendError(1, "InterpreterDied", problem);
    linux.exit_group(128 + linux.SIG.KILL);
}

/// What the worker sources. Under `eval`, error messages name no file, and `set -x` traces this line before it has the
/// call's stderr. Under `command`, a syntax error does not end sh.
fn wrap(script: []const u8) []const u8 {
    var out: Text = .{};
    // `$?` is the last call's status, which a script without a command would pass on as its own.
    out.add(if (hasCommand(script)) "__sandbox_begin && :; " else "__sandbox_begin || :; ");
    out.add(if (std.mem.startsWith(u8, script, "-")) "\\command eval ' " else "\\command eval '");
    for (script) |byte| out.add(if (byte == '\'') "'\\''" else &.{byte});
    out.print("' </proc/{0d}/fd/0 >>/proc/{0d}/fd/1 2>>/proc/{0d}/fd/2\n", .{linux.getpid()});
    return out.bytes();
}

fn hasCommand(script: []const u8) bool {
    var lines = std.mem.tokenizeScalar(u8, script, '\n');
    while (lines.next()) |line| {
        const text = std.mem.trimStart(u8, line, " \t");
        if (text.len > 0 and text[0] != '#') return true;
    }
    return false;
}

/// The copy is this command's own program, so signals and the deadline reach it as they do any other.
fn runCopy(socket: i32, script: []const u8) noreturn {
    var state: Text = .{};
    var piece: [4096]u8 = undefined;
    while (true) {
        const bytes = system.read(socket, &piece, "session");
        if (bytes.len == 0) break;
        state.add(bytes);
    }
    sessions.closeFrom(sessions.code_fd);
    _ = system.blockSignals(&.{});
    const errno = worker.becomeCopy(state.bytes(), script);
    system.complain(2, "bash", system.describe(errno));
    linux.exit_group(environment.failureCode(errno));
}

test "a script stays one word" {
    try std.testing.expect(std.mem.startsWith(u8, wrap("echo 'a"), "__sandbox_begin && :; \\command eval 'echo '\\''a' </proc/"));
    try std.testing.expect(!hasCommand(" # a\n\n\t"));
}
