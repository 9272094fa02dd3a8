//! Pid 1 of a live sandbox. It gives each command a keeper, and kills a command by killing that.
//!
//! A keeper is a subreaper, so all that its command starts stays below it. Any other child of pid 1 has therefore
//! lost its keeper, and is killed.

const std = @import("std");
const linux = std.os.linux;
const command = @import("command.zig");
const gate = @import("gate.zig");
const payload = @import("payload.zig");
const Request = @import("request.zig").Request;

const Keeper = struct {
    /// 0 once it has been reaped, while what it kept is still dying.
    pid: linux.pid_t,
    command: u32,
    is_doomed: bool = false,
    account: gate.Account = .{},
};

const keepers_max = 4096;
var keeper_slots: [keepers_max]Keeper = undefined;
var keepers: std.ArrayList(Keeper) = .initBuffer(&keeper_slots);

/// Commands are born with the highest score, so that the kernel kills one of them when memory runs out.
var score_file: i32 = -1;
var own_score_buffer: [16]u8 = undefined;
var own_score: []const u8 = "";

/// Only a dumpable process can open its own score.
pub fn prepare() void {
    const flags: linux.O = .{ .ACCMODE = .RDWR, .CLOEXEC = true };
    score_file = @intCast(gate.must(.spawn, linux.openat(linux.AT.FDCWD, "/proc/self/oom_score_adj", flags, 0)));
    own_score = own_score_buffer[0..gate.must(.spawn, linux.read(score_file, &own_score_buffer, own_score_buffer.len))];
}

fn setScore(score: []const u8) void {
    _ = gate.must(.spawn, linux.write(score_file, score.ptr, score.len));
}

pub fn serve(ruleset: ?i32) noreturn {
    var child_signal = linux.sigemptyset();
    linux.sigaddset(&child_signal, linux.SIG.CHLD);
    _ = gate.must(.spawn, linux.sigprocmask(linux.SIG.BLOCK, &child_signal, null));
    const deaths: i32 = @intCast(gate.must(.spawn, linux.signalfd(-1, &child_signal, linux.SFD.CLOEXEC)));
    gate.report(.confined, @intFromBool(gate.confine(ruleset)));
    var sources = [_]linux.pollfd{
        .{ .fd = gate.fd, .events = linux.POLL.IN, .revents = 0 },
        .{ .fd = deaths, .events = linux.POLL.IN, .revents = 0 },
    };
    // The supervisor ends this loop, by a kill or by closing the gate.
    while (true) {
        if (linux.E.init(linux.ppoll(&sources, sources.len, null, null)) == .INTR) continue;
        if (sources[1].revents != 0) {
            var signal: linux.signalfd_siginfo = undefined;
            _ = linux.read(deaths, std.mem.asBytes(&signal), @sizeOf(linux.signalfd_siginfo));
            reap();
        }
        if (sources[0].revents != 0) obey(gate.receive(command.message[0..gate.packet_max_bytes]));
    }
}

fn obey(packet: gate.Packet) void {
    if (packet.order() == .go) return start(command.receive(packet));
    const Words = extern struct { order: gate.Order, target: i32, signal: i32 };
    if (packet.bytes.len != @sizeOf(Words)) gate.quit();
    const words = std.mem.bytesToValue(Words, packet.bytes);
    switch (words.order) {
        .signal => _ = linux.kill(words.target, words.signal),
        .kill => doom(@bitCast(words.target)),
        else => gate.quit(),
    }
}

fn start(go: Request) void {
    defer for (go.streams) |stream| {
        _ = linux.close(stream);
    };
    if (keepers.items.len == keepers_max) return refuse(go.command, .AGAIN);
    setScore("1000");
    const pid = linux.fork();
    if (pid == 0) keep(&go);
    setScore(own_score);
    if (linux.E.init(pid) != .SUCCESS) return refuse(go.command, linux.E.init(pid));
    keepers.appendAssumeCapacity(.{ .pid = @intCast(pid), .command = go.command });
}

fn refuse(number: u32, errno: linux.E) void {
    gate.send(.{ .event = .failed, .stage = .spawn, .value = @intFromEnum(errno), .command = number });
}

/// Runs one command, reports its end, and stays for as long as anything that it started does.
fn keep(go: *const Request) noreturn {
    gate.command = go.command;
    _ = linux.sigprocmask(linux.SIG.SETMASK, &linux.sigfillset(), null);
    _ = gate.must(.spawn, linux.prctl(@intFromEnum(linux.PR.SET_CHILD_SUBREAPER), 1, 0, 0, 0));
    command.adoptStreams(go);
    const program = payload.spawn(go);
    for (0..3) |stream| _ = linux.close(@intCast(stream));
    gate.report(.started, @intCast(program));
    var account: gate.Account = .{};
    while (true) {
        var status: u32 = 0;
        var usage: linux.rusage = undefined;
        const pid = linux.wait4(-1, &status, payload.all_children, &usage);
        if (linux.E.init(pid) == .INTR) continue;
        if (linux.E.init(pid) != .SUCCESS) linux.exit_group(0);
        account.add(usage);
        if (pid == program) gate.send(.{ .event = .exited, .value = status, .command = go.command, .account = account });
    }
}

fn doom(number: u32) void {
    for (keepers.items) |*keeper| {
        if (keeper.command != number) continue;
        keeper.is_doomed = true;
        if (keeper.pid != 0) _ = linux.kill(keeper.pid, linux.SIG.KILL);
        return;
    }
    gate.send(.{ .event = .gone, .command = number });
}

fn indexOf(pid: linux.pid_t) ?usize {
    for (keepers.items, 0..) |keeper, index| if (keeper.pid == pid) return index;
    return null;
}

fn reap() void {
    while (true) {
        var status: u32 = 0;
        var usage: linux.rusage = undefined;
        const pid = linux.wait4(-1, &status, payload.all_children | linux.W.NOHANG, &usage);
        if (pid == 0 or linux.E.init(pid) != .SUCCESS) break;
        // An orphan counts for a command whose keeper has died.
        const index = indexOf(@intCast(pid)) orelse indexOf(0) orelse continue;
        const keeper = &keepers.items[index];
        keeper.account.add(usage);
        if (keeper.pid != 0 and !keeper.is_doomed and !linux.W.IFSIGNALED(status)) {
            _ = keepers.swapRemove(index);
        } else {
            keeper.pid = 0;
        }
    }
    // Each orphan's death hands us its children, and brings us here again.
    if (indexOf(0) == null or killOrphans()) return;
    while (indexOf(0)) |index| {
        const keeper = keepers.swapRemove(index);
        gate.send(.{ .event = .gone, .command = keeper.command, .account = keeper.account });
    }
}

/// Says whether there were any. An orphan keeps its pid until we reap it, so none can slip past the listing.
fn killOrphans() bool {
    var processes = std.fs.openDirAbsoluteZ("/proc", .{ .iterate = true }) catch gate.fail(.spawn, .IO);
    defer processes.close();
    var listing = processes.iterateAssumeFirstIteration();
    var has_orphans = false;
    while (listing.next() catch gate.fail(.spawn, .IO)) |entry| {
        const pid = std.fmt.parseInt(linux.pid_t, entry.name, 10) catch continue;
        var info: linux.siginfo_t = undefined;
        const flags = linux.W.EXITED | linux.W.NOHANG | linux.W.NOWAIT | payload.all_children;
        if (linux.E.init(linux.waitid(.PID, pid, &info, flags)) != .SUCCESS or indexOf(pid) != null) continue;
        has_orphans = true;
        // A group is all of one command, and one signal to it outruns a process that forks and exits in a loop.
        const group: isize = @bitCast(linux.syscall1(.getpgid, @intCast(pid)));
        if (group > 1) _ = linux.kill(@intCast(-group), linux.SIG.KILL);
        _ = linux.kill(pid, linux.SIG.KILL);
    }
    return has_orphans;
}
