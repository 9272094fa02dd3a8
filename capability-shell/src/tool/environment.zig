//! `env`: executes a program with more variables.

const std = @import("std");
const linux = std.os.linux;
const system = @import("system.zig");

pub const Word = ?[*:0]const u8;
const default_search_path = "/usr/local/bin:/usr/bin:/bin";

pub fn run(words: []const [*:0]u8) noreturn {
    const count = for (words, 0..) |word, index| {
        if (std.mem.eql(u8, std.mem.span(word), "--")) break index;
        if (nameOf(word).len == 0) system.refuse(.INVAL, std.mem.span(word), "Not of the form NAME=VALUE");
    } else words.len;
    if (count + 1 >= words.len) system.refuse(.INVAL, "env", "No program follows --");
    // The kernel put a null after the last word.
    const argv: [*:null]const Word = @ptrCast(words[count + 1 ..].ptr);
    const variables = with(words[0..count]);
    const errno = execute(argv, variables, variables);
    system.complain(2, std.mem.span(argv[0].?), system.describe(errno));
    std.process.exit(failureCode(errno));
}

fn nameOf(variable: [*:0]const u8) []const u8 {
    const text = std.mem.span(variable);
    return text[0 .. std.mem.indexOfScalar(u8, text, '=') orelse 0];
}

/// This process's variables and the `added` ones. Of two with one name, the later stays.
pub fn with(added: []const [*:0]const u8) [:null]const Word {
    var variables: std.StringArrayHashMapUnmanaged(Word) = .empty;
    for (std.os.environ) |variable| system.allocated(variables.put(system.heap, nameOf(variable), variable));
    for (added) |variable| system.allocated(variables.put(system.heap, nameOf(variable), variable));
    return system.allocated(std.mem.concatWithSentinel(system.heap, Word, &.{variables.values()}, null));
}

/// Looks a name without a slash up on the PATH among `searched`. Returns only if nothing could be executed.
pub fn execute(argv: [*:null]const Word, variables: [:null]const Word, searched: [:null]const Word) system.E {
    const program = std.mem.span(argv[0].?);
    if (program.len == 0 or std.mem.indexOfScalar(u8, program, '/') != null) return .init(linux.execve(program, argv, variables));
    const search_path = for (searched) |variable| {
        if (std.mem.eql(u8, nameOf(variable.?), "PATH")) break std.mem.span(variable.?)["PATH=".len..];
    } else default_search_path;

    var outcome: system.E = .NOENT;
    var buffer: [system.path_max]u8 = undefined;
    var folders = std.mem.splitScalar(u8, search_path, ':');
    while (folders.next()) |folder| {
        const path = std.fmt.bufPrintZ(&buffer, "{s}/{s}", .{ if (folder.len == 0) "." else folder, program }) catch continue;
        switch (system.E.init(linux.execve(path, argv, variables))) {
            .NOENT, .NOTDIR => {},
            .ACCES => outcome = .ACCES,
            else => |errno| return errno,
        }
    }
    return outcome;
}

/// The exit code that shells give for a program that did not start.
pub fn failureCode(errno: system.E) u8 {
    return if (errno == .NOENT) 127 else 126;
}
