//! The GO message: a header, then NUL-terminated strings that may run on into further packets.

const std = @import("std");
const gate = @import("gate.zig");

/// The operations of the manifest. There is no default handler.
pub const Handler = enum(u32) {
    artifact_read = 1,
    artifact_write = 2,
    exec_argv = 3,
    browser_action = 4,
    open_sandbox = 5,
};

pub const Flags = packed struct(u32) {
    /// The streams are a terminal, which becomes the program's controlling one.
    terminal: bool = false,
    /// A missing `cwd` is an error.
    cwd_exists: bool = false,
    _: u30 = 0,
};

pub const strings_max_bytes = 2 * 1024 * 1024;
pub const words_max = 128 * 1024;

pub const Header = extern struct {
    order: gate.Order,
    handler: u32,
    argument_count: u32,
    variable_count: u32,
    command: u32,
    flags: Flags,
    string_bytes: u64,
    offset_bytes: u64,
    length_bytes: u64,
    resident_bytes: u64,
};

pub const Word = ?[*:0]u8;

pub const Request = struct {
    handler: Handler,
    /// Its number in a live sandbox, or 0.
    command: u32,
    flags: Flags,
    /// Made if it is missing, as is `cwd`.
    home: [:0]u8,
    cwd: [:0]u8,
    /// For the artifact handlers, the file alone.
    argv: [:null]Word,
    envp: [:null]Word,
    offset_bytes: u64,
    length_bytes: u64,
    /// The payload's RLIMIT_RSS, which only advises.
    resident_bytes: u64,
    streams: [3]i32 = @splat(-1),
    ruleset: ?i32 = null,

    /// The value after `lead`, which is a name with its `=`.
    pub fn variable(request: *const Request, lead: []const u8) ?[:0]const u8 {
        for (request.envp) |entry| {
            const text = std.mem.span(entry.?);
            if (std.mem.startsWith(u8, text, lead)) return text[lead.len..];
        }
        return null;
    }
};

pub const Error = error{ UnknownHandler, Malformed };

/// `words` receives both pointer arrays, and the request points into it and into `strings`.
pub fn parse(header: Header, strings: []u8, words: []Word) Error!Request {
    const handler = std.enums.fromInt(Handler, header.handler) orelse return error.UnknownHandler;
    const argv_end: usize = header.argument_count;
    const envp_end = argv_end + 1 + header.variable_count;
    if (argv_end == 0 or envp_end >= words.len) return error.Malformed;

    var rest = strings;
    const home = try next(&rest);
    const cwd = try next(&rest);
    for (words[0 .. envp_end + 1], 0..) |*word, index| {
        word.* = if (index == argv_end or index == envp_end) null else (try next(&rest)).ptr;
    }
    if (rest.len != 0) return error.Malformed;
    return .{
        .handler = handler,
        .command = header.command,
        .flags = header.flags,
        .home = home,
        .cwd = cwd,
        .argv = words[0..argv_end :null],
        .envp = words[argv_end + 1 .. envp_end :null],
        .offset_bytes = header.offset_bytes,
        .length_bytes = header.length_bytes,
        .resident_bytes = header.resident_bytes,
    };
}

fn next(rest: *[]u8) Error![:0]u8 {
    const end = std.mem.indexOfScalar(u8, rest.*, 0) orelse return error.Malformed;
    defer rest.* = rest.*[end + 1 ..];
    return rest.*[0..end :0];
}

fn testHeader(handler: u32, argument_count: u32, variable_count: u32) Header {
    return std.mem.zeroInit(Header, .{
        .order = gate.Order.go,
        .handler = handler,
        .argument_count = argument_count,
        .variable_count = variable_count,
    });
}

test "arguments and variables are split, and an empty argument is kept" {
    var strings = "/h\x00/c\x00echo\x00\x00A=1\x00".*;
    var words: [8]Word = undefined;
    const request = try parse(testHeader(3, 2, 1), &strings, &words);
    try std.testing.expectEqual(Handler.exec_argv, request.handler);
    try std.testing.expectEqualStrings("/c", request.cwd);
    try std.testing.expectEqualStrings("", std.mem.span(request.argv[1].?));
    try std.testing.expectEqualStrings("A=1", std.mem.span(request.envp[0].?));
}

test "an unknown handler has no default" {
    var strings = "/h\x00/c\x00x\x00".*;
    var words: [8]Word = undefined;
    try std.testing.expectError(error.UnknownHandler, parse(testHeader(0, 1, 0), &strings, &words));
    try std.testing.expectError(error.UnknownHandler, parse(testHeader(99, 1, 0), &strings, &words));
}

test "counts that disagree with the strings are refused" {
    var strings = "/h\x00/c\x00x\x00y\x00".*;
    var words: [8]Word = undefined;
    for ([_]u32{ 0, 1, 3, 7, std.math.maxInt(u32) }) |count| {
        try std.testing.expectError(error.Malformed, parse(testHeader(3, count, 0), &strings, &words));
    }
}
