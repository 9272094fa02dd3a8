//! capability-shell: pid 1 of a sandbox. It waits at the gate, runs one handler and reports how it ended.

const std = @import("std");
const linux = std.os.linux;
const options = @import("options");
const browser = @import("browser.zig");
const files = @import("files.zig");
const gate = @import("gate.zig");
const payload = @import("payload.zig");
const request = @import("request.zig");

pub const std_options: std.Options = .{ .keep_sigpipe = true, .enable_segfault_handler = false };
pub const panic = std.debug.no_panic;

const header_bytes = @sizeOf(request.Header);
// Pages that are never touched cost nothing.
var message: [header_bytes + request.strings_max_bytes]u8 = undefined;
var words: [request.words_max]request.Word = undefined;
/// Only a control run sets it.
var is_exposed = false;

pub fn main() noreturn {
    gate.closeOnExec(gate.fd);
    _ = linux.prctl(@intFromEnum(linux.PR.SET_NAME), @intFromPtr("capability-shell"), 0, 0, 0);
    const confined_by_init = std.os.argv.len == 2;
    const go = readRequest(waitForGo(confined_by_init));

    // Until now only the supervisor could look, and it had to. From here on the payload must not.
    _ = gate.must(.spawn, linux.prctl(@intFromEnum(linux.PR.SET_DUMPABLE), @intFromBool(is_exposed), 0, 0, 0));
    gate.report(.exited, handle(&go));

    // The supervisor ends the sandbox, so that the kernel's account of this process reaches it.
    _ = gate.receive(&message);
    gate.quit();
}

fn handle(go: *const request.Request) u32 {
    switch (go.handler) {
        .artifact_read => files.read(go.*),
        .artifact_write => files.write(go.*),
        .exec_argv => return payload.awaitChildren(payload.exec(go)),
        .browser_action => return browser.run(go),
    }
    return 0;
}

fn waitForGo(confined: bool) gate.Packet {
    gate.report(.ready, @intFromBool(confined));
    var packet = gate.receive(message[0..gate.packet_max_bytes]);
    if (packet.order() == .limit_stack and packet.bytes.len == 12) {
        const stack_bytes = std.mem.bytesToValue(u64, packet.bytes[4..12]);
        _ = gate.must(.request, linux.prlimit(0, .STACK, &.{ .cur = stack_bytes, .max = stack_bytes }, null));
        gate.report(.ready, @intFromBool(confined));
        packet = gate.receive(message[0..gate.packet_max_bytes]);
    }
    if (options.controls and packet.order() == .expose) {
        is_exposed = true;
        _ = gate.must(.spawn, linux.dup(2));
        packet = gate.receive(message[0..gate.packet_max_bytes]);
    }
    return if (packet.order() == .go) packet else gate.quit();
}

fn readRequest(first: gate.Packet) request.Request {
    if (first.bytes.len < header_bytes) gate.fail(.request, .INVAL);
    const header = std.mem.bytesToValue(request.Header, first.bytes[0..header_bytes]);
    if (header.string_bytes > request.strings_max_bytes) gate.fail(.request, .@"2BIG");
    const end = header_bytes + header.string_bytes;
    var filled = first.bytes.len;
    while (filled < end) filled += gate.receive(message[filled..end]).bytes.len;

    var go = request.parse(header, message[header_bytes..end], &words) catch gate.fail(.request, .INVAL);
    go.ruleset = first.descriptors[3];
    for (first.descriptors[0..3], 0..) |given, standard| {
        const stream = given orelse gate.fail(.request, .BADF);
        _ = gate.must(.spawn, linux.dup3(stream, @intCast(standard), 0));
        _ = linux.close(stream);
    }
    return go;
}

test {
    _ = browser;
    _ = request;
}
