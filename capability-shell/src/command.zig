//! One command: its request and streams come with GO, and it ends with a wait status.

const std = @import("std");
const linux = std.os.linux;
const browser = @import("browser.zig");
const files = @import("files.zig");
const gate = @import("gate.zig");
const payload = @import("payload.zig");
const request = @import("request.zig");

const header_bytes = @sizeOf(request.Header);
/// GO's first packet is received into this. Pages that are never touched cost nothing.
pub var message: [header_bytes + request.strings_max_bytes]u8 = undefined;
var words: [request.words_max]request.Word = undefined;

/// Reads the rest of the request.
pub fn receive(first: gate.Packet) request.Request {
    if (first.bytes.len < header_bytes) gate.fail(.request, .INVAL);
    const header = std.mem.bytesToValue(request.Header, first.bytes[0..header_bytes]);
    if (header.string_bytes > request.strings_max_bytes) gate.fail(.request, .@"2BIG");
    const end = header_bytes + header.string_bytes;
    var filled = first.bytes.len;
    while (filled < end) filled += gate.receive(message[filled..end]).bytes.len;

    var go = request.parse(header, message[header_bytes..end], &words) catch gate.fail(.request, .INVAL);
    go.ruleset = first.descriptors[3];
    for (&go.streams, first.descriptors[0..3]) |*stream, given| stream.* = given orelse gate.fail(.request, .BADF);
    return go;
}

/// Makes the request's streams this process's own.
pub fn adoptStreams(go: *const request.Request) void {
    for (go.streams, 0..) |stream, standard| {
        _ = gate.must(.spawn, linux.dup3(stream, @intCast(standard), 0));
        _ = linux.close(stream);
    }
}

pub fn run(go: *const request.Request) u32 {
    switch (go.handler) {
        .artifact_read => files.read(go.*),
        .artifact_write => files.write(go.*),
        .exec_argv => return payload.awaitChildren(payload.reapUntil(payload.spawn(go))),
        .browser_action => return browser.run(go),
        .open_sandbox => gate.fail(.request, .INVAL),
    }
    return 0;
}

test {
    _ = browser;
    _ = request;
}
