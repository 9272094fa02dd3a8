//! `browser_action`: starts the browser and drives it. The driver reads what pages say, so it runs as the payload.
//!
//! Standard input holds a `Script`. Standard output gets a `Head` and its texts for each step, up to the first
//! that fails.

const std = @import("std");
const linux = std.os.linux;
const cdp = @import("browser_cdp.zig");
const gate = @import("gate.zig");
const payload = @import("payload.zig");
const steps = @import("browser_steps.zig");
const Request = @import("request.zig").Request;

const mib = 1024 * 1024;
/// The longest message, such as a screenshot in base64. Pages that are never touched cost nothing.
const region_bytes = 96 * mib;
const error_max_bytes = 400;
const log_path = "/tmp/browser.log";
const log_shown_bytes = 2048;
/// Where the browser expects its ends of the two pipes.
const browser_reads_fd = 3;
const browser_writes_fd = 4;

const Script = struct { waitMs: u32, textBudgetBytes: u32, steps: []const steps.Step };

/// `src/daemon/operation/browser.rs` reads it.
const Head = extern struct { ending: u32, number: u32, text_bytes: [2]u32 };

const Launch = struct { request: *const Request, reads: i32, writes: i32, log: i32, errno: linux.E = .SUCCESS };

var launch_stack: [16 * 1024]u8 align(16) = undefined;

/// Returns the driver's wait status. It exits with 0 if every step succeeded.
pub fn run(request: *const Request) u32 {
    const pid = gate.must(.spawn, linux.fork());
    if (pid != 0) return payload.reapUntil(pid);
    payload.enterDomain(request);
    const script = readScript();
    const proxy = request.variable("http_proxy=") orelse gate.fail(.request, .INVAL);
    var page: steps.Page = .{
        .work = region(),
        .wait_ms = script.waitMs,
        .text_budget_bytes = script.textBudgetBytes,
        .connection = launch(request),
    };
    // From here on a page may have taken over this process, so it keeps no way to report.
    _ = linux.close(gate.fd);
    linux.exit_group(drive(&page, proxy, script.steps));
}

fn drive(page: *steps.Page, proxy: []const u8, script: []const steps.Step) u8 {
    page.open(proxy) catch {
        showLog(page.work);
        return 1;
    };
    for (script) |step| {
        const outcome = page.run(step) catch |err| failed(page, err);
        const first, const second = outcome.texts;
        const head: Head = .{
            .ending = @intFromEnum(outcome.ending),
            .number = outcome.number,
            .text_bytes = .{ @intCast(first.len), @intCast(second.len) },
        };
        for ([_][]const u8{ std.mem.asBytes(&head), first, second }) |part| {
            if (cdp.writeAll(linux.STDOUT_FILENO, part) != .SUCCESS) return 1;
        }
        if (outcome.ending != .done) return 1;
    }
    return 0;
}

fn failed(page: *const steps.Page, err: steps.Error) steps.Outcome {
    var budget_bytes: usize = error_max_bytes;
    const why = steps.within(&budget_bytes, switch (err) {
        error.Failed => page.failure,
        error.Rejected => page.connection.rejection,
        error.BrowserEnded => "the browser ended",
        error.PageCrashed => "the page crashed or closed itself",
        error.TooLarge => "a message to or from the browser passed 96 MiB",
        error.Malformed => "the browser's answer could not be read",
    });
    const in_tunnel = std.mem.endsWith(u8, why, "ERR_TUNNEL_CONNECTION_FAILED");
    return .{ .ending = if (in_tunnel) .tunnel_failed else .failed, .texts = .{ why, "" } };
}

fn region() []u8 {
    const flags: linux.MAP = .{ .TYPE = .PRIVATE, .ANONYMOUS = true, .NORESERVE = true };
    const address = gate.must(.spawn, linux.mmap(null, region_bytes, linux.PROT.READ | linux.PROT.WRITE, flags, -1, 0));
    return @as([*]u8, @ptrFromInt(address))[0..region_bytes];
}

fn readScript() Script {
    const bytes = region();
    var filled: usize = 0;
    while (filled < bytes.len) {
        const count = gate.must(.request, linux.read(linux.STDIN_FILENO, bytes[filled..].ptr, bytes.len - filled));
        if (count == 0) break;
        filled += count;
    }
    var rest = std.heap.FixedBufferAllocator.init(bytes[filled..]);
    return std.json.parseFromSliceLeaky(Script, rest.allocator(), bytes[0..filled], .{}) catch gate.fail(.request, .INVAL);
}

fn launch(request: *const Request) cdp.Connection {
    const commands = pipe();
    const answers = pipe();
    const log = gate.must(.file, linux.openat(linux.AT.FDCWD, log_path, .{ .ACCMODE = .WRONLY, .CREAT = true, .CLOEXEC = true }, 0o600));
    var child: Launch = .{ .request = request, .reads = commands[0], .writes = answers[1], .log = @intCast(log) };
    const connection: cdp.Connection = .{
        .to_browser = commands[1],
        .from_browser = answers[0],
        .inbox = .{ .bytes = region() },
        .outbox = region(),
        .scratch = region(),
    };
    const flags = linux.CLONE.VM | linux.CLONE.VFORK | linux.SIG.CHLD;
    const stack_top = @intFromPtr(&launch_stack) + launch_stack.len;
    _ = gate.must(.spawn, linux.clone(becomeBrowser, stack_top, flags, @intFromPtr(&child), null, 0, null));
    if (child.errno != .SUCCESS) gate.fail(.exec, child.errno);
    for ([_]i32{ child.reads, child.writes, child.log }) |fd| _ = linux.close(fd);
    const ignore: linux.Sigaction = .{ .handler = .{ .handler = linux.SIG.IGN }, .mask = linux.sigemptyset(), .flags = 0 };
    _ = linux.sigaction(linux.SIG.PIPE, &ignore, null);
    return connection;
}

fn pipe() [2]i32 {
    var ends: [2]i32 = undefined;
    _ = gate.must(.spawn, linux.pipe2(&ends, .{ .CLOEXEC = true }));
    return ends;
}

/// Shares the driver's memory until it executes. The gate is 3 and `reads` was opened first, so in this order no
/// descriptor is replaced before it is copied.
fn becomeBrowser(address: usize) callconv(.c) u8 {
    const child: *Launch = @ptrFromInt(address);
    _ = linux.dup3(child.reads, browser_reads_fd, 0);
    _ = linux.dup3(child.writes, browser_writes_fd, 0);
    _ = linux.dup3(child.log, linux.STDOUT_FILENO, 0);
    _ = linux.dup3(child.log, linux.STDERR_FILENO, 0);
    const request = child.request;
    child.errno = linux.E.init(linux.execve(request.argv[0].?, @ptrCast(request.argv.ptr), @ptrCast(request.envp.ptr)));
    return 127;
}

/// The browser's log is noise unless it did not start.
fn showLog(buffer: []u8) void {
    const opened = linux.openat(linux.AT.FDCWD, log_path, .{}, 0);
    if (linux.E.init(opened) != .SUCCESS) return;
    const count = linux.read(@intCast(opened), buffer.ptr, buffer.len);
    if (linux.E.init(count) == .SUCCESS) _ = cdp.writeAll(linux.STDERR_FILENO, buffer[count -| log_shown_bytes..count]);
}

test {
    _ = cdp;
    _ = steps;
    _ = @import("browser_keys.zig");
}
